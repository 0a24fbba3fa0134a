"""What a rank is doing, from which rank 0 tells a hang from a wait. It imports no torch."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

WORKING = "working"  # it must get somewhere within worker_timeout
WAITING = "waiting"  # for another rank, which is then the one at fault
PATIENT = "patient"  # compiling or fetching, for as long as that takes
IDLE = "idle"

_PAUSE_SECONDS = 2e-4


class PeerLostError(Exception):
    """Another rank has gone, or the model is being closed. The cause is not this rank's."""


class WorkerStatus:
    def __init__(self, state: str) -> None:
        self.state, self.is_stopped, self._ticks = state, False, 0
        self.has_lost_a_peer = False  # then an error of its own only echoes that

    @property
    def progress(self) -> int:
        """Grows while the rank gets somewhere. At the start, that is by importing."""
        return self._ticks + len(sys.modules)

    def tick(self) -> None:
        self._ticks += 1
        self.check()

    def check(self) -> None:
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
        """For a wait that polls. Returns whether to go on waiting."""
        before, self.state = self.state, WAITING
        time.sleep(_PAUSE_SECONDS)
        self.state = before
        return not self.is_stopped
