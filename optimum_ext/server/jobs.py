"""A job within a replica: its requests in the engine, and the updates that their results become."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..api.model import NeuronModelForCausalLM
from ..api.task_models import TaskModel
from ..chat.conversation import Encoded
from ..engine.executor import Want
from ..engine.request import HostSampler, Request
from ..engine.sampling_params import SamplingParams
from ..errors import StepError
from ..runner.sampling import logprobs_of, sample
from .handoff import hand_off
from .protocol import Delta, Pooled, Prefilled, Scored, Submit, Update

_CHUNK_BYTES = 1 << 31


@dataclass
class _Choice:
    index: int
    sampler: HostSampler | None
    tokens_sent: int = 0
    text_sent: int = 0
    segments_sent: int = 0
    reasoning_sent: int = 0


class RunningJob:
    """A job's requests in the engine, and the updates that their tokens and logits become.

    Making one may be slow, and needs no lock. Everything else happens between steps.
    """

    def __init__(self, submit: Submit, model: NeuronModelForCausalLM) -> None:
        job = self.spec = submit.job
        self.id, self._model, self._core = submit.job_id, model, model.engine.core
        salted = SamplingParams(cache_salt=job.params.cache_salt)
        self.scoring = self._core.create(job.tokens, salted, want=Want.ALL_LOGITS) if job.scores else None
        self._scores: dict[int, dict[int, float]] = {}
        self.choices: dict[Request, _Choice] = {}  # that haven't finished
        prompt = Encoded(job.tokens, job.reply, job.grammar, job.images)
        for index in range(job.choices):
            seed = None if job.params.seed is None else job.params.seed + index
            request = model.engine.create_request(prompt, job.params.model_copy(update={"seed": seed}))
            request.keeps_all_pages, request.want = job.is_prefill, Want.LAST_LOGITS if job.is_prefill else request.want
            self.choices[request] = _Choice(index, request.sampler)
            request.sampler = None  # the job calls it instead, since logits may also come from a prefill node
        for request in self.requests:
            request.priority, request.adapter = job.priority, model.engine.find_adapter(job.adapter)

    @property
    def requests(self) -> list[Request]:
        return [*filter(None, [self.scoring]), *self.choices]

    def advance(self, request: Request) -> Iterator[Update]:
        """Handle whatever the last step gave one of the requests. Raises the error that has ended it, if any."""
        if request.error:
            raise request.error
        if request is self.scoring:
            yield from self._score(request)
        elif self.spec.is_prefill:
            yield from self._export_prefill(request)
        else:
            while request.logits is not None and not request.finish_reason:
                self._core.append(request, self._sample(request))
            if request.error:
                raise request.error
            yield from self._delta(request)

    def _sample(self, request: Request) -> int:
        if sampler := self.choices[request].sampler:
            result = sampler(request)
        else:
            kernel = self._model.loaded_model().backend.host_sampler
            result = sample(request.logits[:1].numpy(), request.sampling_state(), kernel=kernel)
        if result.error:
            self._core.fail(request, result.error)
            raise result.error
        request.logprobs += result.logprobs
        return result.tokens[0]

    def _delta(self, request: Request) -> Iterator[Update]:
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
        reports_cache = reason and choice.index == 0 and not self.spec.scores  # scoring has computed every token
        cached = (request.cached_tokens or 0) if reports_cache else 0
        if reason:
            del self.choices[request]
        stop, reasoned = request.detokenizer.stop_string, request.detokenizer.reasoning_tokens - choice.reasoning_sent
        choice.reasoning_sent += reasoned
        yield Delta(choice.index, tokens, text, segments, logprobs, reason, stop, reasoned, cached)

    def _score(self, request: Request) -> Iterator[Update]:
        """Score the prompt a chunk at a time, since a long one's logits take gigabytes."""
        count = self.spec.params.logprobs or 0
        while request.chunk_logits:
            start, chunk = request.chunk_logits.popitem()
            for position, logits in zip(range(start + 1, len(request.tokens)), chunk.numpy(), strict=False):
                if not math.isfinite(logits.max()):
                    error = StepError(f"The logits at position {position - 1} aren't finite.")
                    self._core.fail(request, error)
                    raise error
                self._scores[position] = logprobs_of(logits, request.tokens[position], count)
        if request.logits is not None:
            self._core.remove(request)
            self.scoring = None
            yield Scored([self._scores[position] for position in range(1, len(request.tokens))])

    def _export_prefill(self, request: Request) -> Iterator[Update]:
        if request.logits is None:
            return
        if request.computed < request.prompt_length:  # it was preempted while its last step was in flight
            request.logits = None
            return
        data = hand_off(self._model, request, self._sample(request))
        self._core.remove(request)
        del self.choices[request]
        yield Prefilled([data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES)])


class RunningTexts:
    """As RunningJob, for a job of texts that are embedded or classified."""

    scoring = None

    def __init__(self, submit: Submit, model: TaskModel) -> None:
        job = self.spec = submit.job
        self.id, self._model = submit.job_id, model
        self.choices = {
            model.runner.request(text, True, job.params.cache_salt): index for index, text in enumerate(job.texts)
        }
        self._pooled: dict[int, Tensor] = {}
        for request in self.choices:
            request.priority = job.priority

    @property
    def requests(self) -> list[Request]:
        return list(self.choices)

    def advance(self, request: Request) -> Iterator[Update]:
        if request.error:
            raise request.error
        if request.logits is not None:
            index = self.choices[request]
            self._pooled[index] = self._model.runner.take(request, self.spec.texts[index], pooled=True)
            del self.choices[request]
            if not self.choices:
                yield Pooled(self._model.readout(torch.cat([self._pooled[at] for at in range(len(self._pooled))])))
