"""Log-probabilities in OpenAI's two forms."""

import codecs
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from .jobs import Piece
from .vocabulary import Vocabulary

_LEAST = -9999.0  # OpenAI's word for minus infinity, which JSON lacks


class Entry(NamedTuple):
    token: int
    ranked: dict[int, float] | None  # None for a prompt's first token
    start: int  # in the text
    end: int


class Ledger:
    """One choice's tokens. Each waits until its text has been shown, so that none gives a stop string away."""

    def __init__(self, vocabulary: Vocabulary, skip_special_tokens: bool) -> None:
        self._skipped = vocabulary.special if skip_special_tokens else ()
        self._vocabulary, self._decoder = vocabulary, codecs.getincrementaldecoder("utf-8")("replace")
        self._waiting: deque[Entry] = deque()
        self._length = self._shown = 0

    def of_prompt(self, tokens: Sequence[int], scores: Sequence[dict[int, float]], text: str) -> list[Entry]:
        entries = [self._entry(*pair, text) for pair in zip(tokens, [None, *scores], strict=True)]
        self._length = self._shown = len(text)
        return entries

    def of_piece(self, piece: Piece) -> list[Entry]:
        self._waiting += (self._entry(*pair) for pair in zip(piece.tokens, piece.logprobs, strict=True))
        if piece.text and not self._shown and not piece.text.startswith(" "):
            self._drop_first_space()
        self._shown += len(piece.text)
        if piece.finish_reason:
            return [entry for entry in self._waiting if entry.start < self._shown or not piece.is_cut]
        entries = []
        while self._waiting and max(self._waiting[0].start + 1, self._waiting[0].end) <= self._shown:
            entries.append(self._waiting.popleft())
        return entries

    def _drop_first_space(self) -> None:
        """SentencePiece decodes a text's first token without its space."""
        first = next((entry for entry in self._waiting if entry.end), None)
        if first and self._vocabulary.bytes_of(first.token).startswith(b" "):
            moved = (entry._replace(start=max(0, entry.start - 1), end=entry.end - 1) for entry in self._waiting)
            self._waiting, self._length = deque(moved), self._length - 1

    def _entry(self, token: int, ranked: dict[int, float] | None, prompt: str = "") -> Entry:
        """A skipped token takes no room, unless the prompt's text spells it out."""
        start, data = self._length, self._vocabulary.bytes_of(token)
        if token not in self._skipped or prompt.startswith(data.decode(errors="replace"), start):
            self._length += len(self._decoder.decode(data))
        return Entry(token, ranked, start, self._length)


def for_completion(entries: Sequence[Entry], vocabulary: Vocabulary) -> dict[str, Any]:
    def top(ranked: dict[int, float]) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, value in _best_first(ranked):
            named.setdefault(vocabulary.name_of(token), value)
        return named

    return {
        "tokens": [vocabulary.name_of(entry.token) for entry in entries],
        "token_logprobs": [entry.ranked and max(entry.ranked[entry.token], _LEAST) for entry in entries],
        "top_logprobs": [entry.ranked and top(entry.ranked) for entry in entries],
        "text_offset": [entry.start for entry in entries],
    }


def for_chat(entries: Sequence[Entry], count: int, vocabulary: Vocabulary) -> dict[str, Any]:
    def shown(token: int, value: float) -> dict[str, Any]:
        name, data = vocabulary.name_of(token), vocabulary.bytes_of(token)
        return {"token": name, "logprob": max(value, _LEAST), "bytes": list(data)}

    content = [
        shown(token, ranked[token]) | {"top_logprobs": [shown(*pair) for pair in _best_first(ranked)[:count]]}
        for token, ranked, _, _ in entries
        if ranked
    ]
    return {"content": content, "refusal": None}


def _best_first(ranked: dict[int, float]) -> list[tuple[int, float]]:
    return sorted(((token, max(value, _LEAST)) for token, value in ranked.items()), key=lambda pair: -pair[1])
