"""What a command reports while it runs: logs on stderr, signals, streamed text on stdout, and the trace file."""

import json
import logging
import os
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._files import check_replaceable, replace_file
from .._progress import logger
from ..engine.executor import Timeline
from ..engine.request import Request, RequestOutput
from ..plan.ranks import AloneWarning

if TYPE_CHECKING:
    from ..engine.engine import Engine

SIGNAL_EXIT_BASE = 128  # a shell's exit code for a signal is this plus its number
_TRACE_SIGNATURE = {"otherData": {"written_by": "optimum-ext"}}  # the first key of every trace


def report_interrupt() -> int:
    """Print that Ctrl-C ended the command, and return the exit code."""
    print("\nInterrupted.", file=sys.stderr, flush=True)
    return SIGNAL_EXIT_BASE + signal.SIGINT


def _unwind(number: int, _: object) -> None:
    """Turn a signal into an exception. During torch's import, whose C++ that could abort, just exit."""
    if getattr(getattr(sys.modules.get("torch"), "__spec__", None), "_initializing", False):
        os._exit(report_interrupt() if number == signal.SIGINT else SIGNAL_EXIT_BASE + number)
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(SIGNAL_EXIT_BASE + number)


@contextmanager
def reporting() -> Iterator[None]:
    """Progress and warnings go to stderr as plain lines, and SIGTERM unwinds, so that nothing half-written stays.

    Under torchrun, ranks other than 0 print only errors.
    """
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    handler, level, propagates = logging.StreamHandler(), logger.level, logger.propagate
    logger.addHandler(handler)
    is_follower = os.environ.get("RANK", "0") != "0" and "MASTER_PORT" in os.environ
    logger.setLevel(logging.ERROR if is_follower else logging.INFO)
    logger.propagate = False
    on_terminate = signal.signal(signal.SIGTERM, _unwind)
    if (on_interrupt := signal.getsignal(signal.SIGINT)) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _unwind)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: logger.warning("warning: %s", message)
            warnings.simplefilter("error", AloneWarning)
            yield
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
        signal.signal(signal.SIGINT, on_interrupt)
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagates


def stream(engine: "Engine", request: Request, echo: bool) -> list[float]:
    """Run a queued request to its end, and return the time of each step from its first token on.

    With `echo`, print its text as it comes. A character that the terminal's encoding lacks becomes a question mark.
    """
    printed, encoding, times = 0, sys.stdout.encoding or "utf-8", []
    while not request.finish_reason:
        engine.step()
        output = request.output()
        if echo and output.text:
            print(output.text[printed:].encode(encoding, "replace").decode(encoding), end="", flush=True)
            printed = len(output.text)
        if output.error:
            raise output.error
        if output.token_ids:
            times.append(time.perf_counter())
    return times


def check_trace_file(path: Path) -> None:
    check_replaceable(path.expanduser(), "a trace that --trace wrote", _has_trace_signature)


def _has_trace_signature(path: Path) -> bool:
    beginning = json.dumps(_TRACE_SIGNATURE).removesuffix("}").encode()
    with path.open("rb") as file:
        return file.read(len(beginning)) == beginning


@contextmanager
def tracing(timeline: Timeline, path: Path | None) -> Iterator[None]:
    """Record the steps and write them to `path` in Chrome's trace format, even if the run fails or is interrupted."""
    timeline.events = [] if path else None
    try:
        yield
    finally:
        if path:
            check_trace_file(path)  # again, since a run takes a while
            trace = _TRACE_SIGNATURE | {"traceEvents": timeline.events, "displayTimeUnit": "ms"}
            replace_file(path.expanduser(), json.dumps(trace).encode())


def needs_chat_flag(prompt: object, output: RequestOutput, tokenizer: Any) -> bool:
    """Whether a chat model ended at once after a plain prompt, as it does after a question that lacks its template."""
    is_plain_for_chat_model = isinstance(prompt, str) and bool(getattr(tokenizer, "chat_template", None))
    return is_plain_for_chat_model and not output.text and output.token_ids[-1:] == [tokenizer.eos_token_id]
