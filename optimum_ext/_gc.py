"""Keeping the garbage collector out of large imports."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_paused_for_imports(freeze: bool = False) -> Iterator[None]:
    """Import without collecting garbage. What is imported stays, so the search would only add a fifth to the time.

    The new objects then join the oldest generation unsearched. With `freeze` no object that exists by then is ever
    searched again, not even at exit, which suits only a command: a library's caller may have garbage to collect.
    """
    modules = len(sys.modules)
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            if freeze:
                gc.freeze()
            elif not gc.get_freeze_count():  # or it would thaw what the caller has frozen
                gc.freeze()
                gc.unfreeze()
        if was_enabled:
            gc.enable()
