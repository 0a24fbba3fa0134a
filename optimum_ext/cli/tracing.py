"""--trace."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .._files import check_replaceable, replace_file
from ..engine.timeline import Timeline

_SIGNATURE = {"otherData": {"written_by": "optimum-ext"}}  # the first key of every trace


def check_trace_file(path: Path) -> None:
    check_replaceable(path.expanduser(), "a trace that --trace wrote", _is_our_trace)


def _is_our_trace(path: Path) -> bool:
    beginning = json.dumps(_SIGNATURE).removesuffix("}").encode()
    with path.open("rb") as file:
        return file.read(len(beginning)) == beginning


@contextmanager
def tracing(timeline: Timeline, path: Path | None) -> Iterator[None]:
    """A run that fails or is interrupted leaves its trace too."""
    timeline.events = [] if path else None
    try:
        yield
    finally:
        if path:
            check_trace_file(path)  # again, since a run takes a while
            trace = _SIGNATURE | {"traceEvents": timeline.events, "displayTimeUnit": "ms"}
            replace_file(path.expanduser(), json.dumps(trace).encode())
