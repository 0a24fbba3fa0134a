"""The responses of OpenAI's completions and chat completions."""

import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..chat.replies import Segment, calls_of, text_of
from ..engine.detokenizer import decode
from .bodies import Chat, Completion, GenerationBody, StreamOptions
from .dispatch import PendingRequest
from .errors import ApiError
from .gateway import encode_json
from .logprobs import LogprobTracker, TokenLogprob, chat_logprobs, completion_logprobs
from .preprocessing import prompts_of
from .protocol import Delta, Scored, Update
from .replying import Json, Writer, new_id
from .vocabulary import Vocabulary


@dataclass
class _Choice:
    tracker: LogprobTracker | None
    text: list[str] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    entries: list[TokenLogprob] = field(default_factory=list)
    finish_reason: str | None = None
    segments: list[Segment] = field(default_factory=list)
    calls: int = 0

    def add(self, delta: Delta) -> list[TokenLogprob]:
        entries = self.tracker.for_delta(delta) if self.tracker else []
        self.text.append(delta.text)
        self.tokens += delta.tokens
        self.entries += entries
        self.segments += delta.segments
        self.finish_reason = delta.finish_reason
        return entries


class _ChoicesWriter(Writer):
    last_frame = "data: [DONE]\n\n"
    id_prefix: str
    objects: tuple[str, str]  # of a response, and of a chunk

    def __init__(
        self, body: GenerationBody, model: str, pending: PendingRequest, vocabulary: Vocabulary, has_logprobs: bool
    ) -> None:
        self._jobs, self._usage, self._vocabulary = pending.jobs, pending.usage, vocabulary
        self._options, self._returns_ids = body.stream_options or StreamOptions(), body.return_token_ids
        self._head = {"id": new_id(self.id_prefix), "object": self.objects[body.stream], "created": int(time.time())}
        self._head["model"] = model
        self._choices = [
            _Choice(LogprobTracker(vocabulary, body.skip_special_tokens) if has_logprobs else None)
            for _ in range(len(self._jobs) * body.n)
        ]

    def frame(self, event: Json) -> str:
        return f"data: {encode_json(event)}\n\n"

    def end(self) -> Iterator[Json]:
        if self._options.include_usage:
            yield self._head | {"choices": [], "usage": self._usage_so_far()}

    def fail(self, error: ApiError) -> Iterator[Json]:
        yield error.body

    def whole(self) -> Json:
        choices = [self._finished(index, choice) for index, choice in enumerate(self._choices)]
        return self._head | {"choices": choices, "usage": self._usage_so_far()}

    @abstractmethod
    def _finished(self, index: int, choice: _Choice) -> Json: ...

    def _chunk(self, choice: Json) -> Json:
        usage = self._usage_so_far() if self._options.continuous_usage_stats else None
        return self._head | {"choices": [choice]} | ({"usage": usage} if self._options.include_usage else {})

    def _ids(self, **ids: Sequence[int] | None) -> Json:
        return ids if self._returns_ids else {}

    def _usage_so_far(self) -> Json:
        usage = self._usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }


