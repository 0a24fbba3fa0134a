"""Lowering: how each of torch's ops becomes calls of our kernels.

A rule takes the recorder, the op's result on the example, and the op's arguments. It raises NoKernelError for a case
that it doesn't cover, and the op then calls back into torch.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .program import KERNEL_DTYPES


class Emitter(Protocol):
    def new(self, sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Make a tensor in a new buffer."""

    def contiguous(self, tensor: Tensor) -> Tensor: ...

    def emit(self, kernel: str, *values: Any) -> None: ...


class NoKernelError(Exception):
    """No kernel covers an op with these arguments."""


Rule = Callable[..., Any]

_RULES: dict[str, Rule] = {}


def lower(to: Emitter, op: Any, result: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    is_in_place = op._schema.is_mutable and op._opname not in _RULES
    name = op._opname.removesuffix("_") if is_in_place else op._opname
    _require(name in _RULES and not any(formal.is_out for formal in op._schema.arguments))
    _require(all(tensor.dtype in KERNEL_DTYPES for tensor in tensors_in((args, kwargs, result))))
    if is_in_place:
        _RULES[name](to, changed := _like(to, result), *args, **kwargs)
        _map(to, "copy", result, changed)
    else:
        _RULES[name](to, result, *args, **kwargs)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple | dict):
        return [
            tensor for part in (value.values() if isinstance(value, dict) else value) for tensor in tensors_in(part)
        ]
    return [value] if isinstance(value, Tensor) else []


def _require(holds: bool) -> None:
    if not holds:
        raise NoKernelError


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _like(to: Emitter, out: Tensor) -> Tensor:
    return to.new(out.shape, out.dtype)


def _map(to: Emitter, kernel: str, out: Tensor, *inputs: Any) -> Tensor:
    """Emit an elementwise kernel. Its inputs are broadcast, and all operands lose their inner axes of size 1."""
    if out.numel():
        inner = tuple(range(1, out.dim()))
        to.emit(kernel, *(x.expand(out.shape).squeeze(inner) if isinstance(x, Tensor) else x for x in (*inputs, out)))
    return out


def _elementwise(kernel: str, inputs: Callable[..., Sequence[Any]] = lambda *args: args) -> Rule:
    """A rule that emits one kernel, whose `inputs` are a function of the op's arguments."""
    return lambda to, out, *args, **kwargs: _map(to, kernel, out, *inputs(*args, **kwargs))


_SAME = ("mul", "abs", "maximum", "minimum", "where", "sqrt", "rsqrt", "exp", "log", "log1p", "cos", "sin", "erf")
_RULES |= {name: _elementwise(name) for name in (*_SAME, "tanh", "sigmoid", "silu", "mish", "hardswish")}
_RULES |= {
    "neg": _elementwise("mul", lambda x: (x, -1)),
    "reciprocal": _elementwise("div", lambda x: (1.0, x)),
    "relu": _elementwise("maximum", lambda x: (x, 0)),
    "leaky_relu": _elementwise("leaky_relu", lambda x, slope=0.01: (x, slope)),
    "logical_not": _elementwise("eq", lambda x: (x, 0)),
    **dict.fromkeys(("clone", "_to_copy", "lift_fresh"), _elementwise("copy", lambda x, **_: (x,))),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero_"), _elementwise("copy", lambda *_, **__: (0,))),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), _elementwise("copy", lambda *_, **__: (1,))),
    **dict.fromkeys(("full", "full_like", "new_full"), _elementwise("copy", lambda *args, **_: args[-1:])),
    **dict.fromkeys(("scalar_tensor", "fill_"), _elementwise("copy", lambda *args, **_: args[-1:])),
    "copy_": _elementwise("copy", lambda _, source, *__: (source,)),
}


def _comparison(kernel: str, is_swapped: bool = False) -> Rule:
    def rule(to: Emitter, out: Tensor, a: Tensor, b: Any) -> None:
        _require(torch.result_type(a, b) not in (torch.bfloat16, torch.float16))  # torch would round b first
        _map(to, kernel, out, *((b, a) if is_swapped else (a, b)))

    return rule


