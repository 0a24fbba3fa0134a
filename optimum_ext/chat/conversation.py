"""From a conversation with tools and formats to a prompt, the way to read its reply, and a grammar."""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from pydantic_core import from_json

from ..errors import InputError
from .arguments import arguments_object
from .call_grammar import Tool
from .control_tokens import Placeholders
from .forms import END_RESULT, RESULT
from .grammars import Answer, Grammar, Toolset, chat_grammar, needs_grammar
from .images import ImageExpander, PromptImage, check_sizes, has_images, take_images
from .messages import ChatTemplate, plain_data
from .probing import Traits
from .replies import ReplyFormat
from .schemas import properties_of, types_of
from .turns import SYSTEM_ROLES, Message, joined

_TOOL_LIST = "These functions are at your disposal:\n{}\n\n"
_HOW_TO_CALL = "To use a function, answer in this form:\n{}"


class ChatOptions(NamedTuple):
    """What a chat has besides its messages, as OpenAI's API gives it."""

    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    answer: Answer | None = None
    variables: Mapping[str, Any] = {}  # of the template
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class Encoded(NamedTuple):
    tokens: list[int]
    reply: ReplyFormat | None = None  # if the prompt is a chat
    grammar: Grammar | None = None
    images: Sequence[PromptImage] = ()


class ToolError(InputError):
    """A fault in the tools or in the choice among them. `field` says where."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


def encode_chat(
    template: ChatTemplate,
    messages: Sequence[Mapping[str, Any]],
    options: ChatOptions,
    special_tokens: Callable[[], Mapping[str, int]],
    check_text: Callable[[str], None] | None = None,
    expander: ImageExpander | None = None,
) -> Encoded:
    """`special_tokens` gives Guidance.special, and is called only if the reply needs a grammar.

    `expander` is given for a model that takes images.
    """
    messages, placeholders, images = _with_placeholders(messages, expander)
    traits, toolset = template.traits, _read_toolset(options)
    turns = _in_templates_style(plain_data(messages), traits)
    if options.answer and options.answer.instruction and not toolset.must_call:
        _show_format(turns, options.answer.instruction)
    shown = [_as_shown(tool, traits) for tool in options.tools] if options.tool_choice != "none" else []
    prompt = template.encode(
        turns,
        add_generation_prompt=options.add_generation_prompt,
        continue_final_message=options.continue_final_message,
        variables={**options.variables, **({"tools": shown} if shown else {})},
        rewrite=partial(_with_what_the_template_lacks, traits),
        check_text=check_text,
        placeholders=placeholders,
    )
    tools = {tool.name: _argument_types(tool.parameters or {}) for tool in toolset.tools}
    reply = prompt.reply._replace(tools=tools, must_call=toolset.must_call)
    if needs_grammar(options.answer, toolset):
        return Encoded(prompt.tokens, reply, chat_grammar(prompt, options.answer, toolset, special_tokens()), images)
    return Encoded(prompt.tokens, reply._replace(form=reply.form.with_fallbacks(), is_lenient=True), None, images)


def _with_placeholders(
    messages: Sequence[Any], expander: ImageExpander | None
) -> tuple[Sequence[Any], Placeholders | None, list[PromptImage]]:
    if not has_images(messages):
        return messages, None, []
    if expander is None:
        raise InputError(
            "This model reads text only, but a message has an image. Images need a multimodal checkpoint, loaded for "
            "the task image-text-to-text."
        )
    messages, files = take_images(messages)
    check_sizes(files)
    texts, images = zip(*expander.expand(files), strict=True)
    return messages, Placeholders(expander.placeholder, list(texts)), list(images)


def _read_toolset(options: ChatOptions) -> Toolset:
    tools, choice = [], options.tool_choice
    for index, tool in enumerate(options.tools):
        function = tool.get("function") if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise ToolError(
                f'tools[{index}] must be as in {{"type": "function", "function": {{"name": ...}}}}.', "tools"
            )
        parameters, where = function.get("parameters") or {}, f"tools[{index}].function.parameters"
        if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
            raise ToolError(f"{where} must describe an object.", where)
        tools.append(Tool(function["name"], parameters or None, bool(function.get("strict"))))
    if len({tool.name for tool in tools}) < len(tools):
        raise ToolError("Two of the tools have one name.", "tools")
    if is_named := isinstance(choice, Mapping):
        tools = [tool for tool in tools if {"name": tool.name} == choice.get("function")]
    elif choice not in ("auto", "none", "required"):
        raise ToolError(f"tool_choice is auto, none, required or a function, not {choice!r:.40}.", "tool_choice")
    if (must_call := choice not in ("auto", "none")) and not tools:
        raise ToolError("tool_choice asks for a tool that isn't among the tools.", "tool_choice")
    return Toolset([] if choice == "none" else tools, must_call, options.parallel_tool_calls and not is_named)


def _as_shown(tool: Mapping[str, Any], traits: Traits) -> dict[str, Any]:
    function = {key: value for key, value in tool["function"].items() if key != "strict"}
    if traits.needs_description and function.get("description") is None:
        function["description"] = ""
    return {**tool, "function": function}


def _argument_types(parameters: Mapping[str, Any]) -> dict[str, tuple[str, ...]]:
    return {key: types_of(schema, parameters) for key, schema in properties_of(parameters).items()}


def _show_format(messages: list[Message], instruction: str) -> None:
    """Add to the system message, or else to the last question: a new system message would displace the template's."""
    hosts = [each for each in messages[:1] if each.get("role") in SYSTEM_ROLES]
    if host := next(iter(hosts or [each for each in reversed(messages) if each.get("role") == "user"]), None):
        host["content"] = joined(host.get("content"), instruction, gap="\n\n")


