"""One step: choosing its rows, launching it, and giving each request what came of it."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable
from itertools import takewhile
from typing import NamedTuple, TypeVar

from ..errors import OptimumExtError, StepError
from .allocator import Allocator
from .executor import Executor, Launched, Limits, Row, RowResult, Want
from .request import Drafter, Request
from .scheduler import Scheduler
from .timeline import Timeline

Result = TypeVar("Result")


class _Flight(NamedTuple):
    rows: dict[Request, Row]
    step: Launched
    void: set[Request]  # whose rows follow a token that was never drawn


class Stepper:
    """It takes no lock, and an interrupt may leave it torn: Core sees to both."""

    def __init__(self, executor: Executor, limits: Limits, timeline: Timeline) -> None:
        self._executor: Executor | None = executor
        self._limits, self._timeline = limits, timeline
        self._flights: deque[_Flight] = deque()
        self.allocator = Allocator(limits)
        self.scheduler = Scheduler(limits, self.allocator)
        self.dirty = False
        self.assignments = self.dropped = self.draft_tokens = self.accepted_tokens = 0

    @property
    def executor(self) -> Executor:
        if self._executor is None:
            raise self._why_closed()
        return self._executor

    def close(self, why: Callable[[], Exception]) -> None:
        self._executor, self._why_closed = None, why
        self._flights.clear()

    def step(self) -> None:
        while len(self._flights) < self._limits.stages + self._limits.overlap and self._launch():
            pass
        if self._flights:
            self._read()

    def drain(self) -> None:
        while self._flights:
            self._read()

    def append(self, request: Request, token: int) -> None:
        self.accepted_tokens += request.append(token)
        self.allocator.advance(request)
        self._judge(request)

    def remove(self, request: Request) -> None:
        if request.drafter:
            request.drafter.forget(request)
        self.scheduler.remove(request)

    def fail(self, request: Request, error: Exception) -> None:
        if not isinstance(error, OptimumExtError):
            cause, error = error, StepError(f"A step failed: {str(error) or type(error).__name__}")
            error.__cause__ = cause
        request.error, request.finish_reason = error, "error"
        self.allocator.uncache(request)
        self.remove(request)

    def recover(self) -> None:
        """Rebuild the accounts from what can't be torn, the requests' tokens and the cache. KV is computed again."""
        self._flights.clear()
        requests = self.scheduler.requests
        for request in requests:
            request.forget_pages()
            request.unread, request.keys = 0, []
            if request.sampler:
                request.logits = None
        for pool in self.allocator.pools:
            pool.reset()
        for request in requests:
            if request.finish_reason:
                self.remove(request)
            elif request.new_tokens:
                self._judge(request)

    def _launch(self) -> bool:
        executor, before = self.executor, self._flights[-1] if self._flights else None
        with self._timeline.span("schedule"):
            chosen = self.scheduler.schedule()
        self._write_received()
        self._draft(chosen)
        places = {request: place for place, request in enumerate(before.rows)} if before else {}
        rows = {request: self.scheduler.row(request, places.get(request)) for request in chosen}
        if not rows:
            return False
        try:
            step = self._outside(lambda: executor.launch(list(rows.values()), before and before.step))
        except Exception as error:
            self.drain()
            self._isolate(rows, error)
            return False
        self._flights.append(_Flight(rows, step, set()))
        for request, row in rows.items():
            self._note_launched(request, row)
        return True

    def _read(self) -> None:
        rows, step, void = self._flights[0]
        try:
            outcomes = self._outside(step.read)
        except Exception as error:
            self._isolate(rows, error)
            return
        self._flights.popleft()
        with self._timeline.span("update"):
            for (request, row), outcome in zip(rows.items(), outcomes, strict=True):
                if request not in void:
                    self._apply(request, row, outcome)

    def _outside(self, call: Callable[[], Result]) -> Result:
        """While the executor works, which is nearly always, the accounts are whole and an interrupt costs nothing."""
        self.dirty = False
        try:
            result = call()
        except Exception:
            self.dirty = True
            raise
        self.dirty = True
        return result

    def _isolate(self, requests: Iterable[Request], cause: Exception) -> None:
        """A step failed as a whole. Each of its requests runs alone, and only one that fails again has failed."""
        self._flights.clear()
        for request in self.scheduler.requests:
            request.launched, request.unread = request.computed, 0
        is_explained = False
        for request in requests:
            if request in self.scheduler and request.pages and request.can_run and self.allocator.allocate(request):
                row = self.scheduler.row(request)
                try:
                    (outcome,) = self.executor.launch([row], None).read()
                except Exception as error:
                    outcome, is_explained = RowResult(error=error), True
                self._note_launched(request, row)
                self._apply(request, row, outcome)
        if not is_explained:
            warnings.warn(f"A step failed, so its rows ran one at a time: {cause!r}", stacklevel=2)

    def _write_received(self) -> None:
        """Only once: after a preemption, or NaN, a request computes its prompt itself."""
        for request in self.scheduler.admitted:
            if request.received is not None and request.pages:
                kv, request.received = request.received.get(request.is_long), None
                for index in range(request.published, self._limits.pages_for(request.computed)):
                    if any(pages := [table[index] for table in request.pages]):
                        self.executor.write_kv(kv, index, pages)

    def _draft(self, chosen: list[Request]) -> None:
        """Drafts take only pages that are left over, and never reach across a change of regime."""
        rooms: dict[Drafter, dict[Request, int]] = {}
        for request in chosen:
            if request.drafter and request.is_generating:
                request.drafts, end = [], request.max_length - 1
                if self._limits.reencode_beyond is not None and not request.is_long:
                    end = min(end, self._limits.reencode_beyond)
                if (room := int(min(request.drafter.length, end - request.length))) > 0:
                    rooms.setdefault(request.drafter, {})[request] = room
        for drafter, own in rooms.items():
            with self._timeline.span("draft"):
                proposed = drafter.propose(own)
            for request, drafts in proposed.items():
                # A draft model's vocabulary may have more padding.
                request.drafts = list(takewhile(range(self._limits.vocabulary).__contains__, drafts))
                while request.drafts and not self.allocator.grow(request, request.length + len(request.drafts)):
                    request.drafts.pop()

    def _note_launched(self, request: Request, row: Row) -> None:
        request.launched = row.end - row.drafts
        request.unread += row.want is not Want.NOTHING
        self.draft_tokens += row.drafts

    def _apply(self, request: Request, row: Row, outcome: RowResult) -> None:
        if request not in self.scheduler:  # it ended while this step was in flight
            return
        request.unread -= row.want is not Want.NOTHING
        self.assignments += outcome.assignments
        self.dropped += outcome.dropped
        if request.on_change and (outcome.tokens or (outcome.error and not request.reuses_kv)):
            request.on_change(request)
        if row.pages is request.pages and (outcome.tokens or not outcome.error):  # else it was preempted meanwhile
            request.computed = row.end - row.drafts
            self.allocator.advance(request)
        if outcome.logprobs:
            request.logprobs[len(request.tokens) - request.prompt_length :] = outcome.logprobs
        for token in outcome.tokens:
            self.append(request, token)
            if request.finish_reason:
                return
        if (outcome.error or outcome.is_nan) and request.reuses_kv:
            self._start_over(request)
        elif outcome.error:
            self.fail(request, outcome.error)
        elif row.want is Want.ALL_LOGITS:
            request.chunk_logits[row.start] = outcome.logits
            if row.end == len(request.tokens):
                request.logits = list(request.chunk_logits.values())
        else:
            request.logits = outcome.logits
            self._sample_on_host(request)

    def _sample_on_host(self, request: Request) -> None:
        """More than once if its drafts are right."""
        while request.sampler and request.logits is not None and not request.finish_reason:
            if request.on_change:
                request.on_change(request)
            outcome = request.sampler(request)
            if outcome.error:
                self.fail(request, outcome.error)
            else:
                request.logprobs[len(request.tokens) - request.prompt_length :] = outcome.logprobs
                self.append(request, outcome.tokens[0])

    def _judge(self, request: Request) -> None:
        try:
            request.judge_last_token()
        except Exception as error:  # a tokenizer or a criterion may raise anything
            self.fail(request, error)
        if request.finish_reason:
            self.remove(request)

    def _start_over(self, request: Request) -> None:
        """The fault may be in pages that it shares: one token's NaN spoils those that were encoded with it."""
        self.allocator.uncache(request)
        self.allocator.release(request)
        request.skip_prefix_cache, request.reuses_kv, request.unread, request.cached_tokens = True, False, 0, None
        for flight in self._flights:
            flight.void.add(request)
