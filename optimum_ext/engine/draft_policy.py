"""How many draft tokens are worth their cost, from the acceptance and the times of recent steps."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from statistics import median, median_low

from .request import Request

_SAMPLES = 3  # of which the median counts, so that a step which compiles or is interrupted doesn't
_REMEASURE_STEPS = 64  # after so many steps with drafts, one runs without
_EXPLORING_SHARE = 0.015  # of the time, that may be lost to drafts which weren't expected to pay
_LEAST_PRICE, _MOST_PRICE = 0.05, 1.25  # no draft is worth more than 1
_DISCOUNT = 0.95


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
    """Recent steps of one number of rows. A step's depth is the most draft tokens that any of its rows has."""

    plain: deque[float] = field(default_factory=lambda: deque(maxlen=_SAMPLES))  # seconds, without drafts
    by_depth: dict[int, deque[float]] = field(default_factory=dict)  # prices
    steps_since_plain: int = 0

    def add(self, seconds: float, drafts: Collection[int]) -> None:
        price = (seconds / median(self.plain) - 1) * len(drafts) / sum(drafts)
        self.by_depth.setdefault(max(drafts), deque(maxlen=_SAMPLES)).append(min(price, _MOST_PRICE))

    def prices(self, deepest: int) -> Iterator[tuple[int, float]]:
        """For each depth, what making and checking a draft token costs, as a share of a token's cost without drafts.

        A depth that hasn't been measured has the price of the one below, up to twice the deepest that has.
        """
        price = _LEAST_PRICE
        measured = {depth: median_low(prices) for depth, prices in self.by_depth.items() if len(prices) > 1}
        for depth in range(1, min(deepest, 2 * max(measured, default=0) or 1) + 1):
            price = max(measured.get(depth, price), _LEAST_PRICE)
            yield depth, price

    def discount(self) -> None:
        """Lower the prices, so that one which was measured too high is measured again in time."""
        self.by_depth = {
            depth: deque((_DISCOUNT * each for each in old), _SAMPLES) for depth, old in self.by_depth.items()
        }


class DraftPolicy:
    """A draft token is worth it if the chance that it is accepted, with all before it, is above its price.

    The price is low while a step is bound by reading the weights, and nears 1 once it is bound by arithmetic. When
    nothing is worth it, one request drafts one token now and then, so that a change is noticed.
    """

    def __init__(self) -> None:
        self._costs: defaultdict[int, _Costs] = defaultdict(_Costs)
        self._by_drafter: defaultdict[type, _Acceptance] = defaultdict(lambda: _Acceptance(0.98))
        self._by_request: defaultdict[Request, _Acceptance] = defaultdict(lambda: _Acceptance(0.9))
        self._debt = 0.0  # seconds that drafts have lost, less what they have gained and what exploring may take
        self._token_seconds = 0.0
        self._asked: set[Request] = set()  # those that were to draft in their last step
        self._is_catching_up = False
        self._turn = 0

    def choose(self, most: Mapping[Request, int], rows: int) -> dict[Request, int]:
        """The number of draft tokens for each request that is to have any, in a step of so many rows."""
        costs, counts = self._costs[rows], {}
        if costs.steps_since_plain >= _REMEASURE_STEPS:
            costs.discount()
        elif len(costs.plain) == _SAMPLES and most and not (counts := self._best(most, rows)) and self._debt <= 0:
            costs.discount()
            self._turn += 1
            counts = {list(most)[self._turn % len(most)]: 1}
        self._is_catching_up = 2 * len(counts.keys() - self._asked) > len(counts)
        self._asked = self._asked.difference(most).union(counts)
        return counts

    def record_step(self, drafts: Collection[int], is_decode: bool, proposing: float, seconds: float) -> None:
        """Take in a step's time, of which `proposing` was the drafters'. `drafts` has each row's number of them."""
        costs, count, lost = self._costs[len(drafts)], sum(drafts), proposing
        if is_decode and not count:
            costs.plain.append(seconds - proposing)
            costs.steps_since_plain = 0
        elif is_decode and costs.plain:
            costs.steps_since_plain += 1
            if not self._is_catching_up:  # a drafter's first step after a pause is no sample of its later ones
                costs.add(seconds, drafts)
            checking = seconds - proposing - median(costs.plain)
            least, most = (price * count * self._token_seconds for price in (_LEAST_PRICE, _MOST_PRICE))
            lost += min(max(checking, least), most)
        if costs.plain:
            self._token_seconds = median(costs.plain) / len(drafts)
        self._debt = max(self._debt + lost - _EXPLORING_SHARE * seconds, 0)

    def record_draft(self, request: Request, is_accepted: bool) -> None:
        self._by_request[request].add(is_accepted)
        self._by_drafter[type(request.drafter)].add(is_accepted)
        self._debt = max(self._debt - is_accepted * self._token_seconds, 0)

    def forget(self, request: Request) -> None:
        self._by_request.pop(request, None)
        self._asked.discard(request)

    def _best(self, most: Mapping[Request, int], rows: int) -> dict[Request, int]:
        """The counts, of any depth, that promise most tokens for the step's time. None if no drafts promise more."""
        rates = {request: self._rate(request) for request in most}
        best, best_speed = {}, 1.0
        for depth, price in self._costs[rows].prices(max(most.values())):
            chances = {
                request: [chance for at in range(min(depth, most[request])) if (chance := rate ** (at + 1)) > price]
                for request, rate in rates.items()
            }
            counts = {request: len(each) for request, each in chances.items() if each}
            speed = (rows + sum(map(sum, chances.values()))) / (rows + price * sum(counts.values()))
            if depth in counts.values() and speed > best_speed:
                best, best_speed = counts, speed
        return best

    def _rate(self, request: Request) -> float:
        return self._by_request[request].rate(self._by_drafter[type(request.drafter)].rate(0.7, 0.5), 3)