def _in_templates_style(messages: list[Message], traits: Traits) -> list[Message]:
    """Put reasoning, calls and results under the keys, and in the types, that the template reads."""
    style, new_ids, names = traits.call_style, dict[Any, str](), dict[Any, str]()
    for message in messages:
        calls = _calls_of(message)
        if reasoning := message.get("reasoning_content"):
            if calls and not traits.takes_both:
                reasoning, message["content"] = joined(reasoning, message.get("content") or ""), ""
            message[traits.reasoning_key] = reasoning
        for call in calls:
            function, old_id = call["function"], str(call.get("id"))
            function["arguments"], names[old_id] = _arguments_for(function.get("arguments"), traits), function["name"]
            if style and style.ids != "any":
                short = hashlib.sha256(old_id.encode(errors="replace")).hexdigest()[:9]
                named = f"functions.{function['name']}:{len(new_ids)}"
                call["id"] = new_ids[old_id] = short if style.ids == "short" else named
        if calls and style:
            message["content"] = message.get("content") or style.no_content
        if message.get("role") == "tool" and (old_id := str(message.get("tool_call_id"))) in names:
            message |= {"tool_call_id": new_ids.get(old_id, message.get("tool_call_id"))}
            message.setdefault("name", names[old_id])
    return _one_call_per_turn(messages) if style and style.one_a_turn else messages


def _calls_of(message: Any) -> list[dict[str, Any]]:
    """A message's calls, each with a `function`, though transformers also takes them without."""
    calls = message.get("tool_calls") or [] if isinstance(message, dict) else None
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise InputError(
            "A message is an object with a role and its content, and its tool_calls are a list of objects."
        )
    for call in calls:
        function = call.setdefault("function", {key: call.get(key) for key in ("name", "arguments")})
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError("A tool call needs the name of its function.")
    return calls


def _arguments_for(arguments: Any, traits: Traits) -> Any:
    """Malformed arguments stay text where the template writes JSON. Any other template needs an object."""
    if traits.call_style and traits.call_style.arguments_as_text:
        return arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)
    if not isinstance(arguments, str):
        return arguments or {}
    with suppress(ValueError):
        if isinstance(value := from_json(arguments or "{}"), dict):
            return value
    return arguments if traits.form.calls[-1].syntax == "object" else arguments_object(arguments)


def _one_call_per_turn(messages: list[Message]) -> list[Message]:
    """Split a turn's tool calls, as Llama's and gpt-oss's templates need, and follow each call with its result."""
    turns, waiting = [], deque(messages)
    while waiting:
        if len(calls := (message := waiting.popleft()).get("tool_calls") or ()) < 2:
            turns.append(message)
            continue
        results = []
        while waiting and waiting[0].get("role") == "tool":
            results.append(waiting.popleft())
        order = {str(call.get("id")): at for at, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(str(result.get("tool_call_id")), len(calls)))
        for at, call in enumerate(calls):
            turns.append(({"role": "assistant", "content": ""} if at else message) | {"tool_calls": [call]})
            turns += results[at : at + 1]
        turns += results[len(calls) :]
    return turns


def _with_what_the_template_lacks(
    traits: Traits, messages: list[Message], variables: dict[str, Any]
) -> tuple[list[Message], dict[str, Any]]:
    """Write as ordinary text whichever of the tools, the calls and the results the template would leave out."""
    turns: list[Message] = []
    for before, turn in zip([{}, *messages], map(dict, messages), strict=False):
        if traits.call_style is None and (calls := turn.pop("tool_calls", None)):
            written = traits.form.calls[-1].write([call["function"] for call in calls])
            turn["content"] = joined(turn.get("content"), written)
        if turn["role"] == "tool" and not traits.writes_results:
            earlier = turns.pop()["content"] if before.get("role") == "tool" else ""
            turn = {"role": "user", "content": joined(earlier, RESULT, turn.get("content"), END_RESULT)}
        turns.append(turn)
    if (tools := variables.get("tools")) and not (traits.lists_tools and traits.explains_calls):
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        instructions = _TOOL_LIST.format(listed) * (not traits.lists_tools) + _HOW_TO_CALL.format(traits.example)
        if traits.takes_system and turns[0]["role"] not in SYSTEM_ROLES:
            turns.insert(0, {"role": "system", "content": ""})
        turns[0]["content"] = joined(turns[0]["content"], instructions, gap="\n\n")
    return turns, variables
