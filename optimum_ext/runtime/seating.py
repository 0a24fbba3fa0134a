"""Starting a rank's programs on its Neuron core, together with the other ranks of its pipeline stage."""

import socket
from collections.abc import Sequence

import torch
from torch import Tensor, distributed

from ..backends.neuron.backend import NeuronBackend
from ..backends.neuron.seats import Seat, World
from ..backends.neuron.session import Session
from ..export.neuron import core_of
from ..export.plan import Plan
from ..parallel.links import Links
from ..parallel.pulse import PATIENT


def start_session(plan: Plan, backend: NeuronBackend, weights: Sequence[Tensor], links: Links | None) -> Session:
    if links is None:
        return backend.start(weights, Seat(core_of(plan)))
    seat = Seat(core_of(plan), _meet(links) if links.place.width > 1 else None)
    with links.pulse.during(PATIENT):
        return backend.start(weights, seat)


def _meet(links: Links) -> World:
    """The stage's first rank chooses where its runtime will listen."""
    place, meeting = links.place, links.meeting
    store = distributed.PrefixStore(f"neuron {place.stage}", meeting.store)  # type: ignore[attr-defined]
    first = place.rank - place.index
    local = range(max(meeting.neighbours.start - first, 0), min(meeting.neighbours.stop - first, place.width))
    if place.index == 0:
        store.set("root", _free_address("127.0.0.1" if len(local) == place.width else meeting.address))
    links.stage.sum(torch.zeros(1, 1, device="cpu"))  # unlike a wait for the store, this ends if a rank dies
    return World(place.index, place.width, local, store.get("root").decode(), store)


def _free_address(host: str) -> str:
    is_ipv6 = ":" in host
    with socket.create_server((host, 0), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET) as server:
        return f"{f'[{host}]' if is_ipv6 else host}:{server.getsockname()[1]}"
