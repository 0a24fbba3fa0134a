"""The CPUs that this process may use, and how many threads to run on them."""

import ctypes
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cgroup_folders(controller: str) -> list[Path]:
    """The folders of this process's cgroup and of each ancestor, up to the root, which may be a container's.

    `controller` is one of version 1, such as "memory", or "" for version 2.
    """
    path = "/"
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, member_of = line.split(":", 2)
            if controller in controllers.split(","):
                path = member_of
    group = Path(path.lstrip("/"))
    return [_ROOT / controller / folder for folder in (group, *group.parents)]


def affinity() -> frozenset[int]:
    """The CPUs that this thread may run on."""
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def allowed_cpus() -> list[int]:
    """The CPUs that this thread may run on, with the hardware threads of one core side by side."""
    return sorted(affinity(), key=lambda cpu: (_core_of(cpu), cpu))


def physical_cores(cpus: Iterable[int]) -> int:
    return len(set(map(_core_of, cpus)))


def cpu_quota() -> float | None:
    """How many CPUs' worth of time the process's cgroups allow it, if any sets a limit."""
    quotas = []
    for controller, names in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
        for folder in cgroup_folders(controller):
            with suppress(OSError, ValueError):  # no limit is "max" in version 2, and -1 in version 1
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                quotas.append(int(quota) / int(period))
    return min((quota for quota in quotas if quota > 0), default=None)


def _core_of(cpu: int) -> tuple[int, ...]:
    with suppress(OSError, ValueError):
        folder = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        return tuple(int((folder / name).read_text()) for name in ("physical_package_id", "core_id"))
    return 0, cpu


_OMP_PAUSE_SOFT = 1
# OpenMP 5's function, from the runtime that torch links. Older runtimes lack it.
_pause_openmp = getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)
CAN_STOP_TORCH_THREADS = _pause_openmp is not None
_AT_IMPORT = torch.get_num_threads()


def thread_count() -> int:
    """The kernels' threads: torch's count if the user set it, or else the physical cores that we may use."""
    return _thread_count(torch.get_num_threads(), affinity())


@cache
def _thread_count(torch_threads: int, allowed: frozenset[int]) -> int:
    cores = physical_cores(allowed)
    # torch doesn't say whether its number was set. One that it would have picked by itself counts as not set.
    is_default = torch_threads == _AT_IMPORT and torch_threads in (cores, physical_cores(range(os.cpu_count() or 1)))
    if not is_default or os.environ.get("OMP_NUM_THREADS"):
        return torch_threads
    return min(torch_threads, cores, math.ceil(cpu_quota() or cores))


def stop_torch_threads() -> None:
    """End the calling thread's OpenMP threads, which spin for milliseconds after each op. torch restarts them."""
    if _pause_openmp:
        _pause_openmp(_OMP_PAUSE_SOFT)
