"""Checkpoints that were published quantized, read into our formats, or into floats where those can't hold them."""

from .declaration import Declaration
from .methods import read_declaration
from .tensors import PublishedTensors

__all__ = ["Declaration", "PublishedTensors", "read_declaration"]
