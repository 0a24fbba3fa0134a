"""Sharing a host's cores among its ranks."""

import math
import os

import torch

from ..backends.cores import allowed_cpus, cpu_quota, physical_cores


def take_share(index: int, count: int, threads: int | None) -> None:
    """Keep this thread, and those that it starts, to the share of the host's rank `index`. `threads` caps them."""
    every = allowed_cpus()
    own = every[len(every) * index // count : len(every) * (index + 1) // count]
    if len(every) >= count and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, own)
    most = threads or math.ceil((cpu_quota() or len(every)) / count)
    torch.get_num_threads()  # a thread's first use of torch sets its count, and would undo the next line
    torch.set_num_threads(max(1, min(physical_cores(own), most)))
