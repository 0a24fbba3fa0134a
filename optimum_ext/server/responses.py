"""Building a response from the replicas' updates: its choices and log-probabilities, whole or as a stream."""

import asyncio
import codecs
import itertools
import json
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastapi.responses import Response, StreamingResponse
from starlette.requests import ClientDisconnect

from ..chat.replies import Call, Segment, text_of
from ..engine.detokenizer import decode
from .bodies import Chat, Completion, GenerationBody, StreamOptions
from .dispatch import PendingRequest
from .preprocessing import prompts_of
from .protocol import ApiError, Delta, Job, Scored, Update
from .vocabulary import Vocabulary

Json = dict[str, Any]

_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_encode = json.JSONEncoder(separators=(",", ":")).encode  # in ASCII, so no character can be taken for a line's end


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
            return [entry for entry in self._waiting if entry.start < self._sent or not delta.hit_stop_string]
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


def _completion_logprobs(entries: Sequence[TokenLogprob], vocabulary: Vocabulary) -> Json:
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


def _chat_logprobs(entries: Sequence[TokenLogprob], count: int, vocabulary: Vocabulary) -> Json:
    def describe(token: int, value: float) -> Json:
        name, data = vocabulary.name_of(token), vocabulary.bytes_of(token)
        return {"token": name, "logprob": max(value, _MIN_LOGPROB), "bytes": list(data)}

    content = [
        describe(token, ranked[token]) | {"top_logprobs": [describe(*pair) for pair in _best_first(ranked)[:count]]}
        for token, ranked, _, _ in entries
        if ranked
    ]
    return {"content": content, "refusal": None}


def _best_first(ranked: dict[int, float]) -> list[tuple[int, float]]:
    return sorted(((token, max(value, _MIN_LOGPROB)) for token, value in ranked.items()), key=lambda pair: -pair[1])


@dataclass
class _ChoiceOutput:
    tracker: LogprobTracker | None
    text: str = ""
    entries: list[TokenLogprob] = field(default_factory=list)
    finish_reason: str | None = None
    segments: list[Segment] = field(default_factory=list)
    calls: int = 0

    def add(self, delta: Delta) -> list[TokenLogprob]:
        entries = self.tracker.for_delta(delta) if self.tracker else []
        self.text, self.finish_reason = self.text + delta.text, delta.finish_reason
        self.entries += entries
        self.segments += delta.segments
        self.calls += sum(segment.call is not None for segment in delta.segments)
        return entries


def _new_outputs(count: int, body: GenerationBody, has_logprobs: bool, vocabulary: Vocabulary) -> list[_ChoiceOutput]:
    skips = body.skip_special_tokens
    return [_ChoiceOutput(LogprobTracker(vocabulary, skips) if has_logprobs else None) for _ in range(count)]


class CompletionChoices:
    """A completion's choices. `begin` and `add` yield a stream's chunks, and `finished` gives all of it at once."""

    id_prefix, response_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: Completion, jobs: Sequence[Job], vocabulary: Vocabulary) -> None:
        self._body, self._jobs, self._vocabulary = body, jobs, vocabulary
        self._outputs = _new_outputs(len(jobs) * body.n, body, body.logprobs is not None, vocabulary)

    def begin(self) -> Iterator[Json]:
        for prompt, job in enumerate(self._jobs):
            if not job.scores and (self._body.echo or not job.choices):
                yield from self._echo(prompt, None)

    def add(self, prompt: int, update: Update) -> Iterator[Json]:
        if isinstance(update, Scored):
            yield from self._echo(prompt, update)
        elif isinstance(update, Delta):
            entries = self._outputs[index := prompt * self._body.n + update.choice].add(update)
            if update.text or entries or update.finish_reason:
                yield self._choice(index, update.text, entries)

    def finished(self) -> list[Json]:
        return [self._choice(index, output.text, output.entries) for index, output in enumerate(self._outputs)]

    def _echo(self, prompt: int, scored: Scored | None) -> Iterator[Json]:
        job, text, count = self._jobs[prompt], prompts_of(self._body)[prompt] if self._body.echo else "", self._body.n
        if not isinstance(text, str):
            text = decode(self._vocabulary.tokenizer, text, self._body.skip_special_tokens)
        for index in range(prompt * count, (prompt + 1) * count):
            output = self._outputs[index]
            output.text, output.finish_reason = text, None if job.choices else "length"
            if output.tracker and scored:
                output.entries = output.tracker.for_prompt(job.tokens, scored.logprobs, text)
            yield self._choice(index, text, output.entries)

    def _choice(self, index: int, text: str, entries: Sequence[TokenLogprob]) -> Json:
        output = self._outputs[index]
        logprobs = _completion_logprobs(entries, self._vocabulary) if output.tracker else None
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": output.finish_reason}


