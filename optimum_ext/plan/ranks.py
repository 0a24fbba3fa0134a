"""The ranks that torchrun has started. This loads no torch, so that the commands can import it early."""

import os
import warnings
from dataclasses import dataclass

from ..configs.resolved import ResolvedConfig
from ..errors import ConfigError, IncompatibleConfigError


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
