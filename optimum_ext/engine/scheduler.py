"""Chooses the requests of each step, and preempts when pages run out."""

import heapq
import itertools

from .adapters import AdapterSlots
from .allocator import Allocator
from .executor import Limits, Row, Want
from .images import pieces_of
from .request import Request


class Scheduler:
    """First come, first served, by priority. When pages run out, the latest is preempted and computed again.

    A step holds a token for each request that generates, and then as many chunks of the others as its budget allows.
    A chunk is never cut to fill the budget, so where a prompt is cut doesn't depend on what shares its steps.
    """

    def __init__(self, limits: Limits, allocator: Allocator) -> None:
        self._limits, self._allocator = limits, allocator
        self._queued: dict[int, Request] = {}
        self._order: list[
            tuple[int, int]
        ] = []  # a heap of priorities and ids, which keeps some that have left the queue
        self._admitted: dict[int, Request] = {}  # in the order of their turns
        self._turns = itertools.count()
        self._steps = 0
        self.adapters = AdapterSlots(limits.adapters)
        self.preemptions = 0

    def __contains__(self, request: Request) -> bool:
        return request.id in self._admitted or request.id in self._queued

    @property
    def requests(self) -> list[Request]:
        return list((self._admitted | self._queued).values())

    @property
    def admitted(self) -> list[Request]:
        return list(self._admitted.values())

    def add(self, request: Request) -> None:
        heapq.heappush(self._order, (request.priority, request.id))
        self._queued[request.id] = request

    def remove(self, request: Request) -> None:
        if request in self:
            self._queued.pop(request.id, None)
            self._admitted.pop(request.id, None)
            self._allocator.release(request)

    def schedule(self) -> list[Request]:
        """Choose the next step's requests, and give them the pages that they need."""
        limits, allocator, preemptions = self._limits, self._allocator, self.preemptions
        self._steps += 1
        active = self._admit()
        if limits.adapters:
            active = self.adapters.runnable(active)[: limits.max_batch_size]
        chosen: list[Request] = []
        is_stalled = False  # a request lacks pages, so no later one may start

        generating = [request for request in active if self._can_run(request) and request.is_generating]
        share = -(-len(active) // limits.stages)  # so that each stage of a pipeline has a step to work on
        encoding = [request for request in active if not request.is_generating]
        for request in sorted(generating, key=lambda request: request.last_decode_step):
            if request.pages and len(chosen) < min(limits.batch_size, share):
                if self._reserve(request, chosen):
                    chosen.append(request)
                    request.last_decode_step = self._steps
                else:
                    is_stalled = True

        budget, most = limits.budget, len(chosen) + share
        prefilling = [request for request in active if request.pages and request.computed < request.prompt_length]
        being_computed = set(map(allocator.first_missing, prefilling))
        for request in encoding:
            if len(chosen) == most:
                break
            if not self._can_run(request):
                continue
            if not request.pages:
                if is_stalled or self.preemptions > preemptions:
                    continue
                if (key := allocator.first_missing(request)) is not None and key in being_computed:
                    continue  # it can share that page once another request has computed it
                being_computed.add(key)
            if not self._reserve(request, chosen):
                is_stalled = True
                continue
            budget -= request.step_end(limits) - request.launched
            if budget < 0:
                break
            chosen.append(request)
        return chosen

    def row(self, request: Request, follows: int | None = None) -> Row:
        """A request's next row. `follows` is its place in the previous step, whose token may be unread."""
        start, end = request.launched, request.step_end(self._limits)
        tokens = [0] if request.unread else request.tokens[start:end] + request.drafts
        want = request.want if end == request.length or request.want is Want.ALL_LOGITS else Want.NOTHING
        total, follows = max(request.length, request.least_total), follows if request.unread else None
        row = Row(tokens, start, total, request.pages, want, request.sampling_state(), len(request.drafts), follows)
        if request.adapter:
            row = row._replace(adapter=self.adapters.slot_of(request.adapter))
        if request.positions or request.token_types or request.images:
            positions, images = request.positions_of(start, row.end), pieces_of(request.images, start, row.end)
            row = row._replace(positions=positions, token_types=request.token_types[start:end], images=images)
        if not request.states:
            return row
        saves = sorted(save for save in request.states.items() if start < save[0] <= row.end)
        return row._replace(state=request.states[start] if start else 0, saves=saves)

    def _admit(self) -> list[Request]:
        """Admit queued requests while there is room. Returns the admitted ones that aren't paused."""
        limits, threshold = self._limits, self._limits.reencode_beyond
        active = [request for request in self._admitted.values() if not request.is_paused]
        if limits.continuous_batching or not active:
            waiting = self.adapters.waiting(active) if limits.adapters else 0  # others may take their places
            while self._queued and len(active) < limits.max_batch_size + min(waiting, limits.max_batch_size):
                while (request := self._queued.get(self._order[0][1])) is None:
                    heapq.heappop(self._order)
                if request.id not in self._admitted:
                    request.turn = next(self._turns)
                    self._admitted[request.id] = request
                    active.append(request)
                del self._queued[request.id]
            if not self._queued:
                self._order.clear()
        for request in active:
            is_long = threshold is not None and max(request.length, request.least_total) > threshold
            if is_long != request.is_long and self._can_run(request):
                self._allocator.release(request)
                request.keys, request.is_long = [], is_long
        return active

    def _can_run(self, request: Request) -> bool:
        limits = self._limits
        if request.unread and (not limits.overlap or request.sampling_state().bias_count > limits.most_biases):
            return False
        return request.can_run

    def _reserve(self, request: Request, chosen: list[Request]) -> bool:
        """Allocate a request's next step, preempting later requests if need be.

        Paused requests are preempted, and then first, only if no earlier request is running that will free pages.
        """
        if self._allocator.allocate(request):
            return True
        if request.launched > request.computed:  # reading its steps in flight may free what has left its window
            return False
        holders = [other for other in reversed(self._admitted.values()) if other.pages and other is not request]
        victims = [other for other in holders if other.turn > request.turn and not other.is_paused]
        if all(other.is_paused for other in holders if other not in victims):
            victims = [other for other in holders if other.is_paused] + victims
            if request.pages:  # they may be copies of pinned pages, which it shares when it starts again
                victims.append(request)
        for victim in victims:
            self._allocator.release(victim)
            self.preemptions += 1
            if victim in chosen:
                chosen.remove(victim)
            if victim is not request and self._allocator.allocate(request):
                return True
        return False