class ChatChoices:
    """A chat completion's choices, with the same methods as CompletionChoices."""

    id_prefix, response_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Chat, vocabulary: Vocabulary) -> None:
        self._top, self._vocabulary = body.top_logprobs or 0, vocabulary
        self._outputs = _new_outputs(body.n, body, body.logprobs, vocabulary)

    def begin(self) -> Iterator[Json]:
        for index in range(len(self._outputs)):
            delta = {"role": "assistant", "content": ""}
            yield {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}

    def add(self, prompt: int, update: Update) -> Iterator[Json]:
        assert isinstance(update, Delta)
        output, (reasoning, content, calls) = self._outputs[update.choice], _parts(update.segments)
        numbered = [{"index": index} | _call(call) for index, call in enumerate(calls, output.calls)]
        entries = output.add(update)
        parts = {"reasoning_content": reasoning, "content": content, "tool_calls": numbered}
        if (delta := {name: part for name, part in parts.items() if part}) or entries or update.finish_reason:
            yield self._choice(update.choice, {"delta": delta}, entries)

    def finished(self) -> list[Json]:
        choices = []
        for index, (reasoning, content, calls) in enumerate(_parts(output.segments) for output in self._outputs):
            message: Json = {"role": "assistant", "content": content or (None if calls else ""), "refusal": None}
            message |= {"reasoning_content": reasoning} if reasoning else {}
            message |= {"tool_calls": list(map(_call, calls))} if calls else {}
            choices.append(self._choice(index, {"message": message}, self._outputs[index].entries))
        return choices

    def _choice(self, index: int, message: Json, entries: Sequence[TokenLogprob]) -> Json:
        output = self._outputs[index]
        logprobs = _chat_logprobs(entries, self._top, self._vocabulary) if output.tracker else None
        has_called = output.finish_reason == "stop" and output.calls
        reason = "tool_calls" if has_called else output.finish_reason
        return {"index": index, **message, "logprobs": logprobs, "finish_reason": reason}


def _parts(segments: Sequence[Segment]) -> tuple[str, str, list[Call]]:
    """Split segments into the reasoning, the content and the tool calls."""
    calls = [segment.call for segment in segments if segment.call]
    return text_of(segments, "reasoning"), text_of(segments, "content"), calls


def _call(call: Call) -> Json:
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}


Choices = CompletionChoices | ChatChoices


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(value), status, headers, "application/json")


def error_response(error: ApiError) -> Response:
    return json_response(error.body, error.status, _ERROR_HEADERS.get(error.status))


async def respond(pending: PendingRequest, choices: Choices, body: GenerationBody, model: str) -> Response:
    kind = choices.chunk_object if body.stream else choices.response_object
    response_id = f"{choices.id_prefix}-{secrets.token_hex(12)}"
    head = {"id": response_id, "object": kind, "created": int(time.time()), "model": model}
    if body.stream:
        await pending.accepted()
        events = _events(pending, choices, head, body.stream_options or StreamOptions())
        unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(events, headers=unbuffered, media_type="text/event-stream")
    updates = [pair async for pair in pending.updates()]

    def build() -> Response:
        for _ in itertools.chain(choices.begin(), *(choices.add(*pair) for pair in updates)):
            pass  # the choices are what the chunks of a stream would add up to
        return json_response(head | {"choices": choices.finished(), "usage": pending.usage})

    return await asyncio.to_thread(build)


async def _events(pending: PendingRequest, choices: Choices, head: Json, options: StreamOptions) -> AsyncIterator[str]:
    """Yield a stream's server-sent events."""

    def chunk(choice: Json) -> str:
        usage = pending.usage if options.continuous_usage_stats else None
        return _event(head | {"choices": [choice]} | ({"usage": usage} if options.include_usage else {}))

    for choice in choices.begin():
        yield chunk(choice)
    try:
        async for pair in pending.updates():
            for choice in choices.add(*pair):
                yield chunk(choice)
    except ClientDisconnect:
        return
    except ApiError as error:
        yield _event(error.body)
    else:
        if options.include_usage:
            yield _event(head | {"choices": [], "usage": pending.usage})
    yield "data: [DONE]\n\n"


def _event(value: Json) -> str:
    return f"data: {_encode(value)}\n\n"
