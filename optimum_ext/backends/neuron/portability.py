"""The rules that a graph must keep for Neuron. docs/neuron.md gives their sources."""

import math
import traceback
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import core_aten_decompositions
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ...ops import library

aten = torch.ops.aten

LARGEST_TOP_K = 1024
_MOST_FOLDED = 1 << 24  # elements of a value that is worked out for `check_values`
_MASKING = -1e4  # a score this low has been masked
_NOT_AT_FAULT = (str(Path(torch.__file__).parent), str(Path(__file__).parent), library.__file__)

_SUMMING_SCATTERS = ("index_add", "scatter_add", "scatter_reduce")
_SCATTERS = ("index_put", "index_copy", "index_fill", "scatter", *_SUMMING_SCATTERS)
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "mv", "dot")
_SOFTMAXES = ("softmax", "log_softmax", "safe_softmax")
_KEEPS_A_MASK = ("where", "masked_fill", "add", "sub", "mul", "div", "to_copy", "clone")
_INSTEAD = {
    "sort": "Use topk",
    "cumsum": "Use a product with a triangular matrix",
    "argmax": "Use topk, or compare with amax",
    "argmin": "Use topk, or compare with amin",
    "max.dim": "Use amax, and topk for the index",
    "min.dim": "Use amin, and topk for the index",
    "grouped_mm": "Use a product for each group",
}


class UnportableError(Exception):
    """A graph breaks one of Neuron's rules. The message begins with the op or the operand at fault."""


class OpRules(TorchDispatchMode):
    """Checks each op before it runs, so that one whose result depends on data is named rather than failing."""

    def __init__(self, opaque: Iterable[Any], markers: Iterable[Any] = ()) -> None:
        """`opaque` are the ops that a route has a kernel or a collective for. `markers` never reach a program."""
        super().__init__()
        self._opaque, self._markers = set(opaque), set(markers)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op in self._markers:
            return op(*args, **kwargs)
        if problem := _opaque_problem(args) if op in self._opaque else _problem(op, args, kwargs):
            raise UnportableError(f"{op}{_origin()} {problem}")
        result = op(*args, **kwargs)
        for tensor in tree_leaves((args, result)):
            if isinstance(tensor, Tensor) and (tensor.dtype == torch.float64 or tensor.is_complex()):
                raise UnportableError(f"{op}{_origin()} works in {tensor.dtype}, which Neuron doesn't have")
        return result


def _opaque_problem(args: Sequence[Any]) -> str | None:
    return None if args[0].is_floating_point() else f"works on {args[0].dtype}, but Neuron does that on floats only"


def _problem(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    name, leaves = _name(op), tree_leaves((args, kwargs))
    if op.namespace not in ("aten", "prim"):
        return "is not one of torch's own ops, so the Neuron compiler has no lowering for it"
    if torch.Tag.data_dependent_output in op.tags:
        return "reads a value on the host, as .item() or an `if` on a tensor does. Use torch.where"
    if name in ("index", "index_put"):
        if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]):
            return "indexes with booleans, so a shape depends on data. Use torch.where"
    elif torch.Tag.dynamic_output_shape in op.tags:
        return "gives a shape that depends on data. Use a mask of a fixed shape"
    if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name:
        return "draws random numbers. Take the noise as an input"
    if advice := _INSTEAD.get(name) or _INSTEAD.get(op.__name__):
        return f"is not for Neuron. {advice}"
    if name == "topk" and args[1] > LARGEST_TOP_K:
        return f"has k={args[1]:,}, but on Neuron k is at most {LARGEST_TOP_K:,}"
    sums = name in _SUMMING_SCATTERS or "reduce" in kwargs or (name == "index_put" and any(args[3:]))
    if (sums or name in ("topk", *_PRODUCTS)) and not args[0].is_floating_point():
        return f"works on {args[0].dtype}, but Neuron does that on floats only"
    if any(isinstance(value, float) and not math.isfinite(value) for value in leaves):
        return "takes a value that isn't finite. Mask with one such as -1e30"
    return None if _is_core(op) else "is outside torch's core set of ops, which is what compilers lower"


