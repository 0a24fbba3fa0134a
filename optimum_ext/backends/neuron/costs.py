"""What a traced program asks of a core: its nodes, its arithmetic and the bytes that it moves."""

import math
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from ...configs.target import Chip
from . import kernels

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.mv.default, aten.addmm.default, aten.baddbmm.default)
_GATHERS = (aten.index_select.default, aten.index.Tensor, aten.gather.default)
_FLOAT32_SLOWDOWN = 4  # of the tensor engine, on every chip


class Costs(NamedTuple):
    nodes: int
    flops: int  # of the matrix products, at two a multiply-add
    float32_flops: int  # those among them that are in float32
    bytes: int

    def seconds(self, chip: Chip, cores: int) -> float:
        """The time on so many physical cores, if arithmetic and memory traffic overlap fully."""
        flops = self.flops + (_FLOAT32_SLOWDOWN - 1) * self.float32_flops
        return max(flops / chip.flops, self.bytes / chip.bandwidth) * chip.cores / cores


def costs_of(module: fx.GraphModule, resident: int, own_memory: int) -> Costs:
    """Count a program whose first `resident` inputs are its weights and its pools.

    Its bytes are what it reads of those and writes to them. An intermediate of more than `own_memory` bytes counts
    too, once written and once read, although the compiler may fuse some of those away.
    """
    in_memory, moved, flops = set(module.graph.find_nodes(op="placeholder")[:resident]), 0, {True: 0, False: 0}
    for node in module.graph.nodes:
        if node.op != "call_function" or node.target is getattr:
            continue
        if getattr(node.target, "is_view", False):
            in_memory |= {node} if node.args[0] in in_memory else set()
        elif node.target is aten.index_put_.default:
            moved += _size(node.args[2])
        else:
            moved += sum(_read(node, source) for source in node.all_input_nodes if source in in_memory)
            moved += 2 * _size(node) if _size(node) > own_memory and hasattr(node.target, "tags") else 0
            if node.target in (*_PRODUCTS, *kernels.OPS):
                flops[node.meta["val"].dtype == torch.float32] += 2 * _multiply_adds(node)
    return Costs(len(module.graph.nodes), sum(flops.values()), flops[True], moved)


def _size(node: Any) -> int:
    return sum(tensor.numel() * tensor.dtype.itemsize for tensor in tree_leaves(node.meta["val"]))


def _shapes(node: Any) -> dict[str, Any]:
    """The shapes of a call's tensors, by the names of its op's arguments."""
    named = zip(node.target._schema.arguments, node.args, strict=False)
    return {argument.name: value.meta["val"].shape for argument, value in named if isinstance(value, fx.Node)}


def _read(node: fx.Node, source: fx.Node) -> int:
    """The bytes that a node reads of a weight or a pool."""
    if node.target in _GATHERS:
        return _size(node)
    if indices := {kernels.decode_attention: "table", kernels.experts: "which"}.get(node.target):
        return _size(source) // len(source.meta["val"]) * math.prod(_shapes(node)[indices])
    return _size(source)


def _multiply_adds(node: Any) -> int:
    if node.target in _PRODUCTS:
        return node.meta["val"].numel() * node.args[-2].meta["val"].shape[-1]
    shapes = _shapes(node)
    if node.target is kernels.prompt_attention:  # it skips the keys after each query
        earlier = shapes["old_keys"][1] if "old_keys" in shapes else 0
        return math.prod(shapes["queries"]) * (shapes["keys"][1] + 2 * earlier)
    if node.target is kernels.decode_attention:
        return 2 * math.prod(shapes["queries"]) * shapes["is_visible"][1]
    if node.target is kernels.experts:
        return math.prod(shapes["which"]) * sum(math.prod(shapes[name][1:]) for name in ("gate_up", "down"))
    return shapes["x"][0] * sum(math.prod(shapes[name]) for name in ("matrix", "gate", "up", "down") if name in shapes)
