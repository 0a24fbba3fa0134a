"""Which core a rank takes, and how the Neuron runtime finds the rank's peers. It starts only once in a process."""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed

from ...configs.resolved import ResolvedConfig
from ...configs.target import CHIPS
from ...errors import ConfigError, DeviceError
from ..backend import ModelPlan, RankLinks
from .flags import CompilerFlags
from .host import Devices, environment, has_efa

VISIBLE_VARIABLE, ROOT_VARIABLE = "NEURON_RT_VISIBLE_CORES", "NEURON_RT_ROOT_COMM_ID"

CORES_VARIABLE = "NEURON_LOGICAL_NC_CONFIG"
_held: list[int | None] = []  # the core that this process's runtime was started on, once it has been


@dataclass(frozen=True)
class World:
    """The ranks that one Neuron runtime joins, as one of them sees them."""

    index: int
    size: int
    local: range  # the indices on this host
    root: str  # host:port, where index 0's runtime listens
    store: Any  # a torch.distributed store that only these ranks use


@dataclass(frozen=True)
class CoreAssignment:
    """The core that a rank's runtime starts on, and the ranks that it joins."""

    core: int | None = None  # None leaves the choice to the runtime
    world: World | None = None

    @contextmanager
    def taken(self, flags: CompilerFlags) -> Iterator[None]:
        """Set the runtime's variables while it starts. They are then restored, since a later model reads them."""
        check_free(self.core, self.world is not None)
        os.environ[CORES_VARIABLE] = str(flags.cores)  # the native route reads it at every compilation too
        variables = {name: value for name, value in flags.runtime.items() if name not in os.environ}
        variables |= {} if self.core is None else {VISIBLE_VARIABLE: str(self.core)}
        if world := self.world:
            local = {"LOCAL_RANK": str(world.local.index(world.index)), "LOCAL_WORLD_SIZE": str(len(world.local))}
            variables |= local | {ROOT_VARIABLE: os.environ.get(ROOT_VARIABLE) or world.root}
        with environment(variables):
            yield
        if not _held:
            _held.append(self.core)


@contextmanager
def core_variables_preserved() -> Iterator[None]:
    """Undo the defaults that torch-xla's Neuron plug-in sets, which would pass for the user's variables."""
    with environment({name: os.environ.get(name) for name in (VISIBLE_VARIABLE, ROOT_VARIABLE)}):
        yield


def runtime_is_started() -> bool:
    return bool(_held)


def check_cores(cores: int, route: str) -> None:
    # On the native route, importing torch sets the variable to 2 if it is unset, so that value may not be the user's.
    harmless = {str(cores), *(["2"] if route == "native" and not _held else ())}
    if (given := os.environ.get(CORES_VARIABLE, str(cores))) not in harmless:
        raise DeviceError(
            f"logical_nc_config={cores}, but this process has {CORES_VARIABLE}={given}, which the Neuron runtime "
            f"follows. Start it with {CORES_VARIABLE}={cores}, or change the setting."
        )


def check_free(core: int | None, has_peers: bool) -> None:
    """Check that this process's runtime can still be given this core, and peers."""
    if _held and (has_peers or core not in (None, _held[0])):
        asked = "ranks that work together" if has_peers else f"core {core}, for pp_degree or device_ids,"
        raise DeviceError(
            f"A model with {asked} must start the Neuron runtime itself, but an earlier model has started this "
            "process's, and closing that doesn't stop it. Load this one in a new process."
        )


def visible_cores(devices: Devices, physical: int) -> list[int]:
    """The logical cores, each of `physical` physical ones, that this process may use. Device ids index them."""
    every = range(devices.count * CHIPS[devices.family].cores // physical)
    if not (text := os.environ.get(VISIBLE_VARIABLE, "").replace(" ", "")):
        return list(every)
    if not re.fullmatch(r"\d+(-\d+)?(,\d+(-\d+)?)*", text):
        raise ConfigError(f"{VISIBLE_VARIABLE}={text!r} can't be read. Give cores as in 0-3 or 0,2.")
    spans = [[int(end) for end in part.split("-")] for part in text.split(",")]
    return list(dict.fromkeys(core for span in spans for core in every[span[0] : span[-1] + 1]))


def world_size(config: ResolvedConfig, route: str) -> int:
    """The ranks that one runtime joins. The native route finds a peer only among those of one process group."""
    if route == "native" and (config.ranks_per_stage > 1 or has_efa()):
        return config.world_size
    return config.ranks_per_stage


def join_world(plan: ModelPlan, links: RankLinks, size: int) -> World:
    """Meet the others of a run of `size` ranks. The first chooses where its runtime will listen."""
    number, index = divmod(plan.rank, size)
    store = distributed.PrefixStore(f"neuron {number}", links.store)  # type: ignore[attr-defined]
    first = number * size
    local = range(max(links.local_ranks.start - first, 0), min(links.local_ranks.stop - first, size))
    if index == 0:
        store.set("root", _free_address("127.0.0.1" if len(local) == size else links.address))
    # Each waits for the first through its links. Unlike a wait for the store, that ends if a rank dies.
    signal, spans_stages = torch.zeros(1, 1, device="cpu"), size > plan.config.ranks_per_stage
    if spans_stages and links.before:
        links.before.receive(signal)
    if plan.config.ranks_per_stage > 1:
        links.stage.sum(signal)
    if spans_stages and links.after:
        links.after.send(signal)
    return World(index, size, local, store.get("root").decode(), store)


def _free_address(host: str) -> str:
    is_ipv6 = ":" in host
    with socket.create_server((host, 0), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET) as server:
        return f"{f'[{host}]' if is_ipv6 else host}:{server.getsockname()[1]}"
