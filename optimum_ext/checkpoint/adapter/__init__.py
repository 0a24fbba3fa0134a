"""PEFT adapters, merged into their base."""

from .adapter import Adapter
from .merged import MergedTensors

__all__ = ["Adapter", "MergedTensors"]
