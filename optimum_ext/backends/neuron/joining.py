"""Joining traced graphs into one program, with as few nodes as its work allows: the compiler's time grows with them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from ...ops.graph import Operand
from .attention import newest
from .kernel_forms import CAST
from .kernels import laid_out
from .portability import UnportableError

aten = torch.ops.aten

_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.dim)  # noqa: SLF001
# These do nothing if their result has the shape and the dtype of their argument.
_RESIZES = (aten.view.default, aten.expand.default, aten.slice.Tensor, aten.alias.default, aten.detach.default)
_WRITE = aten.index_put_.default
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)


class Joiner:
    """Builds a program's graph.

    It computes nothing twice, so layers share their masks and indices, and it leaves out what changes nothing. Writes
    to the pools come last: every read sees a pool as it was before the step.
    """

    def __init__(self) -> None:
        self._graph, self._constants = fx.Graph(), torch.nn.Module()
        self._known: dict[str, fx.Node] = {}
        self._writes: dict[fx.Node, tuple[Any, ...]] = {}  # the arguments of each pool's index_put_
        self._laid_out: dict[tuple[fx.Node, ...], fx.Node] = {}
        self._device: fx.Node | None = None
        self._last_input: fx.Node | None = None

    def input(self, name: str, operand: Operand) -> fx.Node:
        self._last_input = node = self._graph.placeholder(name)
        node.meta["val"] = torch.empty(operand.sizes, dtype=operand.dtype, device="meta")
        return node

    def matrices_in(self, stored: fx.Node) -> list[fx.Node]:
        """The plain matrices, as views of a weight that is laid out for a kernel."""
        count = stored.meta["val"].shape[-2]
        matrices = self.apply(lambda stack: [stack.select(-2, index).mT for index in range(count)], stored)
        self._laid_out[tuple(matrices)] = stored
        return matrices

    def apply(self, function: Callable[..., Any], *arguments: fx.Node) -> Any:
        """Append a function of tensors, and return its results."""
        with torch.inference_mode(False), torch.no_grad():
            with FakeTensorMode():
                likes = (node.meta["val"] for node in arguments)
                examples = [torch.empty(like.shape, dtype=like.dtype, device="cpu") for like in likes]
            return self.inline(make_fx(lambda *tensors: function(*tensors), tracing_mode="fake")(*examples), arguments)

    def inline(self, module: fx.GraphModule, arguments: Sequence[fx.Node]) -> Any:
        """Append a module that was traced on the CPU, making its tensors on the device instead."""
        copies: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        # Where a layer changes a tensor in place, two that look alike may differ. The count of drops is only added to.
        changes = (node for node in module.graph.nodes if _mutates(node.target))
        is_pure = all(
            node.args[0].op == "placeholder" and (node.target is _WRITE or not node.meta["val"].is_floating_point())
            for node in changes
        )
        if not is_pure:
            self._known.clear()
        for node in module.graph.nodes:
            if node.op == "get_attr":
                setattr(self._constants, name := f"constant{len(self._graph.nodes)}", getattr(module, node.target))
                copies[node] = self._graph.call_method("to", (self._graph.get_attr(name), self._the_device()))
                copies[node].meta["val"] = getattr(module, node.target)
            elif node.op == "call_function":
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), copies.__getitem__)
                copies[node] = self._copy(node, args, dict(kwargs), is_pure)
        return fx.node.map_arg(module.graph.output_node().args[0], copies.__getitem__)

    def change_write(self, pool: fx.Node, change: Callable[[Tensor], Tensor]) -> None:
        """Have the pool get a function of the values that were written to it. `newest` has given them as they were."""
        _, indices, values = self._writes[pool]
        self._writes[pool] = pool, indices, self.apply(lambda written: [change(written)], values)[0]

    def finish(self, outputs: Sequence[fx.Node]) -> fx.GraphModule:
        for arguments in self._writes.values():
            self._graph.call_function(_WRITE, arguments).meta["val"] = arguments[0].meta["val"]
        self._graph.output(tuple(outputs))
        self._graph.eliminate_dead_code()
        if self._device is not None and self._device.users:
            # Just before its first use, where unpickling would move it. The native key depends on the order of nodes.
            next(node for node in self._graph.nodes if node in self._device.users).prepend(self._device)
        return fx.GraphModule(self._constants, self._graph)

    def _the_device(self) -> fx.Node:
        self._device = self._device or self._graph.call_function(getattr, (self._last_input, "device"))
        return self._device

    def _copy(self, node: fx.Node, args: Any, kwargs: dict[str, Any], is_pure: bool) -> Any:
        target, value = node.target, node.meta.get("val")
        if target is _WRITE and args[0].op == "placeholder":
            if self._writes.setdefault(args[0], args) is not args:
                raise UnportableError("a cache tensor is written twice in one step. Write it once")
            return args[0]
        if target is newest:  # a write drops its values' leading axes of 1
            return self._call(aten.view.default, (self._writes[args[0]][2],), {}, value, is_pure)
        if target is laid_out:
            return self._laid_out[tuple(args[0])]
        if target in _SPLITS:  # a split by a list of sizes is reported to lower wrongly
            return self._slices(args[0], args[2] if args[2:] else 0, value, is_pure)
        if target is operator.getitem and isinstance(args[0], list):
            return args[0][args[1]]
        if target is aten.lift_fresh_copy.default:
            target = aten.clone.default
        if "device" in kwargs:
            kwargs["device"] = self._the_device()
        return self._call(target, args, kwargs, value, is_pure)

    def _slices(self, whole: fx.Node, dimension: int, parts: Any, is_pure: bool) -> list[fx.Node]:
        slices, end = [], 0
        for part in parts:
            first, end = end, end + part.shape[dimension]
            slices.append(self._call(aten.slice.Tensor, (whole, dimension, first, end), {}, part, is_pure))
        return slices

    def _call(self, target: Any, args: Any, kwargs: dict[str, Any], value: Any, is_pure: bool) -> fx.Node:
        is_pure = is_pure and not _mutates(target)
        if is_pure:
            if target in _RESHAPES:
                target, args = aten.view.default, (_source_of(args[0], aten.view.default), list(value.shape))
            elif target is CAST and value.is_floating_point():  # undo a widening
                narrow = _source_of(args[0], target)
                if args[0].meta["val"].dtype == torch.float32 and narrow.meta["val"].dtype == value.dtype:
                    return narrow
            if same := _unchanged(target, args, value):
                return same
        key = repr((target, args, kwargs))
        if not is_pure or key not in self._known:
            node = self._graph.call_function(target, args, kwargs)
            node.meta["val"] = value
            if not is_pure:
                return node
            self._known[key] = node
        return self._known[key]


def _mutates(target: Any) -> bool:
    return getattr(getattr(target, "_schema", None), "is_mutable", False)


def _source_of(node: Any, op: Any) -> Any:
    return node.args[0] if node.target is op else node


def _unchanged(target: Any, args: Any, value: Tensor) -> fx.Node | None:
    """The argument that a call would give back as it is, if any."""
    if target is aten.cat.default:
        sources = [part for part in args[0] if part.meta["val"].numel()]
    elif target is aten.mul.Tensor:
        sources = args[:1] if not isinstance(args[1], fx.Node) and args[1] == 1 else []
    elif target is aten.constant_pad_nd.default:
        sources = [] if any(args[1]) else args[:1]
    else:
        sources = args[:1] if target in _RESIZES else []
    if len(sources) != 1 or ((like := sources[0].meta["val"]).shape, like.dtype) != (value.shape, value.dtype):
        return None
    return sources[0] if target.is_view or like.is_contiguous() else None  # or a later view might need the copy
