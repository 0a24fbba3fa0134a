"""No compiler: the portable ops, on the padded static shapes that a Neuron target gets."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ..ops.collectives import group_tensor
from ..ops.graph import Graph, Operand, Weights
from ..ops.library import substituting
from ..ops.sampling import HostKernel
from ..quantization.matrix import Matrix
from . import long_attention
from .backend import Peers
from .builds import Builds


class EagerBackend:
    name = "eager"
    static_shapes = True
    host_sampler: HostKernel | None = None

    def __init__(self, device: str) -> None:
        self.device = torch.empty(0, device=device).device  # with its index, since each thread has a current GPU
        self.builds: Builds | None = None
        self.built: list[str] = []

    def compile(self, graphs: Sequence[Graph]) -> None:
        """A graph's function runs as it is."""

    def bind(self, graph: Graph, weights: Weights) -> Callable[..., Any]:
        run, last_axes = partial(graph.function, weights), [operand.shape[-1] for operand in graph.inputs]
        if "table_width" not in last_axes:  # it doesn't attend
            return run
        page_table = last_axes.index("table_width")

        def run_block(hidden: Tensor, kv: Tensor, *rest: Tensor) -> Any:
            inputs = (hidden, kv, *rest)
            if long_attention.is_long(kv, inputs[page_table]):
                return substituting(long_attention.FORMS, run, *inputs)
            return run(*inputs)

        return run_block

    def group(self, peers: Peers) -> Tensor:
        return group_tensor(peers, self.device)

    def place(self, pieces: Iterable[Matrix], operand: Operand) -> Matrix:
        placed = tree_map(lambda own: torch.empty(own.sizes, dtype=own.dtype, device=self.device), operand.portable)
        for index, piece in enumerate(pieces):
            for home, part in zip(
                tree_leaves(placed[index] if operand.is_stack else placed), tree_leaves(piece), strict=True
            ):
                home.copy_(part)
        return placed

    def restore(self, placed: Matrix, operand: Operand, rows: range) -> Matrix:
        return tree_map(lambda part: part[rows.start : rows.stop].to("cpu", copy=True), placed)
