"""Starting a rank's programs on its Neuron core, together with the other ranks of its pipeline stage."""

import socket
from collections.abc import Sequence

import torch
from torch import Tensor, distributed

from ..backends.backend import RankLinks
from ..backends.neuron.backend import NeuronBackend
from ..backends.neuron.checks import core_of
from ..backends.neuron.cores import CoreAssignment, World
from ..backends.neuron.session import Session
from ..plan.plan import Plan


def start_session(plan: Plan, backend: NeuronBackend, weights: Sequence[Tensor], links: RankLinks | None) -> Session:
    if links is None:
        return backend.start(weights, CoreAssignment(core_of(plan)))
    assignment = CoreAssignment(core_of(plan), _meet(plan, links) if plan.place.width > 1 else None)
    with links.without_timeout():
        return backend.start(weights, assignment)


def _meet(plan: Plan, links: RankLinks) -> World:
    """The stage's first rank chooses where its runtime will listen."""
    place = plan.place
    store = distributed.PrefixStore(f"neuron {place.stage}", links.store)  # type: ignore[attr-defined]
    first = place.rank - place.index
    local = range(max(links.local_ranks.start - first, 0), min(links.local_ranks.stop - first, place.width))
    if place.index == 0:
        store.set("root", _free_address("127.0.0.1" if len(local) == place.width else links.address))
    links.stage.sum(torch.zeros(1, 1, device="cpu"))  # unlike a wait for the store, this ends if a rank dies
    return World(place.index, place.width, local, store.get("root").decode(), store)


def _free_address(host: str) -> str:
    is_ipv6 = ":" in host
    with socket.create_server((host, 0), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET) as server:
        return f"{f'[{host}]' if is_ipv6 else host}:{server.getsockname()[1]}"
