"""Sharing a host's cores among its ranks."""

import os
from contextlib import suppress
from pathlib import Path

import torch


def cores() -> list[int]:
    """Those that this thread may run on, with the hardware threads of one core side by side."""
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return sorted(own, key=lambda cpu: (_physical(cpu), cpu))


def take_share(index: int, count: int, threads: int | None) -> None:
    """Keep this thread, and those that it starts, to the share of the host's rank `index`. `threads` caps them."""
    every = cores()
    own = every[len(every) * index // count : len(every) * (index + 1) // count]
    if len(every) >= count and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, own)
    physical = len(set(map(_physical, own)))
    torch.get_num_threads()  # a thread's first use of torch sets its count, and would undo the next line
    torch.set_num_threads(max(1, min(physical, threads or physical)))


def _physical(cpu: int) -> tuple[int, ...]:
    with suppress(OSError, ValueError):
        folder = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        return tuple(int((folder / name).read_text()) for name in ("physical_package_id", "core_id"))
    return 0, cpu
