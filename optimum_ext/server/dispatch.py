"""The front's accounts: which replica has which job, and which client waits for it. All of it is on the event loop."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._progress import logger
from .hosting import Replicas
from .jobs import Accepted, Ended, Job, Order, Piece, Report, Update
from .metrics import Metrics
from .refusals import Refusal


class HungUp(Exception):
    pass


class Exchange:
    """One HTTP request's jobs."""

    def __init__(self, jobs: Sequence[Job], arrived: float) -> None:
        self.jobs, self.arrived = jobs, arrived
        self.numbers: set[int] = set()  # of those that haven't ended
        self.error: Exception | None = None
        self.usage = Usage(sum(len(job.tokens) for job in jobs))  # of the updates that have been taken
        self.last_token_at: dict[tuple[int, int], float] = {}  # by prompt and choice
        self._unaccepted = len(jobs)
        self._updates: deque[tuple[int, Update]] = deque()
        self._news = asyncio.Event()

    def put(self, prompt: int, update: Update) -> None:
        if isinstance(update, Accepted):
            self._unaccepted -= 1
        elif not isinstance(update, Ended):
            self._updates.append((prompt, update))
        self._news.set()

    def fail(self, error: Exception) -> None:
        self.error = error
        self._news.set()

    async def accepted(self) -> None:
        while self._unaccepted:
            await self._wait()

    async def updates(self) -> AsyncIterator[tuple[int, Update]]:
        """Each with its prompt's index."""
        while self._updates or self.numbers or self.error:
            if self._updates:
                prompt, update = self._updates.popleft()
                if isinstance(update, Piece):
                    self.usage.add(update)
                yield prompt, update
            else:
                await self._wait()

    async def _wait(self) -> None:
        if self.error:
            raise self.error
        self._news.clear()
        await self._news.wait()


@dataclass
class Usage:
    prompt_tokens: int
    completion_tokens: int = 0
    cached_tokens: int = 0

    def add(self, piece: Piece) -> None:
        self.completion_tokens += len(piece.tokens)
        if piece.finish_reason and piece.choice == 0:
            self.cached_tokens += piece.cached_tokens


class _Placed(NamedTuple):
    exchange: Exchange
    prompt: int
    replica: int


class Dispatcher:
    def __init__(self, replicas: Replicas, max_queue_size: int, most_requests: int) -> None:
        """`most_requests` is how many the process's limit on files has room for."""
        self._replicas, self._max_queue_size, self._most_requests = replicas, max_queue_size, most_requests
        self._placed: dict[int, _Placed] = {}
        self._numbers = itertools.count()
        self.reports = [own.report for own in replicas.ready]
        self.loads = [0] * len(self.reports)  # in sequences
        self.metrics = Metrics(self.reports, self.loads)

    @property
    def death(self) -> str | None:
        return next(filter(None, (report.death for report in self.reports)), None)

    def check_room(self, sequences: int) -> list[int]:
        """Returns the replicas that live. An idle server takes any request, which could otherwise never run."""
        if not (living := [index for index, report in enumerate(self.reports) if not report.death]):
            raise Refusal(f"The engine is dead. {self.death}", None, 503, "engine_dead")
        room = sum(self._replicas.ready[index].limits.max_batch_size for index in living) + self._max_queue_size
        is_out_of_files = len(self._placed) >= self._most_requests
        if ((load := sum(self.loads)) and load + sequences > room) or is_out_of_files:
            self.metrics.requests.labels("refused").inc()
            limit = "the limit on open files" if is_out_of_files else f"max_queue_size={self._max_queue_size}"
            raise Refusal(f"The queue is full ({limit}). Try again shortly.", None, 429, "queue_full")
        return living

    def submit(self, jobs: Sequence[Job], arrived: float) -> Exchange:
        living, exchange = self.check_room(sum(job.sequences for job in jobs)), Exchange(jobs, arrived)
        for prompt, job in enumerate(jobs):
            # The first among equals, so that a lone conversation finds its own KV again.
            number, replica = next(self._numbers), min(living, key=self.loads.__getitem__)
            self._placed[number] = _Placed(exchange, prompt, replica)
            self.loads[replica] += job.sequences
            exchange.numbers.add(number)
            self._replicas.send(replica, Order(number, job))
        return exchange

    def hang_up(self, exchange: Exchange) -> None:
        if exchange.numbers:
            self._abort(exchange, HungUp(), "aborted")

    def receive(self, replica: int, report: Report) -> None:
        self.reports[replica], now = report, time.perf_counter()
        for number, update in report.updates:
            if number in self._placed:
                self._deliver(number, update, now)
        report.updates.clear()
        if report.death:
            logger.error("error: the engine is dead. %s", report.death)
            for exchange in {own.exchange for own in self._placed.values() if own.replica == replica}:
                self._abort(
                    exchange, Refusal(f"The engine has died. {report.death}", None, 500, "engine_dead"), "failed"
                )

    def _deliver(self, number: int, update: Update, now: float) -> None:
        exchange, prompt, _ = self._placed[number]
        exchange.put(prompt, update)
        if isinstance(update, Piece):
            self._count(exchange, prompt, update, now)
        elif isinstance(update, Accepted):
            self.metrics.prompt_tokens.inc(len(exchange.jobs[prompt].tokens))
        elif isinstance(update, Ended):
            self._forget(number)
            if update.error:
                refusal = Refusal.of(update.error)
                self._abort(exchange, refusal, "failed" if refusal.status >= 500 else "refused")
            elif not exchange.numbers:
                self.metrics.requests.labels("finished").inc()
                self.metrics.duration.observe(now - exchange.arrived)

    def _count(self, exchange: Exchange, prompt: int, piece: Piece, now: float) -> None:
        metrics, count = self.metrics, len(piece.tokens)
        if (before := exchange.last_token_at.get((prompt, piece.choice))) is None:
            metrics.first_token.observe(now - exchange.arrived)
        else:
            metrics.between_tokens.observe((now - before) / count)
        exchange.last_token_at[prompt, piece.choice] = now
        metrics.generated_tokens.inc(count)
        if piece.finish_reason and piece.choice == 0:
            metrics.cached_tokens.inc(piece.cached_tokens)

    def _abort(self, exchange: Exchange, error: Exception, outcome: str) -> None:
        self.metrics.requests.labels(outcome).inc()
        exchange.fail(error)
        for number in list(exchange.numbers):
            self._replicas.send(self._forget(number).replica, Order(number, None))

    def _forget(self, number: int) -> _Placed:
        placed = self._placed.pop(number)
        placed.exchange.numbers.remove(number)
        self.loads[placed.replica] -= placed.exchange.jobs[placed.prompt].sequences
        return placed
