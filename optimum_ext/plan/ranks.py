"""The ranks that torchrun has started, and whether this host can have those that a config gives it."""

import os
import warnings
from dataclasses import dataclass

from ..configs.loading import LoadOptions
from ..configs.resolved import ResolvedConfig
from ..configs.validated import require
from ..errors import ConfigError, DeviceError, IncompatibleConfigError, UnsupportedSettingError


class AloneWarning(IncompatibleConfigError, UserWarning):
    """torchrun started several ranks for a model that has one. A script may want a copy on each; no command does."""


@dataclass(frozen=True)
class Torchrun:
    rank: int
    world_size: int
    local_rank: int
    local_size: int
    address: str  # of rank 0's host
    port: int

    @classmethod
    def find(cls) -> "Torchrun | None":
        if not all(os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
            return None
        counts = _number("RANK"), _number("WORLD_SIZE"), _number("LOCAL_RANK"), _number("LOCAL_WORLD_SIZE", 1)
        return cls(*counts, os.environ["MASTER_ADDR"], _number("MASTER_PORT"))


def _number(name: str, default: int = 0) -> int:
    if not (text := os.environ.get(name) or str(default)).isdecimal():
        raise ConfigError(f"The environment has {name}={text!r}, which should be a whole number, as torchrun sets it.")
    return int(text)


HOST_SETTINGS = ("start_rank_id", "local_ranks_size")


def warn_if_alone(config: ResolvedConfig) -> None:
    if config.world_size == 1 and (torchrun := Torchrun.find()) and torchrun.world_size > 1:
        warnings.warn(
            f"torchrun started {torchrun.world_size} ranks, but tp_degree, pp_degree and ep_degree are 1, so they "
            f"don't work together. Use degrees whose product is {torchrun.world_size}.",
            AloneWarning,
            stacklevel=2,
        )


def check_ranks(config: ResolvedConfig, options: LoadOptions, must_run: bool) -> None:
    from ..backends.registry import backend_for  # not at the top, where the commands would wait for torch

    backend = backend_for(config.target)
    world, ids, torchrun = config.world_size, options.device_ids, Torchrun.find()
    if ids is not None and backend.uses_host_memory:
        raise UnsupportedSettingError(
            f"device_ids={list(ids)} names GPUs or Neuron cores, but the target is {config.target}, whose ranks share "
            "the cores that this process may use. Leave it out, and choose those with taskset."
        )
    start, size = 0, world
    if torchrun and world > 1:
        require(
            torchrun.world_size == world,
            f"tp_degree, pp_degree and ep_degree make {world} ranks, but torchrun started {torchrun.world_size}. "
            "Change the degrees, or --nnodes and --nproc_per_node; `plan --nnodes` prints each host's command.",
        )
        start, size = torchrun.rank - torchrun.local_rank, torchrun.local_size
    may_be_for_another_host = backend.fixed_shapes and not must_run
    require(
        (config.start_rank_id, config.local_ranks_size) == (start, size) or may_be_for_another_host,
        f"start_rank_id={config.start_rank_id} and local_ranks_size={config.local_ranks_size}, but this host has "
        f"{size} ranks from rank {start}. Leave them out: they follow torchrun, which is how to use several hosts.",
    )
    require(
        ids is None or len(ids) == size,
        f"device_ids={list(ids or ())} names {len(ids or ())} devices, but this host has {size} ranks. Name one each.",
    )
    count = None if backend.uses_host_memory else backend.rank_capacity()
    if count and count <= max(ids or [size - 1]):
        asked = f"device_ids={list(ids)}" if ids else f"This host's {size} ranks need as many {backend.device_noun}s"
        raise DeviceError(f"{asked}, but torch finds {count}. Use lower degrees, or device_ids below {count}.")
