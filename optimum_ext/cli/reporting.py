"""How a command's process speaks on stderr, and takes a signal."""

import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from .._progress import logger
from ..parallel.torchrun import AloneWarning

SIGNALLED = 128  # a shell's exit code for a signal is this plus its number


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
    on_terminate = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(SIGNALLED + number))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: logger.warning("warning: %s", message)
            warnings.simplefilter("error", AloneWarning)
            yield
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagates
