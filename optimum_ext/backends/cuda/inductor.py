"""Compiling a graph with Inductor, once for all sizes. Inductor and Triton keep what they build in their own caches."""

import threading
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch._inductor
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from ...ops.graph import Graph, Operand
from ...ops.library import substituting
from .forms import forms

_EXAMPLE_TOKENS = 32  # Inductor shapes its kernels for the example, and token generation is where they count
_OPTIONS = {
    "compile_threads": 1,  # a pool of processes takes longer to start than these few kernels to compile
    "shape_padding": False,  # it would copy weights at each call
    "triton.autotune_pointwise": False,  # timing these small kernels would only slow the first step
}


def with_kernels(graph: Graph, dtype: torch.dtype) -> Callable[..., Any]:
    """Its function, uncompiled."""
    return partial(substituting, forms(dtype), graph.function)


def compile_graph(graph: Graph, dtype: torch.dtype, device: torch.device) -> Callable[..., Any]:
    """(*the weights' leaves, *inputs) -> a sequence"""
    held = replace(
        graph, function=with_kernels(graph, dtype), weights=tree_map(lambda own: own.portable, graph.weights)
    )
    with ONE_AT_A_TIME, warnings.catch_warnings(), torch.inference_mode(False), torch.no_grad():
        warnings.simplefilter("ignore")  # torch's notes to itself, and its advice to use TF32
        program, _ = export_graph(held, device, _EXAMPLE_TOKENS)
        symbolic = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
        compiled = torch._inductor.compile(program.graph_module, symbolic, _OPTIONS)
    constants = [program.constants[own.target] for own in program.graph_signature.input_specs if own.target]
    return partial(compiled, *constants)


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
