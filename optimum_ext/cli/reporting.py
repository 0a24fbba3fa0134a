"""How a command's process speaks on stderr, and takes a signal."""

import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from .._progress import logger
from ..plan.torchrun import AloneWarning

SIGNALLED = 128  # a shell's exit code for a signal is this plus its number


def interrupted() -> int:
    """Says so, and returns the exit code."""
    print("\nInterrupted.", file=sys.stderr, flush=True)
    return SIGNALLED + signal.SIGINT


def _unwind(number: int, _: object) -> None:
    """While torch is being imported there is nothing to undo yet, and an exception can abort its C++."""
    if getattr(getattr(sys.modules.get("torch"), "__spec__", None), "_initializing", False):
        os._exit(interrupted() if number == signal.SIGINT else SIGNALLED + number)
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(SIGNALLED + number)


@contextmanager
def reporting() -> Iterator[None]:
    """Progress and warnings go to stderr as plain lines, and SIGTERM unwinds, so that nothing half-written stays.

    Under torchrun, ranks other than 0 print only errors.
    """
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    handler, level, propagates = logging.StreamHandler(), logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(
        logging.ERROR if os.environ.get("RANK", "0") != "0" and "MASTER_PORT" in os.environ else logging.INFO
    )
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
