"""From a chat's messages to its prompt. The engine, `pipeline`, the commands and the server all come this way."""

import dataclasses
import inspect
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from numbers import Number
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from pydantic import BaseModel

from ..errors import InputError
from .control_tokens import ControlTokens, Placeholders
from .declared import with_declared
from .marks import first_atom
from .probing import EXAMPLE_CALL, Traits, probe
from .replies import ReplyFormat
from .turns import Message, fit_turns

_ROLES = ("system", "user", "assistant")
_PART_TYPE = re.compile(r"(input_|output_)?(text|image|audio|video|file)(_url)?")
_PROBE = "A reply"
_LONGEST_ENDING = 256  # characters of a prompt that may hold a mark

_traits: WeakKeyDictionary[Any, dict[str, Traits]] = WeakKeyDictionary()  # by tokenizer and template


class ChatPrompt(NamedTuple):
    tokens: list[int]
    reply: ReplyFormat
    may_reason: bool  # the model knows reasoning, and the prompt hasn't closed it
    opens_content: bool  # the reply goes on from within its content


class ChatTemplate:
    """A tokenizer's chat template. A tokenizer may have another one for chats with tools."""

    def __init__(self, tokenizer: Any, tools: Sequence[Any] | None = None, source: str | None = None) -> None:
        try:
            self.source: str = tokenizer.get_chat_template(source, tools or None)
        except ValueError as cause:
            raise InputError("This model has no chat template, so it takes a prompt as text, not messages.") from cause
        self._tokenizer, self._control_tokens = tokenizer, ControlTokens(tokenizer, self.source)

    @property
    def traits(self) -> Traits:
        """What the template does with reasoning and tools. Finding that out takes some forty renderings, once."""
        known = _traits.setdefault(tokenizer := self._tokenizer, {})
        if self.source not in known:
            added = {token.content for token in tokenizer.added_tokens_decoder.values()}
            found = probe(self._render, self.source, added)
            declared = getattr(tokenizer, "response_template", None) or tokenizer.init_kwargs.get("response_template")
            form = with_declared(found.form, declared)
            has_reasoning = found.has_reasoning or form.reasoning != found.form.reasoning
            if form.calls != found.form.calls and not found.explains_calls:  # ours was only a default
                form = form._replace(calls=form.calls[:1])
                found = found._replace(example=form.calls[0].write([EXAMPLE_CALL]))
            known[self.source] = found._replace(form=form, has_reasoning=has_reasoning)
        return known[self.source]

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
        placeholders: Placeholders | None = None,
    ) -> ChatPrompt:
        """Render and tokenize a chat. Control tokens in the messages or in `variables`, such as tools, stay text.

        `rewrite` changes both on their way to the template, and any control token that it adds counts as the
        template's. `check_text` may refuse the prompt before it is tokenized. With `placeholders`, the messages have
        the parts that `take_images` leaves.
        """

        def render(messages: list[Message], variables: dict[str, Any], continues: bool | str = False) -> str:
            if rewrite:
                messages, variables = rewrite(messages, variables)
            ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": continues}
            return self._render(fit_turns(messages, self.traits.turn_limits), **variables, **ending)

        def render_marked(inputs: tuple[list[Message], dict[str, Any]]) -> str:
            """Render marked inputs. transformers can't continue them: a template may cut markers from the message."""
            messages, variables = inputs
            if not continue_final_message:
                return render(messages, variables)
            field, end = "content" if continue_final_message is True else continue_final_message, secrets.token_hex(16)
            last = messages[-1] | {field: _with_ending(messages[-1][field], end)}
            return render([*messages[:-1], last], variables).partition(end)[0]

        inputs = (
            [self._normalize(plain_data(message), bool(placeholders)) for message in messages],
            plain_data(variables or {}),
        )
        text = render(*inputs, continue_final_message)
        check_unicode(text)
        if check_text:
            check_text(text)
        for role in {message["role"] for message in inputs[0]}.difference(_ROLES):
            probes = [each | {"content": _PROBE} if each["role"] == role else each for each in inputs[0]]
            if not self.mentions(role) and _PROBE not in render(probes, inputs[1]):
                raise InputError(f"The chat template leaves out the role {role!r:.40}. Use {', '.join(_ROLES)}.")
        end, form, continues = text[-_LONGEST_ENDING:].rstrip(), self.traits.form, bool(continue_final_message)
        reply = ReplyFormat(self.end_tokens(), end.endswith(form.reasoning[0]), continues, form)
        may_reason = self.traits.has_reasoning and not (continues or end.endswith(first_atom(form.reasoning[1])))
        opens_content = continues or (bool(form.content_opening) and end.endswith(form.content_opening))
        tokens = self._control_tokens.encode(text, inputs, render_marked, placeholders)
        return ChatPrompt(tokens, reply, may_reason and not opens_content, opens_content)

    def end_tokens(self) -> tuple[int, ...]:
        """What ends a reply besides the checkpoint's EOS: the tokenizer's, and the tokens that close a turn.

        A fine-tune often keeps its base's EOS in its configs, though it was trained to write the template's.
        """
        closing = None
        with suppress(InputError):
            text = self._render([{"role": "user", "content": "?"}, {"role": "assistant", "content": _PROBE}])
            closing = self._control_tokens.leading(text.partition(_PROBE)[2].lstrip())
        if closing == self._control_tokens.leading(self.traits.form.reasoning[1]):  # it ends a part, and not the turn
            closing = None
        ends = self._tokenizer.eos_token_id, closing, self._control_tokens.leading(self.traits.end_of_calls)
        return tuple(token for token in dict.fromkeys(ends) if token is not None)

    @cached_property
    def _reads_parts(self) -> bool:
        """Whether the template reads content that is a list of parts. Others fail on one, or print it."""
        with suppress(InputError):
            text = self._render([{"role": "user", "content": [{"type": "text", "text": _PROBE}]}])
            return _PROBE in text and not re.search(f"""{_PROBE}["']}}""", text)
        return False

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether the template reads only parts, and leaves out content that is a string, as many for images do."""
        with suppress(InputError):
            return self._reads_parts and _PROBE not in self._render([{"role": "user", "content": _PROBE}])
        return self._reads_parts

    def _render(self, messages: list[Message], **options: Any) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, chat_template=self.source, tokenize=False, **options)
        except Exception as cause:  # a template may raise anything
            raise InputError(f"The messages can't be put through the model's chat template: {cause}") from cause

    def _normalize(self, message: Any, takes_images: bool = False) -> Message:
        """Put a message of OpenAI's in the form that this template reads."""
        if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
            raise InputError("A message is an object with a role and its content.")
        if role == "developer" and not self.mentions(role):
            message["role"] = "system"
        if role == "assistant" and message.get("content") is None and not message.get("tool_calls"):
            message["content"] = ""
        content = message.get("content")
        if message["role"] in ("system", "user") and not isinstance(content, str | list | dict):
            raise InputError(f"A {role} message needs its content as text, not {content!r:.40}.")
        if takes_images and isinstance(content, list) and {"type": "image"} in content:
            if other := next((part for part in content if part != {"type": "image"} and not _is_text(part)), None):
                raise InputError(f"Beside its images a message takes only parts of text, not {other!r:.40}.")
            message["content"] = [part | {"type": "text"} if _is_text(part) else part for part in content]
        elif isinstance(content, list) and content and all(_is_part(item, role) for item in content):
            for part in content:
                if not isinstance(part.get("text"), str):
                    raise InputError(f"This model can't read a message's part of the type {part.get('type')!r}.")
            if not self._reads_parts:
                message["content"] = "\n".join(part["text"] for part in content)
        elif isinstance(content, str) and self._needs_parts:
            message["content"] = [{"type": "text", "text": content}]
        return message


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as cause:
        raise InputError(f"The prompt is not valid Unicode at character {cause.start}. Give it as UTF-8.") from cause


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _is_part(item: Any, role: str) -> bool:
    """Whether a list's item is a content part, and not data, such as a tool's result, that has a type or a text."""
    if not isinstance(item, dict):
        return False
    if role == "tool" or "type" not in item:
        return item.keys() - {"type", "cache_control"} == {"text"} and item.get("type", "text") == "text"
    return _PART_TYPE.fullmatch(str(item["type"])) is not None


def _with_ending(content: Any, ending: str) -> Any:
    if isinstance(content, str):
        return content + ending
    return [*content[:-1], content[-1] | {"text": content[-1]["text"] + ending}]


def plain_data(value: Any) -> Any:
    """A copy in dicts, lists and strings, so that all the text that a template could print can be marked."""
    if isinstance(value, BaseModel):
        value = value.model_dump(exclude_none=True)
    elif dataclasses.is_dataclass(value) and not inspect.isclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key if _is_scalar(key) else str(key): plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_data(item) for item in value]
    return value if _is_scalar(value) or inspect.isroutine(value) else str(value)  # a tool may be a function


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | Number | None)
