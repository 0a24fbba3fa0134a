"""From a chat's messages to its prompt. The engine, `pipeline`, the commands and the server all come this way."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import BaseModel

from ..errors import InputError
from .control_tokens import ControlTokens
from .replies import END_THINK, THINK, ReplyFormat

Message = dict[str, Any]

_ROLES = ("system", "user", "assistant", "tool")
_READS_PARTS = re.compile(r"""\.text\b|\[["']text["']\]""")
_PROBE = "A reply"


class ChatPrompt(NamedTuple):
    tokens: list[int]
    reply: ReplyFormat
    may_reason: bool  # the model knows reasoning, and the prompt hasn't closed it


class ChatTemplate:
    """A tokenizer's chat template. A tokenizer may have another one for chats with tools."""

    def __init__(self, tokenizer: Any, tools: Sequence[Any] | None = None, source: str | None = None) -> None:
        try:
            self.source: str = tokenizer.get_chat_template(source, tools or None)
        except ValueError as cause:
            raise InputError("This model has no chat template, so it takes a prompt as text, not messages.") from cause
        self._tokenizer, self._control_tokens = tokenizer, ControlTokens(tokenizer, self.source)

    def mentions(self, word: str) -> bool:
        return word.isidentifier() and re.search(rf"\b{word}\b", self.source) is not None

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool | str = False,
        variables: Mapping[str, Any] | None = None,
        rewrite: Callable[[list[Message], dict[str, Any]], tuple[list[Message], dict[str, Any]]] | None = None,
        check_text: Callable[[str], None] | None = None,
    ) -> ChatPrompt:
        """Control tokens in the messages and in `variables`, such as the tools, are encoded as plain text.

        `rewrite` changes both on their way to the template, and any control token that it adds counts as the
        template's. `check_text` may refuse the prompt before it is tokenized.
        """
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}

        def render(inputs: tuple[list[Message], dict[str, Any]]) -> str:
            messages, variables = rewrite(*inputs) if rewrite else inputs
            return self._render(messages, **variables, **ending)

        inputs = [self._normalize(_plain_data(message)) for message in messages], _plain_data(variables or {})
        text = render(inputs)
        check_unicode(text)
        if check_text:
            check_text(text)
        for role, message in {message["role"]: message for message in inputs[0]}.items():
            if not (role in _ROLES or self.mentions(role) or _shows(text, message)):
                raise InputError(f"The chat template leaves out the role {role!r:.40}. Use {', '.join(_ROLES)}.")
        end = text[-64:].rstrip()
        reply = ReplyFormat(self.end_tokens(), end.endswith(THINK), continues_text=bool(continue_final_message))
        tokens = self._control_tokens.encode(text, inputs, render)
        return ChatPrompt(tokens, reply, THINK in self.source and not end.endswith(END_THINK))

    def end_tokens(self) -> tuple[int, ...]:
        """What ends a reply besides the checkpoint's EOS: the tokenizer's, and the token that closes a turn.

        A fine-tune often keeps its base's EOS in its configs, though it was trained to write the template's.
        """
        closing = None
        with suppress(InputError):
            text = self._render([{"role": "user", "content": "?"}, {"role": "assistant", "content": _PROBE}])
            closing = self._control_tokens.leading(text.partition(_PROBE)[2].lstrip())
        return tuple(token for token in dict.fromkeys((self._tokenizer.eos_token_id, closing)) if token is not None)

    def _render(self, messages: list[Message], **options: Any) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, chat_template=self.source, tokenize=False, **options)
        except Exception as cause:  # a template may raise anything
            raise InputError(f"The messages can't be put through the model's chat template: {cause}") from cause

    def _normalize(self, message: Any) -> Message:
        """Put a message of OpenAI's in the form that this template reads."""
        if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
            raise InputError("A message is an object with a role and its content.")
        if role == "developer" and not self.mentions(role):
            message["role"] = "system"
        if role == "assistant" and message.get("content") is None:  # as beside tool calls
            message["content"] = ""
        content = message.get("content")
        if message["role"] in ("system", "user") and not isinstance(content, str | list | dict):
            raise InputError(f"A {role} message needs its content as text, not {content!r:.40}.")
        if isinstance(content, list) and any(map(_is_part, content)):
            for part in content:
                if not (_is_part(part) and isinstance(part.get("text"), str)):
                    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
                    raise InputError(f"This model reads text only, but a message has a part of the type {kind!r:.40}.")
            if not _READS_PARTS.search(self.source):
                message["content"] = "\n".join(part["text"] for part in content)
        return message


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as cause:
        raise InputError(f"The prompt is not valid Unicode at character {cause.start}. Give it as UTF-8.") from cause


def _shows(text: str, message: Message) -> bool:
    content = message.get("content")
    return content.strip() in text if isinstance(content, str) else message["role"] in text


def _is_part(item: Any) -> bool:
    return isinstance(item, dict) and ("type" in item or "text" in item)


def _plain_data(value: Any) -> Any:
    """A copy in dicts and lists, so that every string that a template could print can be marked."""
    if isinstance(value, BaseModel):
        value = value.model_dump(exclude_none=True)
    elif dataclasses.is_dataclass(value) and not inspect.isclass(value):
        value = vars(value)
    if isinstance(value, Mapping):
        return {key: _plain_data(item) for key, item in value.items()}
    return [_plain_data(item) for item in value] if isinstance(value, list | tuple) else value
