"""Where a run's time goes, in Chrome's trace format."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

_UNTIMED = nullcontext()


class Timeline:
    """Times named spans, once `events` has been set to a list."""

    def __init__(self) -> None:
        self.events: list[dict[str, Any]] | None = None

    def span(self, name: str, **details: Any) -> AbstractContextManager[None]:
        return _UNTIMED if self.events is None else _timed(self.events, name, details)


@contextmanager
def _timed(events: list[dict[str, Any]], name: str, details: dict[str, Any]) -> Iterator[None]:
    event = {"name": name, "ph": "X", "pid": os.getpid(), "tid": threading.get_native_id(), "args": details}
    start = time.perf_counter_ns()
    try:
        yield
    finally:
        events.append(event | {"ts": start / 1e3, "dur": (time.perf_counter_ns() - start) / 1e3})
