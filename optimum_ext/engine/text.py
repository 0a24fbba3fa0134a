"""Between text and tokens."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Protocol

from ..errors import InputError, OptimumExtError

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


class Tokenizer(Protocol):
    """The part of transformers' tokenizers that the engine uses."""

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]: ...
    def decode(self, token_ids: list[int], **options: Any) -> Any: ...
    def apply_chat_template(self, conversation: Any, **options: Any) -> Any: ...


def is_token_ids(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and all(isinstance(token, Integral) for token in prompt)


def is_messages(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and all(isinstance(message, Mapping) for message in prompt)


def tokenize(prompt: Any, tokenizer: Tokenizer, add_special_tokens: bool) -> list[int]:
    """Text, or chat messages."""
    if is_messages(prompt):
        try:
            prompt = tokenizer.apply_chat_template(list(prompt), add_generation_prompt=True, tokenize=False)
        except OptimumExtError:
            raise
        except Exception as cause:  # a template may raise anything
            raise InputError(f"The messages can't be put through the model's chat template: {cause}") from cause
        add_special_tokens = False  # the template writes them
    if not isinstance(prompt, str):
        raise InputError(f"A prompt is text, a list of messages or a list of token ids, not {prompt!r:.80}.")
    try:
        prompt.encode()
    except UnicodeEncodeError as cause:
        raise InputError(f"The prompt is not valid Unicode at character {cause.start}. Give it as UTF-8.") from cause
    return tokenizer.encode(prompt, add_special_tokens=add_special_tokens) if prompt else []


def tokenize_prefix(prompt: Any, tokenizer: Tokenizer, add_special_tokens: bool) -> list[int]:
    """For messages that a user's turn follows, what the chat template writes before that turn's text."""
    if not is_messages(prompt) or prompt[-1].get("role") == "user":
        return tokenize(prompt, tokenizer, add_special_tokens)
    one, other = (tokenize([*prompt, {"role": "user", "content": text}], tokenizer, False) for text in ("A", "0"))
    return one[: next((at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), None)]


def without_beginnings(text: str, marks: Sequence[str]) -> str:
    """Less its longest tail that is the beginning of a mark."""
    end = len(text)
    for mark in marks:
        at = text.find(mark[0], max(0, len(text) - len(mark) + 1), end)
        while at >= 0 and not mark.startswith(text[at:]):
            at = text.find(mark[0], at + 1, end)
        end = end if at < 0 else at
    return text[:end]


class Detokenizer:
    """The text of a growing output. What it has shown is never taken back."""

    _CONTEXT = 4  # tokens decoded before the new ones, since a token's text depends on what precedes it

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stop: Sequence[str]) -> None:
        self._tokenizer, self._stop = tokenizer, stop
        # Not from the middle of a character: some tokenizers would then give up on every byte that follows it.
        starts = [max(0, len(prompt) - self._CONTEXT - back) for back in range(4)]
        self._context_from = next((at for at in starts if self._decode(prompt[at:])[:1] != "\ufffd"), starts[0])
        self._read = len(prompt)
        self._text = ""
        self.stopped = False

    def read(self, tokens: list[int], final: bool, may_stop: bool) -> None:
        if self.stopped or self._read == len(tokens):
            return
        before, after = (self._decode(tokens[self._context_from : end]) for end in (self._read, len(tokens)))
        if not final and (len(after) <= len(before) or after.endswith("\ufffd")):
            return  # a character may still be split over tokens
        text, known = self._text + after[len(before) :], len(self._text)
        hits = [text.find(stop, max(0, known - len(stop) + 1)) for stop in self._stop if may_stop]
        end = min((hit for hit in hits if hit >= 0), default=None)
        # In one statement, which Ctrl-C can't split.
        self._context_from, self._read, self._text, self.stopped = self._read, len(tokens), text[:end], end is not None

    def text(self, final: bool) -> str:
        """Until the end, less any tail that may turn out to begin a stop string."""
        return self._text if final else without_beginnings(self._text, self._stop)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
