"""Log-probabilities in OpenAI's two shapes, and each token's place in the text."""

import codecs
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .protocol import Delta
from .replying import Json
from .vocabulary import Vocabulary

_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class TokenLogprob(NamedTuple):
    token: int
    ranked: dict[int, float] | None  # None for a prompt's first token
    start: int  # in the text
    end: int


class LogprobTracker:
    """Places a choice's tokens in its text. Each is held until its text is sent, so none reveals a stop string."""

    def __init__(self, vocabulary: Vocabulary, skip_special_tokens: bool) -> None:
        self._skipped = vocabulary.special if skip_special_tokens else ()
        self._vocabulary, self._decoder = vocabulary, codecs.getincrementaldecoder("utf-8")("replace")
        self._waiting: deque[TokenLogprob] = deque()
        self._length = self._sent = 0

    def for_prompt(self, tokens: Sequence[int], scores: Sequence[dict[int, float]], text: str) -> list[TokenLogprob]:
        entries = [self._entry(*pair, text) for pair in zip(tokens, [None, *scores], strict=True)]
        self._length = self._sent = len(text)
        return entries

    def for_delta(self, delta: Delta) -> list[TokenLogprob]:
        self._waiting += (self._entry(*pair) for pair in zip(delta.tokens, delta.logprobs, strict=True))
        if delta.text and not self._sent and not delta.text.startswith(" "):
            self._drop_first_space()
        self._sent += len(delta.text)
        if delta.finish_reason:
            return [entry for entry in self._waiting if entry.start < self._sent or not delta.stop_string]
        entries = []
        while self._waiting and max(self._waiting[0].start + 1, self._waiting[0].end) <= self._sent:
            entries.append(self._waiting.popleft())
        return entries

    def _drop_first_space(self) -> None:
        """Shift the offsets, since SentencePiece decodes a text's first token without its space."""
        first = next((entry for entry in self._waiting if entry.end), None)
        if first and self._vocabulary.bytes_of(first.token).startswith(b" "):
            moved = (entry._replace(start=max(0, entry.start - 1), end=entry.end - 1) for entry in self._waiting)
            self._waiting, self._length = deque(moved), self._length - 1

    def _entry(self, token: int, ranked: dict[int, float] | None, prompt: str = "") -> TokenLogprob:
        """Place the next token. A skipped special token has no width, unless the prompt's text spells it out."""
        start, data = self._length, self._vocabulary.bytes_of(token)
        if token not in self._skipped or prompt.startswith(data.decode(errors="replace"), start):
            self._length += len(self._decoder.decode(data))
        return TokenLogprob(token, ranked, start, self._length)


def completion_logprobs(entries: Sequence[TokenLogprob], vocabulary: Vocabulary) -> Json:
    def top(ranked: dict[int, float]) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, value in _best_first(ranked):
            named.setdefault(vocabulary.name_of(token), value)
        return named

    return {
        "tokens": [vocabulary.name_of(entry.token) for entry in entries],
        "token_logprobs": [entry.ranked and max(entry.ranked[entry.token], _MIN_LOGPROB) for entry in entries],
        "top_logprobs": [entry.ranked and top(entry.ranked) for entry in entries],
        "text_offset": [entry.start for entry in entries],
    }


def chat_logprobs(
    entries: Iterable[tuple[int, dict[int, float] | None]], count: int, vocabulary: Vocabulary
) -> list[Json]:
    def describe(token: int, value: float) -> Json:
        name, data = vocabulary.name_of(token), vocabulary.bytes_of(token)
        return {"token": name, "logprob": max(value, _MIN_LOGPROB), "bytes": list(data)}

    return [
        describe(token, ranked[token]) | {"top_logprobs": [describe(*pair) for pair in _best_first(ranked)[:count]]}
        for token, ranked in entries
        if ranked
    ]


def _best_first(ranked: dict[int, float]) -> list[tuple[int, float]]:
    return sorted(((token, max(value, _MIN_LOGPROB)) for token, value in ranked.items()), key=lambda pair: -pair[1])
