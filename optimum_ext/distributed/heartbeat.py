"""A rank's reports to rank 0, and its end when rank 0 has gone. It imports no torch."""

import threading
from collections.abc import Callable

from .channel import Channel
from .status import WorkerStatus

BEAT_SECONDS = 0.2


def start_heartbeat(channel: Channel, status: WorkerStatus, on_loss: Callable[[], object]) -> threading.Event:
    """It goes on until the event is set."""
    done = threading.Event()

    def beat() -> None:
        try:
            while not done.is_set():
                channel.send({"state": status.state, "progress": status.progress})
                done.wait(BEAT_SECONDS)
        except OSError:
            if not done.is_set():
                on_loss()

    threading.Thread(target=beat, name="optimum-ext heartbeat", daemon=True).start()
    return done
