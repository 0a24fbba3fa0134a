"""Detecting a hung rank: each rank's status, its heartbeat, and rank 0's verdict. It imports no torch."""

import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .protocol import Channel, Heartbeat

WORKING = "working"  # it must make progress within worker_timeout
WAITING = "waiting"  # for another rank, which is then the one at fault
EXEMPT = "exempt"  # compiling or downloading, for as long as that takes
IDLE = "idle"

HEARTBEAT_SECONDS = 0.2
_PAUSE_SECONDS = 2e-4


class PeerLostError(Exception):
    """Another rank has gone, or the model is being closed. This rank is not the cause."""


class WorkerStatus:
    """What one rank is doing, as its heartbeat reports it."""

    def __init__(self, state: str) -> None:
        self.state, self.is_stopped, self.has_lost_a_peer, self._ticks = state, False, False, 0

    def heartbeat(self) -> Heartbeat:
        return Heartbeat(self.state, self._ticks + len(sys.modules))  # a starting worker progresses by importing

    def start_heartbeat(self, channel: Channel, on_loss: Callable[[], object]) -> threading.Event:
        """Report to rank 0 until the returned event is set. `on_loss` is called if rank 0 goes first."""
        done = threading.Event()

        def beat() -> None:
            try:
                while not done.is_set():
                    channel.send(self.heartbeat())
                    done.wait(HEARTBEAT_SECONDS)
            except OSError:
                if not done.is_set():
                    on_loss()

        threading.Thread(target=beat, name="optimum-ext heartbeat", daemon=True).start()
        return done

    def tick(self) -> None:
        """Record progress."""
        self._ticks += 1
        self.raise_if_stopped()

    def raise_if_stopped(self) -> None:
        if self.is_stopped:
            raise PeerLostError("the ranks were stopped")

    @contextmanager
    def during(self, state: str) -> Iterator[None]:
        before, self.state = self.state, state
        try:
            yield
        finally:
            self.state = before
        self.tick()

    def pause(self) -> bool:
        """Sleep briefly in a loop that polls for another rank. Returns whether to go on waiting."""
        before, self.state = self.state, WAITING
        time.sleep(_PAUSE_SECONDS)
        self.state = before
        return not self.is_stopped


@dataclass
class _Observed:
    state: str = WORKING
    progress: int = -1
    silent: float = 0.0  # seconds since the rank's last heartbeat
    stalled: float = 0.0  # seconds since it last made progress


class Watchdog:
    """Tells from the heartbeats which ranks hang. Its clock runs only while rank 0 awaits a reply."""

    def __init__(self, ranks: Iterable[int], timeout: float) -> None:
        self._ranks, self._timeout = {rank: _Observed() for rank in ranks}, timeout

    def observe(self, rank: int, beat: Heartbeat) -> None:
        seen = self._ranks[rank]
        if beat.progress != seen.progress or (beat.state != seen.state and {beat.state, seen.state} & {IDLE, EXEMPT}):
            seen.stalled = 0.0
        seen.state, seen.progress, seen.silent = beat.state, beat.progress, 0.0

    def reset(self) -> None:
        for seen in self._ranks.values():
            seen.silent = seen.stalled = 0.0

    def hung_after(self, seconds: float) -> list[int]:
        """Advance the clock by `seconds`, and return the ranks at fault, if any."""
        ranks, timeout = self._ranks, self._timeout
        for seen in ranks.values():
            seen.silent += seconds
            seen.stalled += seconds
        stuck = [rank for rank, seen in ranks.items() if seen.state == WORKING and seen.stalled > timeout]
        if not stuck and all(seen.state != EXEMPT and seen.stalled > 1.5 * timeout for seen in ranks.values()):
            stuck = [rank for rank, seen in ranks.items() if seen.state != IDLE]  # a deadlock
        if not stuck and all(seen.silent <= timeout for seen in ranks.values()):
            return []
        # A rank that waits on its GPU for a frozen one looks stuck itself, so silent ranks are blamed first.
        return [rank for rank, seen in ranks.items() if seen.silent > timeout / 2] or stuck
