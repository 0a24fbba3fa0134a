"""--trace."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .._files import replace_file
from ..engine.timeline import Timeline


@contextmanager
def tracing(timeline: Timeline, path: Path | None) -> Iterator[None]:
    """A run that fails or is interrupted leaves its trace too."""
    timeline.events = [] if path else None
    try:
        yield
    finally:
        if path:
            trace = {"traceEvents": timeline.events, "displayTimeUnit": "ms"}
            replace_file(path.expanduser(), json.dumps(trace).encode())
