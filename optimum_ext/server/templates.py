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
from .bodies import MAX_NAME_LENGTH, Chat, Message, TemplateBody, Tokenize, Tool, ignore_field, suggestion
from .protocol import ApiError, as_api_error

_REASONING_SWITCHES = ("enable_thinking", "thinking")  # Qwen's, and Granite's and DeepSeek's
_TOOL_INSTRUCTIONS = (
    "These functions are at your disposal:\n{tools}\n\nTo use one, answer in this form:\n"
    f'{CALL}\n{{{{"name": "its name", "arguments": {{{{"an argument": "its value"}}}}}}}}\n{END_CALL}'
)


class RenderedChat(NamedTuple):
    chat: ChatPrompt
    form: Form  # in which the model calls tools


class ChatRenderer:
    """Renders requests' chats. `system` comes first in a chat that has no system message."""

    def __init__(self, tokenizer: Any, system: list[Any]) -> None:
        self._tokenizer, self._system = tokenizer, system
        self._templates: dict[bool, _Template] = {}  # a tokenizer may have another one for chats with tools

    def render(
        self, body: Chat | Tokenize, tools: Sequence[Tool], check_text: Callable[[str], None] | None = None
    ) -> RenderedChat:
        described = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in tools]
        if (template := self._templates.get(bool(tools))) is None:
            with as_api_error("messages"):
                template = self._templates[bool(tools)] = _Template(self._tokenizer, described)
        messages = [_plain(message, f"messages[{at}]") for at, message in enumerate(body.messages or ())]
        if messages[0]["role"] not in ("system", "developer"):
            messages = [*self._system, *messages]
        if body.continue_final_message and body.add_generation_prompt:
            raise ApiError("It can't be true along with add_generation_prompt.", "continue_final_message")
        variables = _variables(template, body) | ({"tools": described} if tools else {})
        with as_api_error("messages"):
            chat = template.chat.encode(
                messages,
                add_generation_prompt=body.add_generation_prompt is not False and not body.continue_final_message,
                continue_final_message=body.continue_final_message,
                variables=variables,
                rewrite=template.rewrite,
                check_text=check_text,
            )
        return RenderedChat(chat, template.form)


class _Template:
    """A chat template, and what its source says about its variables and its tool calls."""

    def __init__(self, tokenizer: Any, tools: list[dict[str, Any]]) -> None:
        self.chat = ChatTemplate(tokenizer, tools)
        source = self.chat.source
        self.reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
        self.words = set(re.findall(r"\w+", source)) - self.reserved
        is_bare = CALL not in source and "ipython" in source
        self._knows_tools = self.chat.mentions("tools") and (is_bare or CALL in source) and FUNCTION not in source
        self.form: Form = "bare" if is_bare and self._knows_tools else "marked"

    def rewrite(self, messages: list[Any], variables: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        if self._knows_tools:
            return _one_call_per_turn(messages) if self.form == "bare" else messages, variables
        others = {name: value for name, value in variables.items() if name != "tools"}
        return _in_plain_turns(messages, variables.get("tools", [])), others


def _variables(template: _Template, body: TemplateBody) -> dict[str, Any]:
    """The request's variables that the template uses. No other could change the prompt."""
    variables: dict[str, Any] = {}
    if body.reasoning_effort is not None:
        variables = {"reasoning_effort": body.reasoning_effort}
        variables |= dict.fromkeys(_REASONING_SWITCHES, body.reasoning_effort != "none")
    if body.enable_thinking is not None:
        variables |= dict.fromkeys(_REASONING_SWITCHES, body.enable_thinking)
    reserved, words = template.reserved, template.words
    for name, value in (body.chat_template_kwargs or {}).items():
        try:
            is_refused = name in reserved or not (name in words or ignore_field(name, words))
        except ValueError as cause:
            raise ApiError(f"It is not valid: {cause}.", "chat_template_kwargs") from cause
        if is_refused:
            message = f"This model's chat template takes no {name[:MAX_NAME_LENGTH]!r}.{suggestion(name, words)}"
            raise ApiError(message, "chat_template_kwargs")
        variables[name] = value
    return {name: value for name, value in variables.items() if name in words}


def _plain(message: Message, where: str) -> dict[str, Any]:
    """Convert a message for transformers' templates: its content as one string, and a call's arguments as an object."""
    if message.content is None and message.role != "assistant":
        raise ApiError(f"A {message.role} message needs content.", f"{where}.content")
    if message.tool_calls and message.role != "assistant":
        raise ApiError("Only the assistant calls tools.", f"{where}.tool_calls")
    plain = message.model_dump(include={"role", "name", "reasoning_content", "tool_call_id"}, exclude_none=True)
    if isinstance(message.reasoning, str):
        plain.setdefault("reasoning_content", message.reasoning)
    content = message.content or message.error or ""
    plain["content"] = content if isinstance(content, str) else "\n".join(part.text for part in content)
    for call in message.tool_calls or ():
        arguments: Any = call.function.arguments or "{}"
        with suppress(ValueError):
            arguments = from_json(arguments)
        function = {"name": call.function.name, "arguments": arguments}
        plain.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return plain


def _one_call_per_turn(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Split a turn's tool calls, as Llama's templates need, and follow each call with its result."""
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
            turns.append(message | {"tool_calls": [call], "content": "" if at else message["content"]})
            turns += results[at : at + 1]
        turns += results[len(calls) :]
    return turns


def _in_plain_turns(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Write tools, calls and results as ordinary text in Hermes's form, for a template with no form we can parse."""
    turns: list[dict[str, Any]] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        turn = dict(message)
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn.pop("tool_calls", ())]
        turn["content"] = "\n".join(filter(None, [turn["content"], *(f"{CALL}\n{one}\n{END_CALL}" for one in calls)]))
        if turn["role"] == "tool":
            earlier = turns.pop()["content"] + "\n" if before.get("role") == "tool" else ""
            turn = {"role": "user", "content": f"{earlier}{RESULT}\n{turn['content']}\n{END_RESULT}"}
        turns.append(turn)
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        instructions = _TOOL_INSTRUCTIONS.format(tools=listed)
        if turns[0]["role"] == "system":
            turns[0]["content"] += f"\n\n{instructions}"
        else:
            turns.insert(0, {"role": "system", "content": instructions})
    return turns
