"""Models in a child process that was forked after they were loaded: they work there, or raise at once."""

import os
import threading
import weakref
from contextlib import suppress
from functools import partial

import torch

from ..backends.cores import CAN_STOP_TORCH_THREADS, stop_torch_threads
from ..engine.core import EngineCore
from ..engine.executor import Executor
from ..errors import DeviceError, OptimumExtError
from .loading import LoadedModel

_obstacles: weakref.WeakKeyDictionary[EngineCore, str | None] = weakref.WeakKeyDictionary()
_inherited: list[Executor] = []  # kept alive in a child, where freeing one could call into the parent's device


def guard_against_forks(core: EngineCore, loaded: LoadedModel) -> None:
    """Make the engine work in a forked child if all of the model is in host memory, and otherwise raise there."""
    ranks = "its ranks belong to the parent" if loaded.plan.config.world_size > 1 else None
    _obstacles[core] = loaded.backend.fork_obstacle or ranks


def _before_fork() -> None:
    """End OpenMP's threads, which a child would lack and wait for. Each process then starts new ones as needed."""
    if _obstacles:
        stop_torch_threads()


def _after_fork_in_child() -> None:
    if _obstacles:
        # Setting even the same number makes torch drop its other thread pool, which it would wait for at exit.
        torch.set_num_threads(torch.get_num_threads() if CAN_STOP_TORCH_THREADS else 1)
    for core, obstacle in list(_obstacles.items()):
        if core.lock.acquire(blocking=False):
            core.lock.release()
        else:
            core.lock = threading.RLock()  # its holder doesn't exist here
            obstacle = obstacle or "another thread was in the middle of a step when the parent forked"
        if obstacle:
            with suppress(OptimumExtError):  # one that is already closed keeps its reason
                _inherited.append(core.executor)
                core.close(partial(_unusable, obstacle))


def _unusable(obstacle: str) -> DeviceError:
    return DeviceError(
        f"This model can't run in a forked child process, because {obstacle}. Start the child with multiprocessing's "
        "'spawn' method and load the model there, or use threads, which can share a model."
    )


os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