_RULES |= {name: _comparison(name) for name in ("eq", "ne", "lt", "le")}
_RULES |= {"gt": _comparison("lt", is_swapped=True), "ge": _comparison("le", is_swapped=True)}


def _on_integers(kernel: str, dtypes: Sequence[torch.dtype] = (torch.int32, torch.int64)) -> Rule:
    def rule(to: Emitter, out: Tensor, *inputs: Any) -> None:
        _require(out.dtype in dtypes)
        _map(to, kernel, out, *inputs)

    return rule


_RULES |= {
    "remainder": _on_integers("remainder"),
    "floor_divide": _on_integers("div_floor"),
    "bitwise_and": _on_integers("minimum", [torch.bool]),
    "bitwise_or": _on_integers("maximum", [torch.bool]),
    "bitwise_not": lambda to, out, x: _on_integers("eq", [torch.bool])(to, out, x, 0),
}


def _scaled(kernel: str) -> Rule:
    def rule(to: Emitter, out: Tensor, a: Any, b: Any, alpha: Any = 1) -> None:
        _map(to, kernel, out, a, b if alpha == 1 else _map(to, "mul", _like(to, out), b, alpha))

    return rule


_RULES |= {"add": _scaled("add"), "sub": _scaled("sub")}
_RULES["rsub"] = lambda to, out, a, b, alpha=1: _RULES["sub"](to, out, b, a, alpha)


@_rule("div")
def _div(to: Emitter, out: Tensor, a: Any, b: Any, rounding_mode: str | None = None) -> None:
    (_on_integers(f"div_{rounding_mode}") if rounding_mode else _elementwise("div"))(to, out, a, b)


@_rule("pow")
def _pow(to: Emitter, out: Tensor, x: Any, exponent: Any) -> None:
    _require(isinstance(x, Tensor) and not isinstance(exponent, Tensor) and exponent in (2, 3, 0.5, -0.5))
    if exponent in (2, 3):
        _map(to, "mul", out, x, x if exponent == 2 else _map(to, "mul", _like(to, out), x, x))
    else:
        _map(to, "sqrt" if exponent > 0 else "rsqrt", out, x)


@_rule("clamp")
def _clamp(to: Emitter, out: Tensor, x: Tensor, least: Any = None, most: Any = None) -> None:
    if least is not None:
        x = _map(to, "maximum", out if most is None else _like(to, out), x, least)
    if most is not None:
        _map(to, "minimum", out, x, most)


_RULES |= {
    "clamp_min": _clamp,
    "clamp_max": lambda to, out, x, most: _clamp(to, out, x, None, most),
    "hardtanh": lambda to, out, x, least=-1, most=1: _clamp(to, out, x, least, most),
}


@_rule("masked_fill")
def _masked_fill(to: Emitter, out: Tensor, x: Tensor, mask: Tensor, value: Any) -> None:
    _map(to, "where", out, mask, _map(to, "copy", to.new((1,), x.dtype), value).reshape(()), x)


@_rule("gelu")
def _gelu(to: Emitter, out: Tensor, x: Tensor, approximate: str = "none") -> None:
    _map(to, "gelu_tanh" if approximate == "tanh" else "gelu", out, x)


@_rule("softplus")
def _softplus(to: Emitter, out: Tensor, x: Tensor, beta: float = 1, threshold: float = 20) -> None:
    _require((beta, threshold) == (1, 20))
    _map(to, "softplus", out, x)


@_rule("cat")
def _cat(to: Emitter, out: Tensor, parts: Sequence[Tensor], axis: int = 0) -> None:
    parts = [part for part in parts if part.numel()]
    for target, part in zip(out.split([part.shape[axis] for part in parts], axis), parts, strict=True):
        _map(to, "copy", target, part)


@_rule("stack")
def _stack(to: Emitter, out: Tensor, parts: Sequence[Tensor], axis: int = 0) -> None:
    for target, part in zip(out.unbind(axis), parts, strict=True):
        _map(to, "copy", target, part)


