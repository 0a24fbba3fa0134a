"""A job inside a replica: its requests to the engine, and what becomes of their tokens and logits."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..api.handoff import Handoff, hand_off
from ..api.model import NeuronModelForCausalLM
from ..engine.executor import Want
from ..engine.request import HostSampler, Request
from ..engine.sampling_params import SamplingParams
from ..errors import StepError
from ..runner.sampling import logprobs_of, sample
from .jobs import Job, Piece, Prefilled, Scored, Update
from .vocabulary import Constraint, Vocabulary


@dataclass
class _Choice:
    index: int
    constraint: Constraint | None
    sampler: HostSampler | None
    tokens_sent: int = 0
    text_sent: int = 0
    segments_sent: int = 0


class Task:
    """Making one needs no lock, and may be slow. All else happens between steps."""

    def __init__(self, number: int, job: Job, model: NeuronModelForCausalLM, vocabulary: Vocabulary) -> None:
        self.number, self.job, self._model, self._core = number, job, model, model.engine.core
        salted = SamplingParams(cache_salt=job.params.cache_salt)
        self.scoring = self._core.create(job.tokens, salted, want=Want.ALL_LOGITS) if job.scores else None
        self._scores: dict[int, dict[int, float]] = {}
        self.choices: dict[Request, _Choice] = {}  # that haven't ended
        constraints: Sequence[Constraint | None] = [None] * job.choices
        if job.grammar:
            constraints = vocabulary.constraints(job.grammar, job.choices, job.params.cache_salt)
        for index, constraint in enumerate(constraints):
            seed = None if job.params.seed is None else job.params.seed + index
            request = model.engine.create_request(job.tokens, job.params.model_copy(update={"seed": seed}), job.reply)
            request.keeps_all_pages = job.hands_off
            if constraint or job.hands_off:
                request.want = Want.LAST_LOGITS
            if constraint:
                request.eos, request.stops_at = [*vocabulary.eos, *job.params.stop_token_ids], constraint.is_complete
            self.choices[request] = _Choice(index, constraint, request.sampler)
            request.sampler = None  # this answers the logits, since it may have a mask to add

    @property
    def requests(self) -> list[Request]:
        return [*filter(None, [self.scoring]), *self.choices]

    def continue_from(self, handoff: Handoff) -> None:
        """Each choice then has logits to answer, and finds its prompt's KV when it gets its pages."""
        for request in self.choices:
            request.received, request.logits = handoff.kv, handoff.logits

    def advance(self, request: Request) -> Iterator[Update]:
        """After a step that may have moved it. Raises what has ended it."""
        if request.error:
            raise request.error
        if request is self.scoring:
            yield from self._score(request)
        elif self.job.hands_off:
            yield from self._hand_off(request)
        else:
            while request.logits is not None and not request.finish_reason:
                self._core.append(request, self._draw(request))
            if request.error:
                raise request.error
            yield from self._report(request)

    def _draw(self, request: Request) -> int:
        constraint, sampler = self.choices[request].constraint, self.choices[request].sampler
        allowed = constraint.allowed() if constraint else None
        if sampler:
            outcome = sampler(request, allowed)
        else:
            outcome = sample(request.logits[:1].numpy(), request.sampling_state(), allowed=allowed)
        if outcome.error:
            self._core.fail(request, outcome.error)
            raise outcome.error
        request.logprobs += outcome.logprobs
        if constraint:
            constraint.take(outcome.tokens[0])
        return outcome.tokens[0]

    def _report(self, request: Request) -> Iterator[Update]:
        assert request.detokenizer is not None
        choice, reason = self.choices[request], request.finish_reason
        if not (tokens := request.tokens[request.prompt_length + choice.tokens_sent :]):
            return
        text = request.detokenizer.text[choice.text_sent :]
        segments = request.detokenizer.segments[choice.segments_sent :]
        logprobs = request.logprobs[choice.tokens_sent : choice.tokens_sent + len(tokens)]
        choice.tokens_sent += len(tokens)
        choice.text_sent += len(text)
        choice.segments_sent += len(segments)
        cached = 0 if self.job.scores else request.cached_tokens or 0  # scoring has computed them all
        if reason:
            del self.choices[request]
        yield Piece(choice.index, tokens, text, segments, logprobs, reason, request.detokenizer.stopped, cached)

    def _score(self, request: Request) -> Iterator[Update]:
        """A chunk at a time, since a long prompt's logits take gigabytes."""
        while request.chunk_logits:
            start, logits = request.chunk_logits.popitem()
            self._score_chunk(request, start, logits)
        if request.logits is not None:
            self._core.remove(request)
            self.scoring = None
            yield Scored([self._scores[position] for position in range(1, len(request.tokens))])

    def _score_chunk(self, request: Request, start: int, logits: Tensor) -> None:
        for position, own in zip(range(start + 1, len(request.tokens)), logits.numpy(), strict=False):
            if not math.isfinite(own.max()):
                error = StepError(f"The logits at position {position - 1} aren't finite.")
                self._core.fail(request, error)
                raise error
            self._scores[position] = logprobs_of(own, request.tokens[position], self.job.params.logprobs or 0)

    def _hand_off(self, request: Request) -> Iterator[Update]:
        if request.logits is None:
            return
        if request.computed < request.prompt_length:  # it was preempted while its last step was in flight
            request.logits = None
            return
        data = hand_off(self._model, request, self._draw(request))
        self._core.remove(request)
        del self.choices[request]
        yield Prefilled(data)
