"""No compiler: the portable ops, on the padded static shapes that a Neuron target gets."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..ops.collectives import group_tensor
from ..ops.graph import Graph, Operand, Weights
from ..ops.sampling import HostKernel
from .backend import Peers


class EagerBackend:
    name = "eager"
    static_shapes = True
    host_sampler: HostKernel | None = None

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.toolchain: dict[str, str] = {}
        self.compiled_files: dict[str, bytes] = {}
        self.built: list[str] = []

    def compile(self, graphs: Sequence[Graph]) -> None:
        """A graph's function runs as it is."""

    def bind(self, graph: Graph, weights: Weights) -> Callable[..., Any]:
        return partial(graph.function, weights)

    def group(self, peers: Peers) -> Tensor:
        return group_tensor(peers, self.device)

    def place(self, pieces: Iterable[Tensor], operand: Operand) -> Tensor:
        placed = torch.empty(operand.sizes, dtype=operand.dtype, device=self.device)
        for home, piece in zip(placed if operand.is_stack else [placed], pieces, strict=True):
            home.copy_(piece)
        return placed

    def restore(self, placed: Tensor, operand: Operand, rows: range) -> Tensor:
        return placed[rows.start : rows.stop].to("cpu", copy=True)