@_rule("constant_pad_nd")
def _pad(to: Emitter, out: Tensor, x: Tensor, padding: Sequence[int], value: float = 0) -> None:
    _require(min(padding) >= 0)
    inside = _map(to, "copy", out, value)
    for axis, before in enumerate(padding[::2], 1):
        inside = inside.narrow(-axis, before, x.shape[-axis])
    _map(to, "copy", inside, x)


def _iota(to: Emitter, count: int) -> Tensor:
    to.emit("iota", indices := to.new((count,), torch.int64))
    return indices


@_rule("arange")
def _arange(to: Emitter, out: Tensor, *bounds: Any, **_: Any) -> None:
    _require(len(bounds) < 3 or bounds[2] == 1)
    _map(to, "add", out, _iota(to, len(out)), bounds[0] if len(bounds) > 1 else 0)


@_rule("triu")
def _triu(to: Emitter, out: Tensor, x: Tensor, diagonal: int = 0) -> None:
    rows, columns = (_iota(to, size) for size in x.shape[-2:])
    first = _map(to, "add", _like(to, rows), rows, diagonal)
    _map(to, "where", out, _map(to, "le", to.new(x.shape[-2:], torch.bool), first[:, None], columns), x, 0)


@_rule("mm")
def _mm(to: Emitter, out: Tensor, x: Tensor, matrix: Tensor) -> None:
    _require(out.dtype == torch.float32 and out.is_contiguous())
    to.emit("linear", to.contiguous(x), to.contiguous(matrix.T), None, out.shape[1], out)


def _along(to: Emitter, kernel: str, axis: int, *tensors: Tensor) -> None:
    """Emit a kernel that works along the last axis. Operands get at least two axes, so that rows can be tiled."""
    _require(all(tensor.dim() and tensor.numel() for tensor in tensors))
    to.emit(kernel, *(torch.atleast_2d(tensor.movedim(axis, -1)) for tensor in tensors))


def _reduction(kernel: str, dtypes: Sequence[torch.dtype] = (torch.float32,)) -> Rule:
    def rule(
        to: Emitter, out: Tensor, x: Tensor, axes: Sequence[int] | None = None, keep: bool = False, **_: Any
    ) -> None:
        _require(x.dtype == out.dtype in dtypes and x.dim() > 0 and axes is not None and len(axes) == 1)
        assert axes is not None
        _along(to, kernel, axes[0], x, out if keep else out.unsqueeze(axes[0]))

    return rule


_RULES |= {name: _reduction(name) for name in ("sum", "mean")}
_RULES |= {name: _reduction(name, (torch.float32, torch.int32)) for name in ("amax", "amin")}


@_rule("_softmax")
def _softmax(to: Emitter, out: Tensor, x: Tensor, axis: int, _: bool) -> None:
    _require(x.dtype == torch.float32)
    _along(to, "softmax", axis, x, out)


@_rule("topk")
def _topk(
    to: Emitter, out: Sequence[Tensor], x: Tensor, k: int, axis: int = -1, largest: bool = True, *_: bool
) -> None:
    _require(x.dtype == torch.float32 and largest)
    _along(to, "topk", axis, x, *out)


def _differ_only_along(axis: int, a: Tensor, b: Tensor) -> bool:
    return a.dim() == b.dim() > 0 and a.movedim(axis, 0).shape[1:] == b.movedim(axis, 0).shape[1:]


@_rule("gather")
def _gather(to: Emitter, out: Tensor, x: Tensor, axis: int, index: Tensor, **_: Any) -> None:
    _require(_differ_only_along(axis, x, index))
    _along(to, "gather", axis, x, index, out)


@_rule("scatter_add")
def _scatter_add(to: Emitter, out: Tensor, x: Tensor, axis: int, index: Tensor, values: Tensor) -> None:
    _require(x.dtype == torch.float32 and index.shape == values.shape and _differ_only_along(axis, x, index))
    _along(to, "scatter_add", axis, values, index, _map(to, "copy", out, x))


@_rule("index_select")
def _index_select(to: Emitter, out: Tensor, x: Tensor, axis: int, index: Tensor) -> None:
    _require(x.dim() > 0 and index.dim() == 1)
    to.emit("take", x.movedim(axis, 0), index, out.movedim(axis, 0))
