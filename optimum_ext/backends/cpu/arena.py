"""Memory for weights, on huge pages where the system grants them: decoding reads all of it for every token."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

_CHUNK_BYTES = 1 << 30  # address space only: a page takes memory when it is first written
_ALIGNMENT = 64


class Arena:
    """A chunk goes back to the system with the last tensor that lies in it."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            chunk = mmap.mmap(-1, max(size, _CHUNK_BYTES), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with suppress(AttributeError, OSError):
                chunk.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(chunk, dtype=torch.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return taken.view(dtype).view(shape)
