"""LoRA adapters as the engine knows them, and which of them hold the model's slots."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .request import Request

BASE = "__base__"  # PEFT's name for no adapter
TURN_STEPS = 32  # that an adapter keeps its slot while others wait. Filling a slot takes about as long as a step


@dataclass(frozen=True)
class LoadedAdapter:
    digest: bytes  # of its content
    factors: Any = field(compare=False, repr=False)  # for Executor.write_adapter


class AdapterSlots:
    """Gives adapters the slots in turn. The one that has waited longest gets the next, so none starves."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._holders: dict[bytes, tuple[int, int]] = {}  # each one's slot, and the step at which it got it
        self._waiting: list[bytes] = []
        self._written: dict[int, bytes] = {}
        self._steps = 0

    def runnable(self, requests: list["Request"]) -> list["Request"]:
        """Share out the slots for a step of these requests, and return those that can run in it."""
        if not self._count:
            return requests
        self._steps += 1
        wanted = dict.fromkeys(request.adapter.digest for request in requests if request.adapter)
        queue = dict.fromkeys((*self._waiting, *wanted))
        self._waiting = [digest for digest in queue if digest in wanted and digest not in self._holders]
        while self._waiting and (slot := self._vacate(wanted)):
            self._holders[self._waiting.pop(0)] = slot, self._steps
        return [request for request in requests if not request.adapter or request.adapter.digest in self._holders]

    def waiting(self, requests: list["Request"]) -> int:
        """How many of these requests wait for a slot."""
        return sum(request.adapter.digest in self._waiting for request in requests if request.adapter)

    def slot_of(self, adapter: LoadedAdapter | None) -> int:
        """The slot of a runnable request's adapter, counted from 1, or 0 for none."""
        return self._holders[adapter.digest][0] if adapter else 0

    def fill(self, adapter: LoadedAdapter, write: Callable[[int, Any], None]) -> None:
        """Write an adapter into its slot, unless it is there already."""
        if self._written.get(slot := self.slot_of(adapter)) != adapter.digest:
            self._written.pop(slot, None)  # the write may be cut short
            write(slot, adapter.factors)
            self._written[slot] = adapter.digest

    def _vacate(self, wanted: dict[bytes, None]) -> int:
        """A slot that is free, or idle, or whose holder's turn is over. 0 if there is none."""
        if len(self._holders) < self._count:
            return min(set(range(1, self._count + 1)) - {slot for slot, _ in self._holders.values()})
        digest = min(self._holders, key=lambda each: (each in wanted, self._holders[each][1]))
        if digest in wanted and self._steps - self._holders[digest][1] < TURN_STEPS:
            return 0
        return self._holders.pop(digest)[0]


def digest_of(adapter: LoadedAdapter | None) -> bytes:
    return adapter.digest if adapter else b""
