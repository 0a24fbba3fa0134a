"""Compiling a graph with Inductor, once for all sizes. Inductor and Triton cache what they build themselves."""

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

from ...ops.graph import Graph, Operand
from ...ops.library import substituting
from .forms import forms

_EXAMPLE_TOKENS = 32  # Inductor shapes its kernels for the example, and token generation is where they count
_COMPILE_LOCK = threading.Lock()  # Inductor's settings are global
_OPTIONS = {
    "compile_threads": 1,  # a pool of processes takes longer to start than these few kernels to compile
    "shape_padding": False,  # it would copy weights at each call
    "triton.autotune_pointwise": False,  # timing these small kernels would only slow the first step
}


def with_kernels(graph: Graph, dtype: torch.dtype) -> Callable[..., Any]:
    """A graph's function with the kernels in place of its ops, uncompiled."""
    return partial(substituting, forms(dtype), graph.function)


def compile_graph(graph: Graph, dtype: torch.dtype, device: torch.device) -> Callable[..., Any]:
    """Compile a graph into a function of (*the weights' leaves, *inputs), which returns a sequence."""
    substituted = replace(graph, function=with_kernels(graph, dtype))
    with _COMPILE_LOCK, warnings.catch_warnings(), torch.inference_mode(False), torch.no_grad():
        warnings.simplefilter("ignore")  # torch's notes to itself, and its advice to use TF32
        program = _export(substituted, device)
        symbolic = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
        compiled = torch._inductor.compile(program.graph_module, symbolic, _OPTIONS)
    constants = [program.constants[spec.target] for spec in program.graph_signature.input_specs if spec.target]
    return partial(compiled, *constants)


class _Flat(torch.nn.Module):
    """A graph as a function of plain tensors: its weights, then its inputs."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.operands, self.function = graph.flatten()

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.function(*tensors)


def _export(graph: Graph, device: torch.device) -> ExportedProgram:
    """Export a graph with a symbol for each of its named sizes."""
    module = _Flat(graph)
    shapes = [operand.shape for operand in module.operands]
    names = sorted({size for shape in shapes for size in shape if isinstance(size, str)}, reverse=True)
    dims = {name: Dim(name, min=1) for name in names}
    sizes = {name: _EXAMPLE_TOKENS if name == "tokens" else 3 + index for index, name in enumerate(names)}

    def example(operand: Operand) -> Tensor:
        return torch.empty(operand.sized(sizes).sizes, dtype=operand.dtype, device=device)

    dynamic = tuple({axis: dims[size] for axis, size in enumerate(shape) if isinstance(size, str)} for shape in shapes)
    return torch.export.export(module, tuple(map(example, module.operands)), dynamic_shapes=(dynamic,))
