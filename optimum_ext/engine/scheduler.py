"""Which tokens run next. There are no phases: a request has tokens, and some of them are computed."""

from .executor import Limits, Row, Want
from .pages import PagePool
from .request import Request


class Scheduler:
    """First come, first served. When pages run out, the latest request gives up its own and is computed again."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._queued: dict[int, Request] = {}
        self._admitted: dict[int, Request] = {}
        self.pool = PagePool(limits.pages)
        self.preemptions = 0

    def add(self, request: Request) -> None:
        self._queued[request.id] = request

    def remove(self, request: Request) -> None:
        self._queued.pop(request.id, None)
        self._admitted.pop(request.id, None)
        self._release(request)

    def schedule(self) -> dict[Request, Row]:
        rows: dict[Request, Row] = {}
        ready = [request for request in self._admitted.values() if not request.is_waiting_for_owner]
        for request in ready[: self._limits.batch_size]:
            if not self._reserve(request, may_preempt=True):
                return rows
            rows[request] = self._row(request)
        if ready and not self._limits.continuous_batching:
            return rows
        while self._queued and len(rows) < self._limits.batch_size:
            request = next(iter(self._queued.values()))
            if not self._reserve(request, may_preempt=not rows):
                break
            self._admitted[request.id] = self._queued.pop(request.id)
            rows[request] = self._row(request)
        return rows

    def _row(self, request: Request) -> Row:
        total, threshold = len(request.tokens), self._limits.reencode_beyond
        if threshold is not None and total > threshold and not request.is_long:
            request.computed, request.is_long = 0, True
        end = min(total, request.computed + self._limits.max_context_length)  # less than all only when computed again
        if self._limits.prompts_apart and request.computed < request.prompt_length:
            end = min(end, request.prompt_length)
        want = request.want if end == total else Want.NOTHING
        return Row(request.tokens[request.computed : end], request.computed, total, request.pages, want, request.draw())

    def _reserve(self, request: Request, may_preempt: bool) -> bool:
        """Give the request pages for all of its tokens."""
        needed = -(-len(request.tokens) // self._limits.page_size) - len(request.pages)
        if needed > self.pool.free and may_preempt:
            for other in reversed(self._admitted.values()):
                if needed > self.pool.free and other.pages and (other.id > request.id or other.is_waiting_for_owner):
                    self._release(other)
                    self.preemptions += 1
        if needed > self.pool.free:
            return False
        request.pages += [self.pool.take() for _ in range(needed)]
        return True

    def _release(self, request: Request) -> None:
        self.pool.give_back(request.pages)
        request.pages, request.computed = [], 0
