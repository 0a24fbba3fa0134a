"""How many draft tokens are worth their cost, from the acceptance and the times of recent steps."""

from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median

from .request import Request

_SAMPLES = 3  # of which the median counts, so that a step which compiles or is interrupted doesn't
_REMEASURE_STEPS = 64  # after so many steps with drafts, one runs without
_EXPLORING_SHARE = 0.015  # of the time, that may be lost to drafts which weren't expected to pay
_LEAST_PRICE = 0.05
_OPTIMISM = 0.9  # each try at drafting again takes the price for this much lower


@dataclass
class _Acceptance:
    """Counts of draft tokens, in which older ones fade."""

    memory: float
    accepted: float = 0.0
    checked: float = 0.0

    def add(self, is_accepted: bool) -> None:
        self.accepted, self.checked = self.memory * self.accepted + is_accepted, self.memory * self.checked + 1

    def rate(self, prior: float, weight: float) -> float:
        return (self.accepted + prior * weight) / (self.checked + weight)


@dataclass
class _Costs:
    """Recent steps of one number of rows."""

    plain: deque[float] = field(default_factory=lambda: deque(maxlen=_SAMPLES))  # seconds, without drafts
    drafting: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=_SAMPLES))  # and with so many
    steps_since_plain: int = 0
    discount: float = 1.0

    def price(self, rows: int) -> float:
        """What making and checking a draft token costs, as a share of what a token costs without drafts."""
        if not (self.plain and self.drafting):
            return _LEAST_PRICE
        plain = median(self.plain)
        price = median((seconds / plain - 1) * rows / drafts for seconds, drafts in self.drafting)
        return max(price * self.discount, _LEAST_PRICE)


class DraftPolicy:
    """A draft token is worth it if the chance that it is accepted, with all before it, is above its price.

    The price is low while a step is bound by reading the weights, and nears 1 once it is bound by arithmetic. When
    nothing is worth it, one request drafts one token now and then, so that a change is noticed.
    """

    def __init__(self) -> None:
        self._costs: defaultdict[int, _Costs] = defaultdict(_Costs)
        self._by_drafter: defaultdict[type, _Acceptance] = defaultdict(lambda: _Acceptance(0.98))
        self._by_request: defaultdict[Request, _Acceptance] = defaultdict(lambda: _Acceptance(0.85))
        self._debt = 0.0  # seconds that drafts have lost, less what they have gained and what exploring may take
        self._token_seconds = 0.0
        self._drafted: set[Request] = set()  # in their last step
        self._turn = 0

    def choose(self, most: Mapping[Request, int], rows: int) -> dict[Request, int]:
        """The number of draft tokens for each request that is to have any, in a step of so many rows."""
        costs, counts = self._costs[rows], {}
        is_unmeasured = len(costs.plain) < _SAMPLES <= costs.steps_since_plain
        if is_unmeasured or costs.steps_since_plain >= _REMEASURE_STEPS:
            return {}
        price = costs.price(rows)
        for request, limit in most.items():
            rate = self._by_request[request].rate(self._by_drafter[type(request.drafter)].rate(0.7, 0.5), 2)
            if count := sum(rate**depth > price for depth in range(1, limit + 1)):
                counts[request] = count
        if most and not counts and self._debt <= 0:
            costs.discount, self._turn = costs.discount * _OPTIMISM, self._turn + 1
            return {list(most)[self._turn % len(most)]: 1}
        return counts

    def record_step(self, drafts: Mapping[Request, int], is_decode: bool, proposing: float, seconds: float) -> None:
        """Take in a step's time, of which `proposing` was the drafters'. `drafts` has each of its rows."""
        costs, count, lost = self._costs[len(drafts)], sum(drafts.values()), proposing
        drafted = {request for request in drafts if drafts[request]}
        if is_decode and not count:
            costs.plain.append(seconds - proposing)
            costs.steps_since_plain -= costs.steps_since_plain * (len(costs.plain) == _SAMPLES)
        elif is_decode:
            costs.steps_since_plain += 1
            if drafted <= self._drafted:  # or else a drafter had to catch up first
                costs.drafting.append((seconds, count))
                costs.discount = 1.0
            if costs.plain:
                lost = max(seconds - median(costs.plain), _LEAST_PRICE * count * self._token_seconds)
        if costs.plain:
            self._token_seconds = median(costs.plain) / len(drafts)
        self._drafted = self._drafted.difference(drafts) | drafted
        self._debt = max(self._debt + lost - _EXPLORING_SHARE * seconds, 0)

    def record_draft(self, request: Request, is_accepted: bool) -> None:
        self._by_request[request].add(is_accepted)
        self._by_drafter[type(request.drafter)].add(is_accepted)
        self._debt = max(self._debt - is_accepted * self._token_seconds, 0)

    def forget(self, request: Request) -> None:
        self._by_request.pop(request, None)
        self._drafted.discard(request)
