"""Tracing a graph on one static shape into torch's ops, under Neuron's rules, and editing what was traced."""

import shutil
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from ... import ops
from ...ops.graph import Graph, Operand
from ...ops.library import PORTABLE, substituting
from .portability import OpRules, check_boundary
from .sdk_ops import BODIES, COLLECTIVES, causal_attention, through_kernel

aten = torch.ops.aten


def trace(graph: Graph, inputs: Sequence[Operand], with_kernel: bool) -> fx.GraphModule:
    """Trace a graph into a module of (*the weights' leaves, *inputs). Weights take no memory while it is traced."""
    operands, function = replace(graph, inputs=tuple(inputs)).flatten()
    bodies = PORTABLE | BODIES | ({ops.paged_attention: through_kernel} if with_kernel else {})

    def run(*tensors: Tensor) -> list[Tensor]:
        with OpRules([causal_attention, *COLLECTIVES]):
            results = substituting(bodies, function, *tensors)
        check_boundary("output", results)
        return tree_leaves(results)

    with torch.inference_mode(False), torch.no_grad():  # or composite ops would reach the rules whole
        with FakeTensorMode(allow_non_fake_inputs=True):
            examples = [torch.empty(operand.sizes, dtype=operand.dtype, device="cpu") for operand in operands]
        check_boundary("input", examples[len(operands) - len(inputs) :])
        return make_fx(run, tracing_mode="fake")(*examples)


def inline(
    graph: fx.Graph, constants: torch.nn.Module, stage: fx.GraphModule, arguments: list[fx.Node], device: fx.Node
) -> Any:
    """Append a module that was traced on the CPU, making its tensors on `device` instead, and return its results."""
    copies = dict(zip(stage.graph.find_nodes(op="placeholder"), arguments, strict=True))
    for node in stage.graph.nodes:
        if node.op == "get_attr":
            setattr(constants, name := f"constant{len(graph.nodes)}", getattr(stage, node.target))
            copies[node] = graph.call_method("to", (graph.get_attr(name), device))
        elif node.op == "call_function":
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
            target = aten.clone.default if node.target is aten.lift_fresh_copy.default else node.target
            if "device" in kwargs:
                kwargs = {**kwargs, "device": device}
            copies[node] = graph.call_function(target, args, kwargs)
    return fx.node.map_arg(stage.graph.output_node().args[0], copies.__getitem__)


def substitute(module: fx.GraphModule, functions: Mapping[Any, Any]) -> fx.GraphModule:
    """Have the graph call these functions in place of those ops."""
    for op, function in functions.items():
        for node in module.graph.find_nodes(op="call_function", target=op):
            with module.graph.inserting_before(node):
                node.replace_all_uses_with(module.graph.call_function(function, node.args, node.kwargs))
            module.graph.erase_node(node)
    module.recompile()
    return module


def strip_source_locations(path: Path) -> None:
    """Remove a TorchScript file's debug records, which hold local paths. torch loads it without them."""
    if not zipfile.is_zipfile(path):
        return
    stripped = path.with_suffix(".stripped")
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(stripped, "w") as new:
        for entry in old.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                with old.open(entry) as source, new.open(entry, "w") as target:
                    shutil.copyfileobj(source, target)
    stripped.replace(path)
