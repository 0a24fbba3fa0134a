"""The front end's bookkeeping, on the event loop: each job's replica and waiting client, and the metrics."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.requests import ClientDisconnect

from .._progress import logger
from .errors import ApiError
from .gateway import METRIC_PREFIX, Usage
from .hosting import Replicas
from .protocol import Abort, Accepted, Delta, Finished, Job, Report, Submit, Update

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2.5, 5)]


class Metrics(Collector):
    """What /metrics shows. `reports` and `loads` are the dispatcher's live lists, by replica."""

    def __init__(self, reports: Sequence[Report], loads: Sequence[int], registry: CollectorRegistry) -> None:
        self._reports, self._loads, self.registry = reports, loads, registry

        def seconds(name: str, description: str) -> Histogram:
            return Histogram(f"{METRIC_PREFIX}{name}_seconds", description, buckets=_SECONDS, registry=registry)

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(METRIC_PREFIX + name, description, labels, registry=registry)

        self.first_token = seconds("time_to_first_token", "From a request's arrival to a choice's first token.")
        self.between_tokens = seconds("time_between_tokens", "From a choice's token to its next.")
        self.duration = seconds("request_duration", "From a request's arrival to its last token.")
        self.requests = counter("requests", "Valid requests, by how they ended.", "outcome")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts.")
        self.cached_tokens = counter("cached_tokens", "Tokens of prompts that were found in the prefix cache.")
        self.generated_tokens = counter("generated_tokens", "Tokens generated.")
        for outcome in ("finished", "aborted", "failed", "refused"):
            self.requests.labels(outcome)
        registry.register(self)
        ProcessCollector(registry=registry)

    def collect(self) -> Iterator[Metric]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for replica, (report, load) in enumerate(zip(self._reports, self._loads, strict=True)):
            for name, description, value in _replica_metrics(report, load):
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                family = families.setdefault(name, kind(METRIC_PREFIX + name, description, labels=["replica"]))
                family.add_metric([str(replica)], value)
        return iter(families.values())


def _replica_metrics(report: Report, load: int) -> Iterator[tuple[str, str, int]]:
    stats = report.stats
    yield "engine_up", "Whether the engine is alive.", report.death is None
    yield "running_sequences", "Sequences in the engine's batch.", report.running
    yield "waiting_sequences", "Sequences in the queue.", max(0, load - report.running)
    yield "kv_pages", "Pages in the KV pool.", stats.total_pages
    yield "kv_free_pages", "Pages that no sequence holds, cached ones too.", stats.free_pages
    yield "kv_pinned_pages", "Pages of the system prompt.", stats.pinned_pages
    yield "preemptions_total", "Sequences that gave up their pages.", stats.preemptions
    yield "evictions_total", "Cached pages that were reused.", stats.evictions
    yield "draft_tokens_total", "Draft tokens proposed.", stats.draft_tokens
    yield "accepted_tokens_total", "Draft tokens accepted.", stats.accepted_tokens
    yield "remote_prefills_total", "Prompts that the prefill node encoded.", report.remote_prefills
    yield "fallback_prefills_total", "Prompts that the prefill node didn't encode.", report.fallback_prefills


class PendingRequest:
    """One HTTP request's jobs, and the updates that its response has yet to take."""

    def __init__(self, jobs: Sequence[Job], arrived: float) -> None:
        self.jobs, self.arrived = jobs, arrived
        self.job_ids: set[int] = set()  # of those that haven't finished
        self.last_token_at: dict[tuple[int, int], float] = {}  # by prompt and choice
        self.watcher: asyncio.Task[None] | None = None  # of the connection. asyncio refers to a task only weakly
        self.usage = Usage(sum(job.prompt_tokens for job in jobs))  # for the updates that have been taken
        self._unaccepted = len(jobs)
        self._updates: deque[tuple[int, Update]] = deque()
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    def put(self, prompt: int, update: Update) -> None:
        if isinstance(update, Accepted):
            self._unaccepted -= 1
        elif not isinstance(update, Finished):
            self._updates.append((prompt, update))
        self._changed.set()

    def fail(self, error: Exception) -> None:
        self._error = error
        self._changed.set()

    async def accepted(self) -> None:
        """Wait until no job can be refused any more, so that a stream may send its status."""
        while self._unaccepted:
            await self._wait()

    async def updates(self) -> AsyncIterator[tuple[int, Update]]:
        """Yield each update with its prompt's index, until all jobs have finished."""
        while self._updates or self.job_ids or self._error:
            if self._updates:
                prompt, update = self._updates.popleft()
                if isinstance(update, Delta):
                    self.usage.completion_tokens += len(update.tokens)
                    self.usage.cached_tokens += update.cached_tokens
                    self.usage.reasoning_tokens += update.reasoning_tokens
                yield prompt, update
            else:
                await self._wait()

    async def _wait(self) -> None:
        if self._error:
            raise self._error
        self._changed.clear()
        await self._changed.wait()


