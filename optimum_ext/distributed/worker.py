"""The process of a rank that rank 0 starts itself. It runs none of the user's script."""

import ctypes
import os
import signal
import socket
import sys
import warnings
from contextlib import suppress

from .._gc import gc_paused_for_imports
from .channel import Channel
from .heartbeat import start_heartbeat
from .status import WORKING, WorkerStatus

_PR_SET_PDEATHSIG = 1


def main(rank: int, descriptor: int) -> None:
    if sys.platform == "linux":  # this works even while the process is stopped, or stuck in a kernel
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    warnings.simplefilter("ignore")  # rank 0 gives the same ones
    os.set_inheritable(descriptor, False)
    channel, status = Channel(socket.socket(fileno=descriptor)), WorkerStatus(WORKING)
    start_heartbeat(channel, status, lambda: os._exit(1))

    with gc_paused_for_imports(freeze=True):
        from .following import follow
        from .identity import plan_from

    with suppress(OSError):
        description, _ = channel.receive()
        follow(channel, status, lambda: plan_from(description, rank))
    os._exit(0)
