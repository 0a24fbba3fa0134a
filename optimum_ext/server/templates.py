"""From a request's messages, tools and variables to what the chat package takes."""

import inspect
import re
from collections.abc import Callable
from typing import Any

from ..chat.conversation import ChatOptions, Encoded, encode_chat
from ..chat.grammars import Answer
from ..chat.images import ImageExpander
from ..chat.messages import ChatTemplate
from ..chat.probing import REASONING_SWITCHES
from ..chat.turns import SYSTEM_ROLES
from .bodies import (
    MAX_NAME_LENGTH,
    Chat,
    ChosenTools,
    Message,
    TemplateBody,
    Tokenize,
    chat_content,
    ignore_field,
    suggestion,
)
from .errors import ApiError, as_api_error

# Templates that take an effort know these three, unless they name another.
_NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class ChatRenderer:
    """Renders requests' chats. `system` comes first in a chat that has no system message."""

    def __init__(
        self, tokenizer: Any, system: list[Any], special_tokens: dict[str, int], images: ImageExpander | None = None
    ) -> None:
        self._tokenizer, self._system, self._special_tokens = tokenizer, system, special_tokens
        self._images = images
        self._templates: dict[bool, _Template] = {}  # a tokenizer may have another one for chats with tools

    def render(
        self, body: Chat | Tokenize, answer: Answer | None = None, check_text: Callable[[str], None] | None = None
    ) -> Encoded:
        body = _with_only_allowed_tools(body) if isinstance(body, Chat) else body
        tools = [tool.model_dump(exclude_none=True) for tool in body.tools or ()]
        if (template := self._templates.get(bool(tools))) is None:
            with as_api_error("messages"):
                template = self._templates[bool(tools)] = _Template(self._tokenizer, tools)
        messages = [_plain(message, f"messages[{at}]") for at, message in enumerate(body.messages or ())]
        if messages[0]["role"] not in SYSTEM_ROLES:
            messages = [*self._system, *messages]
        if body.continue_final_message and body.add_generation_prompt:
            raise ApiError("It can't be true along with add_generation_prompt.", "continue_final_message")
        options = ChatOptions(
            tools,
            answer=answer,
            variables=_variables(template, body),
            add_generation_prompt=body.add_generation_prompt is not False and not body.continue_final_message,
            continue_final_message=body.continue_final_message,
            **body.model_dump(include={"tool_choice", "parallel_tool_calls"}),
        )
        with as_api_error("messages"):
            return encode_chat(template.chat, messages, options, lambda: self._special_tokens, check_text, self._images)


class _Template:
    """A chat template, and the variables that its source may use."""

    def __init__(self, tokenizer: Any, tools: list[dict[str, Any]]) -> None:
        self.chat = ChatTemplate(tokenizer, tools)
        self.reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
        self.words = set(re.findall(r"\w+", self.chat.source)) - self.reserved


def _with_only_allowed_tools(body: Chat) -> Chat:
    if not isinstance(body.tool_choice, ChosenTools):
        return body
    subset = body.tool_choice.allowed_tools
    names = {tool.function.name for tool in subset.tools}
    tools = [tool for tool in body.tools or () if tool.function.name in names]
    if len(tools) < len(names):
        raise ApiError("It allows a tool that isn't among the tools.", "tool_choice")
    return body.model_copy(update={"tools": tools, "tool_choice": subset.mode})


def _variables(template: _Template, body: TemplateBody) -> dict[str, Any]:
    """The request's variables that the template uses. No other could change the prompt."""
    variables: dict[str, Any] = {}
    if (effort := body.reasoning_effort) is not None:
        is_named = re.search(f"""["']{re.escape(effort[:MAX_NAME_LENGTH])}["']""", template.chat.source)
        variables = {"reasoning_effort": effort if is_named else _NEAREST_EFFORT.get(effort, effort)}
        variables |= dict.fromkeys(REASONING_SWITCHES, effort != "none")
    if body.enable_thinking is not None:
        variables |= dict.fromkeys(REASONING_SWITCHES, body.enable_thinking)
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
    """Convert a message for transformers' templates, with its content as one string unless it has images."""
    if message.content is None and message.role != "assistant":
        raise ApiError(f"A {message.role} message needs content.", f"{where}.content")
    if message.tool_calls and message.role != "assistant":
        raise ApiError("Only the assistant calls tools.", f"{where}.tool_calls")
    plain = message.model_dump(include={"role", "name", "reasoning_content", "tool_call_id"}, exclude_none=True)
    if isinstance(message.reasoning, str):
        plain.setdefault("reasoning_content", message.reasoning)
    plain["content"] = chat_content(message.content or message.refusal or message.error or "")
    for call in message.tool_calls or ():
        function = {"name": call.function.name, "arguments": call.function.arguments}
        plain.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return plain
