"""Putting one traced graph into another, and a route's functions into a graph."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

aten = torch.ops.aten


def inline(
    graph: fx.Graph, constants: torch.nn.Module, stage: fx.GraphModule, arguments: list[fx.Node], device: fx.Node
) -> Any:
    """Append a stage, which was traced on the CPU, so that it makes its tensors on `device`. Returns its results."""
    copies = dict(zip(stage.graph.find_nodes(op="placeholder"), arguments, strict=True))
    for node in stage.graph.nodes:
        if node.op == "get_attr":
            setattr(constants, name := f"constant{len(graph.nodes)}", getattr(stage, node.target))
            copies[node] = graph.call_method("to", (graph.get_attr(name), device))
        elif node.op == "call_function":
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
            target = aten.clone.default if node.target is aten.lift_fresh_copy.default else node.target
            copies[node] = graph.call_function(
                target, args, {**kwargs, **({"device": device} if "device" in kwargs else {})}
            )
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
