"""Where the limits of this process's control groups are."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_ROOT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def cgroup_folders(controller: str) -> list[Path]:
    """The root's folder, which is a container's, and those on the way down to this process's group.

    `controller` is one of version 1, such as "memory", or "" for version 2.
    """
    path = "/"
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            if controller in controllers.split(","):
                path = own
    group = Path(path.lstrip("/"))
    return [_ROOT / controller / folder for folder in (group, *group.parents)]


def affinity() -> frozenset[int]:
    """The CPUs that this thread may run on."""
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def allowed_cpus() -> list[int]:
    """The same, with the hardware threads of one core side by side."""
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
