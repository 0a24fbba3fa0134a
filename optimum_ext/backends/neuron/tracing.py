"""One stage on one static shape, traced to torch's own ops and checked on the way."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from ... import ops
from ...ops.graph import Graph, Operand
from ...ops.library import PORTABLE, substituting
from .attention import causal_attention, through_kernel
from .collectives import BODIES, COLLECTIVES
from .portability import OpRules, check_boundary


def trace(graph: Graph, inputs: Sequence[Operand], with_kernel: bool) -> fx.GraphModule:
    """(*the weights' leaves, *inputs) -> a list. It holds no weights, and tracing it takes no memory for them."""
    weights, layout = tree_flatten(tree_map(lambda weight: weight.portable, graph.weights))
    bodies = PORTABLE | BODIES | ({ops.paged_attention: through_kernel} if with_kernel else {})

    def run(*tensors: Tensor) -> list[Tensor]:
        with OpRules([causal_attention, *COLLECTIVES]):
            own = tree_unflatten(tensors[: len(weights)], layout)
            results = substituting(bodies, graph.function, own, *tensors[len(weights) :])
        check_boundary("output", results)
        return tree_leaves(results)

    with torch.inference_mode(False), torch.no_grad():  # or composite ops would reach the rules whole
        with FakeTensorMode(allow_non_fake_inputs=True):
            examples = [torch.empty(own.sizes, dtype=own.dtype, device="cpu") for own in (*weights, *inputs)]
        check_boundary("input", examples[len(weights) :])
        return make_fx(run, tracing_mode="fake")(*examples)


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
