"""Going."""

from .backend import EagerBackend

__all__ = ["EagerBackend"]
