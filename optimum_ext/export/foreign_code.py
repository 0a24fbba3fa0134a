"""What another package's layers add to a graph's key. Our own source is in every key already."""

import dataclasses
import inspect
import secrets
import sys
from collections.abc import Iterator
from functools import cache

from ..artifact.manifest import digest


def foreign_code(layer: object) -> str:
    """A digest of the modules that define the layer's parts, so that editing one never finds a stale graph."""
    return "".join(sorted({_digest_of(cls) for cls in _classes(layer)}))


def _classes(layer: object) -> Iterator[type]:
    if dataclasses.is_dataclass(layer):
        yield from (cls for cls in type(layer).__mro__[:-1] if not cls.__module__.startswith("optimum_ext."))
        for field in dataclasses.fields(layer):
            yield from _classes(getattr(layer, field.name))


@cache
def _digest_of(cls: type) -> str:
    try:
        return digest(inspect.getsource(sys.modules[cls.__module__]).encode())
    except (KeyError, OSError, TypeError):  # a notebook's cell has no file, so its graphs serve this class alone
        return secrets.token_hex(16)
