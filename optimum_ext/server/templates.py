"""From a chat's messages and tools to the text that the model continues."""

import inspect
import json
import re
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic_core import from_json

from ..configs.validated import suggest
from .bodies import Message, Templated, Tool
from .refusals import Refusal
from .replies import CALL, END_CALL, END_THINK, FUNCTION, THINK, Form

_HOW_TO_CALL = (
    "These functions are at your disposal:\n{tools}\n\nTo use one, answer in this form:\n"
    f'{CALL}\n{{{{"name": "its name", "arguments": {{{{"an argument": "its value"}}}}}}}}\n{END_CALL}'
)


class Rendered(NamedTuple):
    text: str
    is_thinking: bool  # the text has opened a thought
    may_think: bool
    form: Form  # in which the model calls tools


def render(
    tokenizer: Any, system: list[Any], given: Sequence[Message], body: Templated, tools: Sequence[Tool]
) -> Rendered:
    """`system` comes first unless the chat has a system message of its own."""
    described = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in tools]
    try:
        template = tokenizer.get_chat_template(None, described or None)
    except ValueError as cause:
        raise Refusal("This model has no chat template. Use /v1/completions.", "messages") from cause
    is_bare = CALL not in template and "ipython" in template
    knows_tools = _mentions(template, "tools") and (is_bare or CALL in template) and FUNCTION not in template
    messages = [_plain(message, f"messages[{at}]", template) for at, message in enumerate(given)]
    if messages[0]["role"] not in ("system", "developer"):
        messages = [*system, *messages]
    if not knows_tools:
        messages = _in_plain_turns(messages, described)
    elif is_bare:
        messages = _one_call_a_turn(messages)
    options = _options(tokenizer, template, body) | ({"tools": described} if knows_tools and tools else {})
    try:
        text = tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
    except Exception as cause:  # a template may raise anything
        raise Refusal(f"The model's chat template refuses them: {cause}", "messages") from cause
    end = text[-64:].rstrip()
    may_think = THINK in template and not end.endswith(END_THINK)
    return Rendered(text, end.endswith(THINK), may_think, "bare" if is_bare and knows_tools else "marked")


def _mentions(template: str, word: str) -> bool:
    return word.isidentifier() and re.search(rf"\b{word}\b", template) is not None


def _options(tokenizer: Any, template: str, body: Templated) -> dict[str, Any]:
    own = body.chat_template_kwargs or {}
    reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
    for name in own:
        if name in reserved or not _mentions(template, name):
            words = set(re.findall(r"\w+", template)) - reserved
            message = f"This model's chat template takes no {name!r:.80}.{suggest(name[:80], words)}"
            raise Refusal(message, "chat_template_kwargs")
    if body.continue_final_message and body.add_generation_prompt:
        raise Refusal("It can't be true along with add_generation_prompt.", "continue_final_message")
    begins_turn = body.add_generation_prompt is not False and not body.continue_final_message
    return own | {"add_generation_prompt": begins_turn, "continue_final_message": body.continue_final_message}


def _plain(message: Message, where: str, template: str) -> dict[str, Any]:
    """As transformers' templates take it: the content as one string, and a call's arguments as an object."""
    if message.content is None and message.role != "assistant":
        raise Refusal(f"A {message.role} message needs content.", f"{where}.content")
    if message.tool_calls and message.role != "assistant":
        raise Refusal("Only the assistant calls tools.", f"{where}.tool_calls")
    plain = message.model_dump(include={"role", "name", "reasoning_content", "tool_call_id"}, exclude_none=True)
    if message.role == "developer" and not _mentions(template, "developer"):
        plain["role"] = "system"
    content = message.content or ""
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
            turn = {"role": "user", "content": f"{earlier}<tool_response>\n{turn['content']}\n</tool_response>"}
        turns.append(turn)
    if tools:
        how = _HOW_TO_CALL.format(tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
        if turns[0]["role"] == "system":
            turns[0]["content"] += f"\n\n{how}"
        else:
            turns.insert(0, {"role": "system", "content": how})
    return turns
