"""A user's function as an option: itself, or its name as `module:function`."""

import os
import pkgutil
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

from pydantic import PlainValidator

from ..errors import ConfigError


def _check(given: Any) -> Any:
    if not (callable(given) or (isinstance(given, str) and ":" in given)):
        raise ValueError("it should be a function, or one's name as module:function")
    return given


Function = Annotated[Callable[[bytes], bytes] | str, PlainValidator(_check)]


def resolve(function: Function, option: str) -> Callable[[bytes], bytes]:
    """A module may be in the current folder too."""
    if not isinstance(function, str):
        return function
    sys.path.append(here := os.getcwd())
    try:
        found = pkgutil.resolve_name(function)
    except Exception as cause:  # a module may raise anything
        raise ConfigError(f"{option}={function!r} can't be imported: {cause!r}.") from cause
    finally:
        sys.path.reverse()
        sys.path.remove(here)
        sys.path.reverse()
    if not callable(found):
        raise ConfigError(f"{option}={function!r} is a {type(found).__name__}, not a function.")
    return found


def name_of(function: Function) -> str | None:
    """By which another process would find it, if there is one."""
    if isinstance(function, str):
        return function
    name = f"{getattr(function, '__module__', '__main__')}:{getattr(function, '__qualname__', '')}"
    with suppress(ImportError, AttributeError, ValueError):
        return name if not name.startswith("__main__:") and pkgutil.resolve_name(name) == function else None
    return None
