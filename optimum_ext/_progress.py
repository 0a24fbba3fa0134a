"""Progress on stderr: a bar in a terminal, and log lines wherever logging asks for them."""

import logging
import sys
import time
from collections.abc import Collection, Iterable, Iterator
from typing import TypeVar

logger = logging.getLogger("optimum_ext")

_LOG_INTERVAL_SECONDS = 10.0

Item = TypeVar("Item")


def announce(message: str) -> None:
    """Say that a slow step begins. A person at a terminal or a notebook is told even with logging off."""
    if logger.isEnabledFor(logging.INFO):
        logger.info("%s", message)
    elif _is_interactive():
        print(message, file=sys.stderr)


def track(items: Collection[Item], action: str) -> Iterator[Item]:
    """Yield the items, showing how many are done."""
    if _is_interactive():
        from tqdm import tqdm  # late, as --help would wait for it

        yield from tqdm(items, desc=action, leave=False, delay=0.5)
        return
    for done, item in enumerate(items, 1):
        yield item
        if done * 4 // len(items) > (done - 1) * 4 // len(items):
            logger.info("%s: %d%%", action, done * 100 // len(items))


def track_long_job(items: Iterable[Item], total: int, action: str) -> Iterator[Item]:
    """Yield the items of a job that may take hours, with a progress bar or a log line every few seconds."""
    if _is_interactive():
        from tqdm import tqdm
        from tqdm.contrib.logging import logging_redirect_tqdm

        with logging_redirect_tqdm([logger]):
            yield from tqdm(items, desc=action, total=total)
        return
    logged = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if done == total or time.monotonic() > logged + _LOG_INTERVAL_SECONDS:
            logger.info("%s: %d of %d", action, done, total)
            logged = time.monotonic()


def _is_interactive() -> bool:
    return (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
