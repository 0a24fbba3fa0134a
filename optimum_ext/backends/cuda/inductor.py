"""Compiling a graph with Inductor, once for all sizes. Inductor and Triton keep what they build in their own caches."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch._inductor
from torch.utils._pytree import tree_map

from ...ops.graph import Graph
from ...ops.library import substituting
from ..tracing import ONE_AT_A_TIME, export_graph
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
