"""Checkpoints that were published quantized, read into our formats without rounding again."""

from .declaration import Declaration
from .methods import read_declaration
from .tensors import PublishedTensors

__all__ = ["Declaration", "PublishedTensors", "read_declaration"]