@cache
def _is_core(op: Any) -> bool:
    """Whether an op is in torch's core set, or decomposes into it. An in-place op counts as its plain form."""
    plain = getattr(aten, op.overloadpacket.__name__.removesuffix("_"), op.overloadpacket)
    # An older torch has forms for named dimensions, which decompose only into the op itself.
    forms = [getattr(plain, name) for name in plain.overloads() if "name" not in name.lower()]
    tags, decomposed = {torch.Tag.core, torch.Tag.pointwise}, core_aten_decompositions()
    return op.namespace == "prim" or any(form.is_view or tags & set(form.tags) or form in decomposed for form in forms)


def _name(op: Any) -> str:
    return getattr(getattr(op, "overloadpacket", op), "__name__", "").strip("_")


def _origin() -> str:
    frame = next(frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(_NOT_AT_FAULT))
    return f" ({Path(frame.filename).name}:{frame.lineno})"


def check_boundary(role: str, tensors: Any) -> None:
    for index, tensor in enumerate(tree_leaves(tensors)):
        if tensor.dtype in (torch.int64, torch.float64):
            raise UnportableError(f"{role} {index} is {tensor.dtype}, but inputs, outputs and state have 32 bits or 16")


def check_values(module: fx.GraphModule, inputs: Sequence[Tensor | None]) -> None:
    """Work out what follows from the inputs that are given, which is most indices and masks, and check those."""
    known: dict[fx.Node, Any] = {}
    given = iter(inputs)
    for node in module.graph.nodes:
        if node.op == "placeholder":
            if (value := next(given)) is not None:
                known[node] = value.clone()
        elif node.op == "get_attr":
            known[node] = constant = getattr(module, node.target)
            if not constant.isfinite().all():
                raise UnportableError("a constant tensor holds a value that isn't finite. Mask with one such as -1e30")
        elif node.op == "call_function":
            _check_indices(node, known)
            if _name(node.target) in _SOFTMAXES:
                _check_mask(node, known)
            size = sum(result.numel() for result in tree_leaves(node.meta.get("val")) if isinstance(result, Tensor))
            is_known = all(source in known for source in node.all_input_nodes)
            if size <= _MOST_FOLDED and is_known and getattr(node.target, "namespace", None) != "optimum_ext":
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
                known[node] = value = node.target(*args, **kwargs)
                if isinstance(value, Tensor) and value.is_floating_point() and not value.isfinite().all():
                    raise UnportableError(f"{node.target} gives a value that isn't finite in {value.dtype}")


def _check_indices(node: Any, known: dict[fx.Node, Any]) -> None:
    name = _name(node.target)
    if name in ("index", "index_put"):
        indices = list(enumerate(node.args[1]))
    elif name in ("gather", "index_select", *_SCATTERS):
        indices = [node.args[1:3]]
    else:
        indices = {"embedding": [(0, *node.args[1:2])], "take": [(None, *node.args[1:2])]}.get(name, [])
    for dimension, index in indices:
        source = node.args[0].meta["val"]
        size = source.numel() if dimension is None else source.shape[dimension]
        if index in known and len(outside := known[index][(known[index] < 0) | (known[index] >= size)]):
            raise UnportableError(
                f"{node.target} reaches index {int(outside[0])} of {size}. Clamp it, even where its result is masked"
            )


def _check_mask(node: Any, known: dict[fx.Node, Any]) -> None:
    @cache
    def masked(source: Any) -> Tensor:
        """A node's value, as if every score that isn't known were 0."""
        if source in known:
            return known[source]
        like = source.meta["val"]
        if like.is_floating_point() and source.op == "call_function" and _name(source.target) in _KEEPS_A_MASK:
            inputs = source.all_input_nodes
            if all(operand in known or operand.meta["val"].is_floating_point() for operand in inputs):
                args, kwargs = fx.node.map_arg((source.args, source.kwargs), masked)
                return source.target(*args, **kwargs)
        return torch.zeros((1,) * like.dim(), dtype=like.dtype, device="cpu")

    if (masked(node.args[0]) <= _MASKING).all(node.args[1]).any():
        raise UnportableError(f"{node.target} gets a row that is all masked. Leave each row something to see")
