"""The step loop, on token ids. `generate`, `forward` and the public Engine all run on it."""

import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from ..errors import InputError
from .executor import Executor, Limits, Want
from .request import Request
from .sampling_params import SamplingParams
from .scheduler import Scheduler


class Core:
    """Several callers may have requests here at once, from any thread. A step moves everyone's."""

    def __init__(self, executor: Executor, limits: Limits) -> None:
        self.limits = limits
        self.scheduler = Scheduler(limits)
        self.lock = threading.RLock()
        self._executor: Executor | None = executor
        self.assignments = self.dropped = 0
        self._ids = itertools.count()

    def add(
        self, prompt: Sequence[int], params: SamplingParams, eos: Sequence[int], seed: int, want: Want = Want.TOKEN
    ) -> Request:
        """Queue a request, unless it could never run. With ALL_LOGITS it only reads its prompt."""
        limits, generates = self.limits, want is not Want.ALL_LOGITS
        self._check_prompt(prompt, generates)
        self._check_tokens(params.logit_bias or (), "logit_bias")
        max_length = min(limits.sequence_length, len(prompt) + (params.max_tokens or limits.sequence_length))
        capacity = limits.pages * limits.page_size
        if params.max_tokens is None:
            max_length = max(min(max_length, capacity + 1), len(prompt) + 1)
        if (kept := max_length - 1 if generates else len(prompt)) > capacity:  # the last token is never fed back
            raise InputError(
                f"This request needs KV for {kept} tokens, but pa_num_blocks={limits.pages} holds {capacity}. "
                f"Ask for fewer, or use pa_num_blocks={-(-kept // limits.page_size)}."
            )
        with self.lock:
            self._open_executor()
            request = Request(next(self._ids), list(prompt), params, max_length, eos, seed, want)
            self.scheduler.add(request)
        return request

    def step(self) -> None:
        with self.lock:
            executor, rows = self._open_executor(), self.scheduler.schedule()
            outcomes = executor.step(list(rows.values())) if rows else []
            for (request, row), outcome in zip(rows.items(), outcomes, strict=True):
                request.computed, request.logits = row.start + len(row.tokens), outcome.logits
                self.assignments += outcome.assignments
                self.dropped += outcome.dropped
                if outcome.logprobs is not None:
                    request.logprobs.append(outcome.logprobs)
                if outcome.token is not None:
                    self.append(request, outcome.token)

    def append(self, request: Request, token: int) -> None:
        with self.lock:
            request.append(token)
            if request.finish_reason:
                self.scheduler.remove(request)

    def remove(self, request: Request) -> None:
        with self.lock:
            self.scheduler.remove(request)

    def run(self, requests: Iterable[Request]) -> None:
        """Step until each has finished, or waits for its owner."""
        for request in requests:
            while not self._has_come_to_rest(request):
                self.step()

    @contextmanager
    def owned(self) -> Iterator[list[Request]]:
        """A list for a call's requests. However the call ends, none of them stays behind."""
        requests: list[Request] = []
        try:
            yield requests
        finally:
            for request in requests:
                self.remove(request)

    def close(self) -> None:
        with self.lock:
            self._executor = None

    def _check_tokens(self, tokens: Iterable[int], name: str) -> None:
        for token in tokens:
            if not 0 <= token < self.limits.vocabulary:
                raise InputError(
                    f"{name} has the token id {token}, but ids run from 0 to {self.limits.vocabulary - 1}."
                )

    def _has_come_to_rest(self, request: Request) -> bool:
        with self.lock:  # another thread's step may be halfway through it
            return bool(request.finish_reason) or request.is_waiting_for_owner

    def _open_executor(self) -> Executor:
        if self._executor is None:
            raise InputError("This model is closed. Load it again.")
        return self._executor

    def _check_prompt(self, prompt: Sequence[int], generates: bool) -> None:
        limits, length = self.limits, len(prompt)
        longest = min(limits.max_context_length, limits.sequence_length - generates)
        if not prompt:
            raise InputError(f"The prompt is empty: it has 0 tokens, but needs from 1 to {longest}.")
        if length + generates > limits.sequence_length:
            raise InputError(
                f"The prompt has {length} tokens, but sequence_length={limits.sequence_length} leaves room for "
                f"{longest}. Shorten it, or load the model with a sequence_length of {length + generates} or more."
            )
        if length > longest:
            raise InputError(
                f"The prompt has {length} tokens, but max_context_length={longest}. "
                f"Shorten it, or load the model with max_context_length={length}."
            )
        self._check_tokens(prompt, "The prompt")
