"""One stage on one static shape, traced to torch's own ops and checked on the way."""

from collections.abc import Sequence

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
