"""A response's choices, built from the replicas' updates: as a stream's chunks, or whole."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..chat.calls import Call
from ..chat.replies import Segment, text_of
from ..engine.detokenizer import decode
from . import bodies
from .intake import prompts_of
from .jobs import Job, Piece, Scored, Update
from .logprobs import Entry, Ledger, for_chat, for_completion
from .vocabulary import Vocabulary

Json = dict[str, Any]


class Choices(Protocol):
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def begin(self) -> Iterator[Json]: ...
    def take(self, prompt: int, update: Update) -> Iterator[Json]: ...
    def whole(self) -> list[Json]: ...


@dataclass
class _Said:
    ledger: Ledger | None
    text: str = ""
    entries: list[Entry] = field(default_factory=list)
    finish_reason: str | None = None
    segments: list[Segment] = field(default_factory=list)
    calls: int = 0

    def take(self, piece: Piece) -> list[Entry]:
        entries = self.ledger.of_piece(piece) if self.ledger else []
        self.text, self.finish_reason = self.text + piece.text, piece.finish_reason
        self.entries += entries
        self.segments += piece.segments
        self.calls += sum(segment.call is not None for segment in piece.segments)
        return entries


def _said(body: bodies.Sampling, has_logprobs: bool, vocabulary: Vocabulary) -> _Said:
    return _Said(Ledger(vocabulary, body.skip_special_tokens) if has_logprobs else None)


class CompletionChoices:
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: bodies.Completion, jobs: Sequence[Job], vocabulary: Vocabulary) -> None:
        self._body, self._jobs, self._vocabulary = body, jobs, vocabulary
        self._said = [_said(body, body.logprobs is not None, vocabulary) for _ in range(len(jobs) * body.n)]

    def begin(self) -> Iterator[Json]:
        for prompt, job in enumerate(self._jobs):
            if not job.scores and (self._body.echo or not job.choices):
                yield from self._echo(prompt, None)

    def take(self, prompt: int, update: Update) -> Iterator[Json]:
        if isinstance(update, Scored):
            yield from self._echo(prompt, update)
        elif isinstance(update, Piece):
            entries = self._said[index := prompt * self._body.n + update.choice].take(update)
            if update.text or entries or update.finish_reason:
                yield self._shown(index, update.text, entries)

    def whole(self) -> list[Json]:
        return [self._shown(index, said.text, said.entries) for index, said in enumerate(self._said)]

    def _echo(self, prompt: int, scored: Scored | None) -> Iterator[Json]:
        job, text, count = self._jobs[prompt], prompts_of(self._body)[prompt] if self._body.echo else "", self._body.n
        if not isinstance(text, str):
            text = decode(self._vocabulary.tokenizer, text, self._body.skip_special_tokens)
        for index in range(prompt * count, (prompt + 1) * count):
            said = self._said[index]
            said.text, said.finish_reason = text, None if job.choices else "length"
            if said.ledger and scored:
                said.entries = said.ledger.of_prompt(job.tokens, scored.logprobs, text)
            yield self._shown(index, text, said.entries)

    def _shown(self, index: int, text: str, entries: Sequence[Entry]) -> Json:
        said = self._said[index]
        logprobs = for_completion(entries, self._vocabulary) if said.ledger else None
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": said.finish_reason}


class ChatChoices:
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: bodies.Chat, vocabulary: Vocabulary) -> None:
        self._top, self._vocabulary = body.top_logprobs or 0, vocabulary
        self._said = [_said(body, body.logprobs, vocabulary) for _ in range(body.n)]

    def begin(self) -> Iterator[Json]:
        for index in range(len(self._said)):
            yield {
                "index": index,
                "delta": {"role": "assistant", "content": ""},
                "logprobs": None,
                "finish_reason": None,
            }

    def take(self, prompt: int, update: Update) -> Iterator[Json]:
        assert isinstance(update, Piece)
        said, (reasoning, content, calls) = self._said[update.choice], _parts(update.segments)
        numbered = [{"index": index} | _call(call) for index, call in enumerate(calls, said.calls)]
        entries = said.take(update)
        parts = {"reasoning_content": reasoning, "content": content, "tool_calls": numbered}
        if (delta := {name: part for name, part in parts.items() if part}) or entries or update.finish_reason:
            yield self._shown(update.choice, {"delta": delta}, entries)

    def whole(self) -> list[Json]:
        choices = []
        for index, (reasoning, content, calls) in enumerate(_parts(said.segments) for said in self._said):
            message: Json = {"role": "assistant", "content": content or (None if calls else ""), "refusal": None}
            message |= {"reasoning_content": reasoning} if reasoning else {}
            message |= {"tool_calls": list(map(_call, calls))} if calls else {}
            choices.append(self._shown(index, {"message": message}, self._said[index].entries))
        return choices

    def _shown(self, index: int, said_how: Json, entries: Sequence[Entry]) -> Json:
        said = self._said[index]
        logprobs = for_chat(entries, self._top, self._vocabulary) if said.ledger else None
        has_called = said.finish_reason == "stop" and said.calls
        reason = "tool_calls" if has_called else said.finish_reason
        return {"index": index, **said_how, "logprobs": logprobs, "finish_reason": reason}


def _parts(segments: Sequence[Segment]) -> tuple[str, str, list[Call]]:
    """The reasoning, the content and the calls."""
    calls = [segment.call for segment in segments if segment.call]
    return text_of(segments, "reasoning"), text_of(segments, "content"), calls


def _call(call: Call) -> Json:
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}
