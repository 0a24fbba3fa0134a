"""From the API's messages and tools to what a chat template takes."""

import inspect
import json
import re
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic_core import from_json

from ..chat.messages import ChatPrompt, ChatTemplate
from ..chat.replies import CALL, END_CALL, END_RESULT, FUNCTION, RESULT, Form
from .bodies import Message, Templated, Tool
from .refusals import Refusal, blaming
from .unknown_fields import LONGEST_NAME, meant_by, pass_over

_REASONING_SWITCHES = ("enable_thinking", "thinking")  # Qwen's, and Granite's and DeepSeek's
_HOW_TO_CALL = (
    "These functions are at your disposal:\n{tools}\n\nTo use one, answer in this form:\n"
    f'{CALL}\n{{{{"name": "its name", "arguments": {{{{"an argument": "its value"}}}}}}}}\n{END_CALL}'
)


class Rendered(NamedTuple):
    chat: ChatPrompt
    form: Form  # in which the model calls tools


def render(
    tokenizer: Any,
    system: list[Any],
    given: Sequence[Message],
    body: Templated,
    tools: Sequence[Tool],
    check_text: Callable[[str], None] | None = None,
) -> Rendered:
    """`system` comes first unless the chat has a system message of its own."""
    described = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in tools]
    with blaming("messages"):
        template = ChatTemplate(tokenizer, described)
    is_bare = CALL not in template.source and "ipython" in template.source
    knows_tools = template.mentions("tools") and (is_bare or CALL in template.source)
    knows_tools = knows_tools and FUNCTION not in template.source

    def rewrite(messages: list[Any], variables: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        if knows_tools:
            return _one_call_a_turn(messages) if is_bare else messages, variables
        others = {name: value for name, value in variables.items() if name != "tools"}
        return _in_plain_turns(messages, variables.get("tools", [])), others

    messages = [_plain(message, f"messages[{at}]") for at, message in enumerate(given)]
    if messages[0]["role"] not in ("system", "developer"):
        messages = [*system, *messages]
    if body.continue_final_message and body.add_generation_prompt:
        raise Refusal("It can't be true along with add_generation_prompt.", "continue_final_message")
    variables = _variables(tokenizer, template, body) | ({"tools": described} if tools else {})
    with blaming("messages"):
        chat = template.encode(
            messages,
            add_generation_prompt=body.add_generation_prompt is not False and not body.continue_final_message,
            continue_final_message=body.continue_final_message,
            variables=variables,
            rewrite=rewrite,
            check_text=check_text,
        )
    return Rendered(chat, "bare" if is_bare and knows_tools else "marked")


def _variables(tokenizer: Any, template: ChatTemplate, body: Templated) -> dict[str, Any]:
    """Those that the template uses. No other could change the prompt."""
    variables: dict[str, Any] = {}
    if body.reasoning_effort is not None:
        variables = {"reasoning_effort": body.reasoning_effort}
        variables |= dict.fromkeys(_REASONING_SWITCHES, body.reasoning_effort != "none")
    if body.enable_thinking is not None:
        variables |= dict.fromkeys(_REASONING_SWITCHES, body.enable_thinking)
    reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
    words = set(re.findall(r"\w+", template.source)) - reserved
    for name, value in (body.chat_template_kwargs or {}).items():
        try:
            is_refused = name in reserved or not (name in words or pass_over(name, words))
        except ValueError as cause:
            raise Refusal(f"It is not valid: {cause}.", "chat_template_kwargs") from cause
        if is_refused:
            message = f"This model's chat template takes no {name[:LONGEST_NAME]!r}.{meant_by(name, words)}"
            raise Refusal(message, "chat_template_kwargs")
        variables[name] = value
    return {name: value for name, value in variables.items() if name in words}


def _plain(message: Message, where: str) -> dict[str, Any]:
    """As transformers' templates take it: the content as one string, and a call's arguments as an object."""
    if message.content is None and message.role != "assistant":
        raise Refusal(f"A {message.role} message needs content.", f"{where}.content")
    if message.tool_calls and message.role != "assistant":
        raise Refusal("Only the assistant calls tools.", f"{where}.tool_calls")
    plain = message.model_dump(include={"role", "name", "reasoning_content", "tool_call_id"}, exclude_none=True)
    if isinstance(message.reasoning, str):
        plain.setdefault("reasoning_content", message.reasoning)
    content = message.content or message.refusal or ""
    plain["content"] = content if isinstance(content, str) else "\n".join(part.text for part in content)
    for call in message.tool_calls or ():
        arguments: Any = call.function.arguments or "{}"
        with suppress(ValueError):
            arguments = from_json(arguments)
        function = {"name": call.function.name, "arguments": arguments}
        plain.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return plain


def _one_call_a_turn(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Llama's templates take no more. Each call is followed by its result."""
    turns, waiting = [], deque(messages)
    while waiting:
        if len(calls := (message := waiting.popleft()).get("tool_calls", ())) < 2:
            turns.append(message)
            continue
        results = []
        while waiting and waiting[0]["role"] == "tool":
            results.append(waiting.popleft())
        order = {call["id"]: at for at, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(result.get("tool_call_id"), len(calls)))
        for at, call in enumerate(calls):
            turns += [
                message | {"tool_calls": [call], "content": message["content"] * (at == 0)},
                *results[at : at + 1],
            ]
        turns += results[len(calls) :]
    return turns


def _in_plain_turns(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that has no tools, or a form of call that we can't read: Hermes's form, as ordinary text."""
    turns: list[dict[str, Any]] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        turn = dict(message)
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn.pop("tool_calls", ())]
        turn["content"] = "\n".join(filter(None, [turn["content"], *(f"{CALL}\n{own}\n{END_CALL}" for own in calls)]))
        if turn["role"] == "tool":
            earlier = turns.pop()["content"] + "\n" if before.get("role") == "tool" else ""
            turn = {"role": "user", "content": f"{earlier}{RESULT}\n{turn['content']}\n{END_RESULT}"}
        turns.append(turn)
    if tools:
        how = _HOW_TO_CALL.format(tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
        if turns[0]["role"] == "system":
            turns[0]["content"] += f"\n\n{how}"
        else:
            turns.insert(0, {"role": "system", "content": how})
    return turns