class _Assignment(NamedTuple):
    pending: PendingRequest
    prompt: int
    replica: int


class Dispatcher:
    """Hands jobs to the replicas, and their reports' updates to the requests that wait for them."""

    def __init__(self, replicas: Replicas, max_queue_size: int, max_requests: int, registry: CollectorRegistry) -> None:
        """`max_requests` is how many the process's limit on files has room for."""
        self._replicas, self._max_queue_size, self._max_requests = replicas, max_queue_size, max_requests
        self._assignments: dict[int, _Assignment] = {}
        self._job_ids = itertools.count()
        self.reports = [replica.ready.report for replica in replicas]
        self.loads = [0] * len(self.reports)  # in sequences
        self.metrics = Metrics(self.reports, self.loads, registry)

    @property
    def death(self) -> str | None:
        return next(filter(None, (report.death for report in self.reports)), None)

    def check_room(self, sequences: int) -> list[int]:
        """Return the live replicas, unless the queue is full. An idle server takes a request of any size."""
        if not (alive := [index for index, report in enumerate(self.reports) if not report.death]):
            raise ApiError(f"The engine is dead. {self.death}", None, 503, "engine_dead")
        room = sum(self._replicas[index].ready.limits.max_batch_size for index in alive) + self._max_queue_size
        is_out_of_files = len(self._assignments) >= self._max_requests
        if ((load := sum(self.loads)) and load + sequences > room) or is_out_of_files:
            self.metrics.requests.labels("refused").inc()
            limit = "the limit on open files" if is_out_of_files else f"max_queue_size={self._max_queue_size}"
            raise ApiError(f"The queue is full ({limit}). Try again shortly.", None, 429, "queue_full")
        return alive

    def submit(self, jobs: Sequence[Job], arrived: float) -> PendingRequest:
        alive, pending = self.check_room(sum(job.sequences for job in jobs)), PendingRequest(jobs, arrived)
        for prompt, job in enumerate(jobs):
            # The first among equals, so that a lone conversation finds its cached KV again.
            job_id, replica = next(self._job_ids), min(alive, key=self.loads.__getitem__)
            self._assignments[job_id] = _Assignment(pending, prompt, replica)
            self.loads[replica] += job.sequences
            pending.job_ids.add(job_id)
            self._replicas[replica].send(Submit(job_id, job))
        return pending

    def abort(self, pending: PendingRequest, error: ApiError | ClientDisconnect) -> None:
        """End a request with an error, and drop its jobs that haven't finished."""
        outcome = "aborted" if isinstance(error, ClientDisconnect) else "failed" if error.status >= 500 else "refused"
        self.metrics.requests.labels(outcome).inc()
        pending.fail(error)
        for job_id in list(pending.job_ids):
            self._replicas[self._forget(job_id).replica].send(Abort(job_id))

    def receive(self, replica: int, report: Report) -> None:
        self.reports[replica], now = report, time.perf_counter()
        for job_id, update in report.updates:
            if job_id in self._assignments:
                self._deliver(job_id, update, now)
        report.updates.clear()
        if report.death:
            logger.error("error: the engine is dead. %s", report.death)
            for pending in {each.pending for each in self._assignments.values() if each.replica == replica}:
                self.abort(pending, ApiError(f"The engine has died. {report.death}", None, 500, "engine_dead"))

    def _deliver(self, job_id: int, update: Update, now: float) -> None:
        pending, prompt, _ = self._assignments[job_id]
        pending.put(prompt, update)
        if isinstance(update, Delta):
            self._count(pending, prompt, update, now)
        elif isinstance(update, Accepted):
            self.metrics.prompt_tokens.inc(pending.jobs[prompt].prompt_tokens)
        elif isinstance(update, Finished):
            self._forget(job_id)
            if update.error:
                self.abort(pending, ApiError(*update.error))
            elif not pending.job_ids:
                self.metrics.requests.labels("finished").inc()
                self.metrics.duration.observe(now - pending.arrived)

    def _count(self, pending: PendingRequest, prompt: int, delta: Delta, now: float) -> None:
        metrics, count = self.metrics, len(delta.tokens)
        if (before := pending.last_token_at.get((prompt, delta.choice))) is None:
            metrics.first_token.observe(now - pending.arrived)
        else:
            metrics.between_tokens.observe((now - before) / count)
        pending.last_token_at[prompt, delta.choice] = now
        metrics.generated_tokens.inc(count)
        metrics.cached_tokens.inc(delta.cached_tokens)

    def _forget(self, job_id: int) -> _Assignment:
        assignment = self._assignments.pop(job_id)
        assignment.pending.job_ids.remove(job_id)
        self.loads[assignment.replica] -= assignment.pending.jobs[assignment.prompt].sequences
        return assignment
