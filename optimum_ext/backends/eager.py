"""No compiler: the portable ops, on the padded static shapes that a Neuron target gets."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..ops.graph import Graph, Operand, Weights


class EagerBackend:
    name = "eager"
    static_shapes = True

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.toolchain: dict[str, str] = {}
        self.compiled_files: dict[str, bytes] = {}
        self.built: list[str] = []

    def compile(self, graphs: Sequence[Graph]) -> None:
        """A graph's function runs as it is."""

    def bind(self, graph: Graph, weights: Weights) -> Callable[..., Tensor]:
        return partial(graph.function, weights)

    def place(self, tensor: Tensor, operand: Operand) -> Tensor:
        return tensor.to(self.device, copy=True)

    def restore(self, placed: Tensor, operand: Operand, rows: range) -> Tensor:
        return placed[rows.start : rows.stop].to("cpu", copy=True)