class CompletionWriter(_ChoicesWriter):
    id_prefix, objects = "cmpl-", ("text_completion", "text_completion")

    def __init__(self, body: Completion, model: str, pending: PendingRequest, vocabulary: Vocabulary) -> None:
        super().__init__(body, model, pending, vocabulary, body.logprobs is not None)
        self._body, self._begun = body, set[int]()

    def begin(self) -> Iterator[Json]:
        for prompt, job in enumerate(self._jobs):
            if not job.scores and (self._body.echo or not job.choices):
                yield from self._echo(prompt, None)

    def add(self, prompt: int, update: Update) -> Iterator[Json]:
        if isinstance(update, Scored):
            yield from self._echo(prompt, update)
        elif isinstance(update, Delta):
            entries = self._choices[index := prompt * self._body.n + update.choice].add(update)
            if update.text or entries or update.finish_reason or self._returns_ids:
                yield self._piece(index, update.text, update.tokens, entries)

    def _finished(self, index: int, choice: _Choice) -> Json:
        return self._choice(index, "".join(choice.text), choice.tokens, choice.entries, is_first=True)

    def _echo(self, prompt: int, scored: Scored | None) -> Iterator[Json]:
        job, text, count = self._jobs[prompt], prompts_of(self._body)[prompt] if self._body.echo else "", self._body.n
        if self._body.echo and (self._body.truncate_prompt_tokens or not isinstance(text, str)):
            text = decode(self._vocabulary.tokenizer, job.tokens, self._body.skip_special_tokens)
        for index in range(prompt * count, (prompt + 1) * count):
            choice = self._choices[index]
            choice.text, choice.finish_reason = [str(text)], None if job.choices else "length"
            if choice.tracker and scored:
                choice.entries = choice.tracker.for_prompt(job.tokens, scored.logprobs, choice.text[0])
            yield self._piece(index, choice.text[0], [], choice.entries)

    def _piece(self, index: int, text: str, tokens: Sequence[int], entries: Sequence[TokenLogprob]) -> Json:
        is_first = index not in self._begun
        self._begun.add(index)
        return self._chunk(self._choice(index, text, tokens, entries, is_first))

    def _choice(
        self, index: int, text: str, tokens: Sequence[int], entries: Sequence[TokenLogprob], is_first: bool
    ) -> Json:
        choice, prompt = self._choices[index], self._jobs[index // self._body.n].tokens
        logprobs = completion_logprobs(entries, self._vocabulary) if choice.tracker else None
        ids = self._ids(token_ids=tokens, prompt_token_ids=prompt if is_first else None)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": choice.finish_reason, **ids}


class ChatWriter(_ChoicesWriter):
    id_prefix, objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, body: Chat, model: str, pending: PendingRequest, vocabulary: Vocabulary) -> None:
        super().__init__(body, model, pending, vocabulary, body.logprobs)
        self._top = body.top_logprobs or 0

    def begin(self) -> Iterator[Json]:
        for index in range(len(self._choices)):
            delta = {"role": "assistant", "content": ""}
            chunk = self._chunk({"index": index, "delta": delta, "logprobs": None, "finish_reason": None})
            yield chunk | self._ids(prompt_token_ids=self._jobs[0].tokens)

    def add(self, prompt: int, update: Update) -> Iterator[Json]:
        assert isinstance(update, Delta)
        choice, calls = self._choices[update.choice], list[Json]()
        for name, arguments in filter(None, (segment.call for segment in update.segments)):
            choice.calls += bool(name)
            if name or not calls:
                calls.append(
                    {"index": choice.calls - 1} | (_call(name, "") if name else {"function": {"arguments": ""}})
                )
            calls[-1]["function"]["arguments"] += arguments
        entries = choice.add(update)
        parts = {
            "reasoning_content": text_of(update.segments, "reasoning"),
            "content": text_of(update.segments, "content"),
        }
        delta = {name: part for name, part in (parts | {"tool_calls": calls}).items() if part}
        if delta or entries or update.finish_reason or self._returns_ids:
            yield self._chunk(self._choice(update.choice, {"delta": delta}, update.tokens, entries))

    def whole(self) -> Json:
        return super().whole() | self._ids(prompt_token_ids=self._jobs[0].tokens)

    def _finished(self, index: int, choice: _Choice) -> Json:
        reasoning, calls = text_of(choice.segments, "reasoning"), calls_of(choice.segments)
        content = text_of(choice.segments, "content") or (None if calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        message |= {"reasoning_content": reasoning} if reasoning else {}
        message |= {"tool_calls": [_call(*call) for call in calls]} if calls else {}
        return self._choice(index, {"message": message}, choice.tokens, choice.entries)

    def _choice(self, index: int, message: Json, tokens: Sequence[int], entries: Sequence[TokenLogprob]) -> Json:
        choice, logprobs = self._choices[index], None
        if choice.tracker:
            logprobs = {
                "content": chat_logprobs((entry[:2] for entry in entries), self._top, self._vocabulary),
                "refusal": None,
            }
        reason = "tool_calls" if choice.finish_reason == "stop" and choice.calls else choice.finish_reason
        return {"index": index, **message, "logprobs": logprobs, "finish_reason": reason, **self._ids(token_ids=tokens)}


def _call(name: str, arguments: str) -> Json:
    return {"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": arguments}}
