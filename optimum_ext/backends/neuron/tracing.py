"""Tracing a graph on one static shape into torch's ops, under Neuron's rules, and editing what was traced."""

import shutil
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten_with_path, tree_leaves, tree_map

from ... import ops
from ...ops.graph import Graph, Operand
from ...ops.library import PORTABLE, substituting
from . import collectives, experts, kernels, products
from .attention import Attention, newest
from .kernel_forms import KernelForms, Use
from .portability import OpRules, check_boundary
from .programs import Program

COUNTING = ("every_token", "local_tokens")  # the inputs that hold 0, 1, 2, ...


class TraceOptions(NamedTuple):
    dtype: torch.dtype  # the model's
    cores: int  # physical ones in a logical one
    kernels: tuple[str, ...]  # those of the SDK's that may be used


class Traced(NamedTuple):
    module: fx.GraphModule  # of (*the weights' leaves, *inputs)
    uses: list[Use]
    declined: dict[str, str]  # why each kernel that could have been used wasn't


def trace(graph: Graph, inputs: Sequence[tuple[str, Operand]], program: Program, options: TraceOptions) -> Traced:
    """Trace a graph on these named inputs. Weights take no memory while it is traced."""
    operands, function = replace(graph, inputs=tuple(operand for _, operand in inputs)).flatten()
    paths = tree_flatten_with_path(tree_map(lambda weight: tree_leaves(weight.portable), graph.weights))[0]
    names = [".".join(str(getattr(key, "key", "")) for key in path[:-1]) for path, _ in paths]
    names += [name for name, _ in inputs]
    attention = Attention(options.dtype, program.is_fresh)
    bodies = PORTABLE | collectives.FORMS | products.FORMS | experts.FORMS
    bodies |= {ops.paged_attention: attention.paged, ops.partial_attention: attention.partial}
    bodies[ops.lookahead_attention] = attention.lookahead
    forms = KernelForms(options.kernels, options.cores, program, attention, bodies)

    def run(*tensors: Tensor) -> list[Tensor]:
        forms.names |= zip(map(id, tensors), names, strict=True)
        with OpRules([*kernels.OPS, *collectives.COLLECTIVES], [newest, kernels.laid_out]):
            results = substituting(bodies | forms.bodies | _keeping_all(forms.names), function, *tensors)
        check_boundary("output", results)
        return tree_leaves(results)

    with torch.inference_mode(False), torch.no_grad():  # or composite ops would reach the rules whole
        with FakeTensorMode(allow_non_fake_inputs=True):
            examples = [torch.empty(operand.sizes, dtype=operand.dtype, device="cpu") for operand in operands]
        check_boundary("input", examples[len(operands) - len(inputs) :])
        module = make_fx(run, tracing_mode="fake")(*examples)
        forms.fuse_residuals(module.graph)
    return Traced(module, forms.uses, forms.declined)


def _keeping_all(names: Mapping[int, str]) -> dict[Any, Any]:
    """Bodies that see when a block selects all of its tokens in order, as all but the last do, and skip that gather."""

    def counts_to(index: Tensor, length: Any) -> bool:
        return names.get(id(index)) in COUNTING and len(index) == length

    def clamp(x: Tensor, *bounds: Any, **named: Any) -> Tensor:
        is_idle = [type(bound) for bound in bounds] == [int, int] and bounds[0] == 0 and counts_to(x, bounds[1] + 1)
        return x if is_idle else x.clamp(*bounds, **named)

    def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
        return x if counts_to(index, x.shape[dim]) else x.index_select(dim, index)

    return {Tensor.clamp: clamp, Tensor.index_select: index_select}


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
