"""Tracing a graph for any value of each named size. Importing this takes seconds, so only compiling does."""

import threading

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..ops.graph import Graph, Operand

ONE_AT_A_TIME = threading.Lock()  # Inductor's settings are the whole process's


class _Flat(torch.nn.Module):
    """A graph as a function of plain tensors: its weights, then its inputs."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.function = graph.function
        self.operands, self.structure = tree_flatten((graph.weights, *graph.inputs))

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.function(*tree_unflatten(tensors, self.structure))


def export_graph(graph: Graph, device: torch.device, tokens: int) -> tuple[ExportedProgram, tuple[Tensor, ...]]:
    """With the example that it was traced on, which has so many tokens."""
    module = _Flat(graph)
    shapes = [operand.shape for operand in module.operands]
    names = sorted({size for shape in shapes for size in shape if isinstance(size, str)}, reverse=True)
    dims = {name: Dim(name, min=1) for name in names}
    sizes = {name: tokens if name == "tokens" else 3 + index for index, name in enumerate(names)}

    def example(operand: Operand) -> Tensor:
        return torch.empty(operand.sized(sizes).sizes, dtype=operand.dtype, device=device)

    dynamic = tuple({axis: dims[size] for axis, size in enumerate(shape) if isinstance(size, str)} for shape in shapes)
    examples = tuple(map(example, module.operands))
    return torch.export.export(module, examples, dynamic_shapes=(dynamic,)), examples
