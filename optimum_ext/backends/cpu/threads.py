"""How many threads the kernels run on, and keeping torch's own out of their way."""

import ctypes
import math
import os
from functools import cache

import torch

from ..cores import affinity, cpu_quota, physical_cores

_OMP_PAUSE_SOFT = 1
# OpenMP 5's function, from the runtime that torch links. Older runtimes lack it.
_pause_openmp = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
CAN_STOP_TORCH_THREADS = _pause_openmp is not None
_AT_IMPORT = torch.get_num_threads()


def thread_count() -> int:
    """torch's number if the user has set it. Otherwise no more than the physical cores that we may keep busy."""
    return _thread_count(torch.get_num_threads(), affinity())


@cache
def _thread_count(torchs: int, allowed: frozenset[int]) -> int:
    cores = physical_cores(allowed)
    # torch doesn't say whether its number was set. One that it would have picked by itself counts as not set.
    is_default = torchs == _AT_IMPORT and (torchs == cores or torchs == physical_cores(range(os.cpu_count() or 1)))
    if not is_default or os.environ.get("OMP_NUM_THREADS"):
        return torchs
    return min(torchs, cores, math.ceil(cpu_quota() or cores))


def stop_torch_threads() -> None:
    """End the calling thread's OpenMP threads, which spin for milliseconds after each op. torch restarts them."""
    if _pause_openmp:
        _pause_openmp(_OMP_PAUSE_SOFT)
