"""Runs steps: schedules rows, launches them on the executor, and applies their results to the requests."""

import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

from ..errors import OptimumExtError, StepError
from .allocator import Allocator
from .draft_policy import DraftPolicy
from .executor import Executor, Launched, Limits, Row, RowResult, Timeline, Want
from .images import overlapping
from .request import Drafter, DraftHead, Request
from .scheduler import Scheduler

Returned = TypeVar("Returned")


class _InFlightStep(NamedTuple):
    rows: dict[Request, Row]
    step: Launched
    discarded: set[Request]  # their rows follow a token that was never sampled
    started: float
    proposing: float | None  # the seconds that drafters took, if any of its requests has one


class Stepper:
    """Keeps steps in flight and reads them in order.

    It takes no lock, and an interrupt may leave it `dirty`. EngineCore does the locking and calls `recover`.
    """

    def __init__(self, executor: Executor, limits: Limits, timeline: Timeline) -> None:
        self._executor: Executor | None = executor
        self._limits, self._timeline = limits, timeline
        self._in_flight: deque[_InFlightStep] = deque()
        self.allocator = Allocator(limits)
        self.scheduler = Scheduler(limits, self.allocator)
        self.draft_policy = DraftPolicy()
        self.draft_head: DraftHead | None = None
        self.dirty = False
        self.assignments = self.dropped = self.draft_tokens = self.accepted_tokens = 0

    @property
    def executor(self) -> Executor:
        if self._executor is None:
            raise self._why_closed()
        return self._executor

    def close(self, why: Callable[[], Exception]) -> None:
        self._executor, self.draft_head, self._why_closed = None, None, why
        self._in_flight.clear()

    def step(self) -> None:
        """Launch as many steps as may be in flight, and read the oldest."""
        while len(self._in_flight) < self._limits.stages + self._limits.overlap and self._launch():
            pass
        if self._in_flight:
            self._read()

    def drain(self) -> None:
        while self._in_flight:
            self._read()

    def append(self, request: Request, token: int) -> None:
        if request.drafts:
            self.draft_policy.record_draft(request, request.drafts[0] == token)
        self.accepted_tokens += request.append(token)
        self.allocator.advance(request)
        self._check_finished(request)

    def remove(self, request: Request) -> None:
        for drafter in filter(None, (request.drafter, self.draft_head)):
            drafter.forget(request)
        self.draft_policy.forget(request)
        self.scheduler.remove(request)

    def write_kv(self, kv: Any, index: int, pages: Sequence[int]) -> None:
        self.executor.write_kv(kv, index, pages)
        if self.draft_head:
            self.draft_head.write_kv(kv, index, pages)

    def fail(self, request: Request, error: Exception) -> None:
        if not isinstance(error, OptimumExtError):
            cause, error = error, StepError(f"A step failed: {str(error) or type(error).__name__}")
            error.__cause__ = cause
        request.error, request.finish_reason = error, "error"
        self.allocator.uncache(request)
        self.remove(request)

    def recover(self) -> None:
        """After an interrupt, start again from the requests' tokens and the prefix cache, which are always valid."""
        self._in_flight.clear()
        requests = self.scheduler.requests
        for request in requests:
            request.forget_pages()
            request.unread, request.keys = 0, []
            if request.sampler:
                request.logits = None
        for pool in self.allocator.all_pools:
            pool.reset()
        for request in requests:
            if request.finish_reason:
                self.remove(request)
            elif request.new_tokens:
                self._check_finished(request)

    def _launch(self) -> bool:
        """Schedule a step and launch it. Returns whether there was one."""
        executor, previous = self.executor, self._in_flight[-1] if self._in_flight else None
        with self._timeline.span("schedule"):
            chosen = self.scheduler.schedule()
        self._write_received()
        self._prepare(chosen)
        chosen = [request for request in chosen if request.pages]
        started, proposing = time.perf_counter(), None
        if any(request.drafter for request in chosen):
            self._draft(chosen)
            proposing = time.perf_counter() - started
        places = {request: place for place, request in enumerate(previous.rows)} if previous else {}
        rows = {request: self.scheduler.row(request, places.get(request)) for request in chosen}
        if not rows:
            return False
        try:
            step = self._call_executor(lambda: executor.launch(list(rows.values()), previous and previous.step))
        except Exception as error:
            self.drain()
            self._retry_separately(rows, error)
            return False
        self._in_flight.append(_InFlightStep(rows, step, set(), started, proposing))
        for request, row in rows.items():
            self._mark_launched(request, row)
        return True

    def _read(self) -> None:
        rows, step, discarded, started, proposing = self._in_flight[0]
        try:
            results = self._call_executor(step.read)
        except Exception as error:
            self._retry_separately(rows, error)
            return
        self._in_flight.popleft()
        if proposing is not None:
            drafts = [row.drafts for row in rows.values()]
            is_decode = all(len(row.tokens) == 1 + row.drafts for row in rows.values())
            self.draft_policy.record_step(drafts, is_decode, proposing, time.perf_counter() - started)
        with self._timeline.span("update"):
            for (request, row), result in zip(rows.items(), results, strict=True):
                if request not in discarded:
                    self._apply(request, row, result)
        if self.draft_head:
            with self._timeline.span("catch up"):
                self.draft_head.catch_up()

    def _call_executor(self, call: Callable[[], Returned]) -> Returned:
        """While the executor works, which is nearly always, the state is consistent: Ctrl-C needs no recovery."""
        self.dirty = False
        try:
            result = call()
        except Exception:
            self.dirty = True
            raise
        self.dirty = True
        return result

    def _retry_separately(self, requests: Iterable[Request], cause: Exception) -> None:
        """After a whole step has failed, run each of its requests alone. Only one that fails again is ended."""
        self._in_flight.clear()
        for request in self.scheduler.requests:
            request.launched, request.unread = request.computed, 0
            if request.logits is None:  # or its caller has yet to accept them
                request.drafts = []
        has_culprit = False
        for request in requests:
            self._prepare(self.scheduler.adapters.runnable([request]))  # a later step may have taken its slot
            if request in self.scheduler and request.pages and request.can_run and self.allocator.allocate(request):
                row = self.scheduler.row(request)
                try:
                    (result,) = self.executor.launch([row], None).read()
                except Exception as error:
                    result, has_culprit = RowResult(error=error), True
                self._mark_launched(request, row)
                self._apply(request, row, result)
        if not has_culprit:
            warnings.warn(f"A step failed, so its rows ran one at a time: {cause!r}", stacklevel=2)

    def _write_received(self) -> None:
        """Write handed-off KV into a request's new pages, once. After a preemption or NaN it computes its prompt."""
        for request in self.scheduler.admitted:
            if request.received is not None and request.pages:
                kv, request.received = request.received.get(request.is_long), None
                try:
                    for index in range(request.published, self._limits.pages_for(request.computed)):
                        if any(pages := [table[index] for table in request.pages]):
                            self.write_kv(kv, index, pages)
                    if kv is not None and self._limits.states:
                        self.executor.write_state(kv, request.states[request.computed])
                except Exception as error:  # such as a pool that can't grow, which must not end the other requests
                    self.allocator.release(request)
                    warnings.warn(f"A request computes its prompt, since writing its KV failed: {error}", stacklevel=2)

    def _prepare(self, chosen: list[Request]) -> None:
        """Put these requests' adapters in their slots, and run the tower on the images that their next rows reach."""
        for request in [request for request in chosen if (request.images or request.adapter) and request.pages]:
            try:
                if request.adapter:
                    self.scheduler.adapters.fill(request.adapter, self.executor.write_adapter)
                for image in overlapping(request.images, request.launched, request.step_end(self._limits)):
                    self._call_executor(image.features)
            except Exception as error:
                if request.on_change:
                    request.on_change(request)
                self.fail(request, error)

    def _draft(self, chosen: list[Request]) -> None:
        """Add draft tokens to generating requests. They never preempt, and never cross Limits.reencode_beyond."""
        most, counts = dict[Request, int](), dict[Drafter | None, dict[Request, int]]()
        for request in chosen:
            if request.drafter and request.is_generating:
                request.drafts, end = [], request.max_length - 1
                if self._limits.reencode_beyond is not None and not request.is_long:
                    end = min(end, self._limits.reencode_beyond)
                if (count := int(min(request.drafter.length, end - request.length))) > 0:
                    most[request] = count
        for request, count in self.draft_policy.choose(most, len(chosen)).items():
            counts.setdefault(request.drafter, {})[request] = count
        for drafter, drafter_counts in counts.items():
            assert drafter is not None
            with self._timeline.span("draft"):
                proposed = drafter.propose(drafter_counts)
            for request, drafts in proposed.items():
                # A draft model's vocabulary may have more padding.
                request.drafts = list(takewhile(range(self._limits.vocabulary).__contains__, drafts))
                while request.drafts and not self.allocator.grow(request, request.length, len(request.drafts)):
                    request.drafts.pop()
                if not request.drafts:  # an attempt that failed has given up the slot for its own state
                    self.allocator.allocate(request)

    def _mark_launched(self, request: Request, row: Row) -> None:
        request.launched = row.end - row.drafts
        request.unread += row.want is not Want.NOTHING
        self.draft_tokens += row.drafts

    def _apply(self, request: Request, row: Row, result: RowResult) -> None:
        """Give a request its row's result: the KV now counts as computed, and it gains tokens, logits or an error."""
        if request not in self.scheduler:  # it ended while this step was in flight
            return
        request.unread -= row.want is not Want.NOTHING
        self.assignments += result.assignments
        self.dropped += result.dropped
        if request.on_change and (result.tokens or (result.error and not request.reuses_kv)):
            request.on_change(request)
        if row.pages is request.pages and (result.tokens or not result.error):  # else it was preempted meanwhile
            request.computed = row.end - row.drafts
            self.allocator.advance(request)
            if self.draft_head:
                self.draft_head.observe(request, row, result.taps)
        if result.logprobs:
            request.logprobs[len(request.tokens) - request.prompt_length :] = result.logprobs
        for token in result.tokens:
            self.append(request, token)
            if request.finish_reason:
                return
        if (result.error or result.is_nan) and request.reuses_kv:
            self._recompute_without_cache(request)
        elif result.error:
            self.fail(request, result.error)
        elif row.want is Want.ALL_LOGITS:
            request.chunk_logits[row.start] = result.logits
            if row.end == len(request.tokens):
                request.logits = list(request.chunk_logits.values())
        else:
            request.logits = result.logits
            self._sample_on_host(request)

    def _sample_on_host(self, request: Request) -> None:
        """Run a request's host sampler on its logits, and again after each draft token that is accepted."""
        while request.sampler and request.logits is not None and not request.finish_reason:
            if request.on_change:
                request.on_change(request)
            result = request.sampler(request)
            if result.error:
                self.fail(request, result.error)
            else:
                request.logprobs[len(request.tokens) - request.prompt_length :] = result.logprobs
                self.append(request, result.tokens[0])

    def _check_finished(self, request: Request) -> None:
        try:
            request.check_finished()
        except Exception as error:  # a tokenizer or a criterion may raise anything
            self.fail(request, error)
        if request.finish_reason:
            self.remove(request)

    def _recompute_without_cache(self, request: Request) -> None:
        """Give a failed request a second try, since another's NaN may have spoiled the cached pages that it shares."""
        self.allocator.uncache(request)
        self.allocator.release(request)
        request.skip_prefix_cache, request.reuses_kv = True, False
        request.unread, request.cached_tokens = 0, None
        for in_flight in self._in_flight:
            in_flight.discarded.add(request)
