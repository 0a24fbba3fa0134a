"""Going."""

from ..backends.memory import to_device

__all__ = ["to_device"]
