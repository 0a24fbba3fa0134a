"""Telling, from the ranks' heartbeats, which of them hangs."""

from collections.abc import Iterable
from dataclasses import dataclass

from .status import IDLE, PATIENT, WORKING


@dataclass
class _Seen:
    state: str = WORKING
    progress: int = -1
    silent: float = 0.0  # seconds since its last heartbeat
    still: float = 0.0  # since it last got anywhere


class Watchdog:
    """Its clock runs only while rank 0 waits for something, so an idle model never hangs."""

    def __init__(self, ranks: Iterable[int], timeout: float) -> None:
        self._seen, self._timeout = {rank: _Seen() for rank in ranks}, timeout

    def hear(self, rank: int, state: str, progress: int) -> None:
        seen = self._seen[rank]
        if progress != seen.progress or (state != seen.state and {state, seen.state} & {IDLE, PATIENT}):
            seen.still = 0.0
        seen.state, seen.progress, seen.silent = state, progress, 0.0

    def rest(self) -> None:
        for seen in self._seen.values():
            seen.silent = seen.still = 0.0

    def hung_after(self, seconds: float) -> list[int]:
        """The ranks at fault, once so much more time has passed."""
        everyone, timeout = self._seen, self._timeout
        for seen in everyone.values():
            seen.silent += seconds
            seen.still += seconds
        stuck = [rank for rank, seen in everyone.items() if seen.state == WORKING and seen.still > timeout]
        if not stuck and all(seen.state != PATIENT and seen.still > 1.5 * timeout for seen in everyone.values()):
            stuck = [rank for rank, seen in everyone.items() if seen.state != IDLE]  # each waits for another
        if not stuck and all(seen.silent <= timeout for seen in everyone.values()):
            return []
        # A rank that waits for a frozen one on its GPU looks stuck itself.
        return [rank for rank, seen in everyone.items() if seen.silent > timeout / 2] or stuck
