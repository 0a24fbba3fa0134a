"""Host memory for weights and KV, on huge pages where the system grants them: each token reads all of both."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

_CHUNK_BYTES = 1 << 30
_ALIGNMENT = 64


def untouched(size: int) -> Tensor:
    """This many bytes of address space. A page takes memory only when it is first written."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


class Arena:
    """Tensors side by side in large chunks. A chunk goes back to the system with the last tensor that lies in it."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            self._free = untouched(max(size, _CHUNK_BYTES))
        taken, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return taken.view(dtype).view(shape)
