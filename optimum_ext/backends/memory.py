"""How much host memory there is, allocating it on huge pages, and copies between the host and a device."""

import ctypes
import gc
import math
import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from .cores import cgroup_folders

_CHUNK_BYTES = 1 << 30
_ALIGNMENT = 64
_MOST_PINNED_BYTES = 1 << 28  # torch never gives pinned memory back, so a long prompt's logits are waited for
_LIBC = ctypes.CDLL(None)


def host_memory() -> int:
    """The machine's memory, or the limit of this process's cgroup if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _cgroup_limit_files():
        with suppress(OSError, ValueError):  # "max" is no limit
            limits.append(int(file.read_text()))
    return min(limits)


def _cgroup_limit_files() -> Iterator[Path]:
    for controller, name in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        yield from (folder / name for folder in cgroup_folders(controller))


def available_memory() -> int:
    """The bytes that this process can still allocate."""
    total = host_memory()
    try:
        resident = _kilobytes("/proc/self/status", "RssAnon:")
        return min(_kilobytes("/proc/meminfo", "MemAvailable:") * 1024, total - resident * 1024)
    except (OSError, IndexError):  # not Linux
        return total // 2


def release_freed_memory() -> None:
    """Give back the freed memory that Python, glibc and torch hold for later allocations."""
    gc.collect()
    with suppress(AttributeError):
        _LIBC.malloc_trim(0)
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _kilobytes(path: str, label: str) -> int:
    return int(Path(path).read_text().partition(label)[2].split()[0])


def map_anonymous(size: int) -> Tensor:
    """Map `size` bytes, on huge pages if the system grants them. A page takes memory only when first written."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def empty_cache_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocate a cache tensor. On the host, only the pages that get written take memory."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    return map_anonymous(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the device's earlier work."""
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


class Pending(NamedTuple):
    """A result that a device is still working on, and that torch can't wait for by itself."""

    read: Callable[[], Tensor]


class HostCopy:
    """A result on its way to the host. Reading it doesn't wait for whatever was launched later."""

    def __init__(self, result: Tensor | NDArray[Any] | Pending) -> None:
        self._result, self._done = result, None
        if isinstance(result, Tensor) and result.is_cuda:
            self._result = result.to("cpu", non_blocking=result.nbytes <= _MOST_PINNED_BYTES)
            self._done = torch.cuda.current_stream(result.device).record_event()

    def read(self) -> NDArray[Any]:
        if self._done is not None:
            self._done.synchronize()
        if isinstance(self._result, Pending):
            self._result = self._result.read()
        return self._result.numpy() if isinstance(self._result, Tensor) else self._result


def is_mapped(tensor: Tensor) -> bool:
    """Whether a tensor lies in a memory-mapped file, as far as the system tells."""
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            span, _, _, _, inode, *_ = line.split()
            if tensor.data_ptr() in range(*(int(end, 16) for end in span.split("-"))):
                return inode != "0"
    return False


def forget_pages(mapped: Tensor) -> None:
    """Drop the resident pages of a mapped tensor that was never written. The system maps far more than is read."""
    start = mapped.untyped_storage().data_ptr()
    first, end = start + -start % mmap.PAGESIZE, start + mapped.untyped_storage().nbytes()
    if (size := (end - first) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        _LIBC.madvise(ctypes.c_void_p(first), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


class Arena:
    """Tensors side by side in large chunks. A chunk goes back to the system with the last tensor that lies in it."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            self._free = map_anonymous(max(size, _CHUNK_BYTES))
        taken, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return taken.view(dtype).view(shape)
