"""The ops that read a quantized matrix, which comes as four arguments: codes, scales, zeros and form.

The portable forms dequantize a matrix for each product. A kernel may quantize the activations instead.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor
from torch.nn import functional

from ..configs.precision import Quantization
from ..quantization.matrix import Quantized, dequantize
from ..quantization.scheme import Scheme
from .experts import Activation, pick, run_experts
from .library import FLOAT_DTYPES, op
from .matmul import rows_of

_KINDS = get_args(Quantization)


def flatten(*arguments: Any) -> list[Any]:
    """Replace each quantized matrix among the arguments with its four parts, as the ops take it."""
    flat = []
    for value in arguments:
        flat += [value.codes, value.scales, value.zeros, _form(value)] if isinstance(value, Quantized) else [value]
    return flat


def _form(matrix: Quantized[Tensor]) -> int:
    """The scheme and the dtype as one number, which the CPU's codes.h reads too."""
    scheme = matrix.scheme
    flags = scheme.has_zeros << 2 | scheme.wide_scales << 3 | FLOAT_DTYPES.index(matrix.dtype) << 4
    return _KINDS.index(scheme.kind) | flags | scheme.group << 8


def unflatten(codes: Tensor, scales: Tensor | None, zeros: Tensor | None, form: int, depth: int) -> Quantized[Tensor]:
    scheme = Scheme(_KINDS[form & 3], form >> 8, bool(form & 4), bool(form & 8))
    return Quantized(scheme, depth, codes, scales, zeros, dtype=FLOAT_DTYPES[form >> 4 & 3])


def unflatten_experts(parts: Sequence[Any], hidden: int, width: int) -> list[Quantized[Tensor]]:
    """The gate stack, any up stack and the down stack, from four parts each."""
    stacks: Any = (*parts[:4], hidden), (*parts[4:8], hidden), (*parts[8:], width)
    return [unflatten(*stack) for stack in stacks if stack[0] is not None]


def _dequantize(matrix: Quantized[Tensor], select: Callable[[Tensor], Tensor] = lambda part: part) -> Tensor:
    return dequantize(matrix.map(select)).to(matrix.dtype)


def _product(x: Tensor, codes: Tensor, scales: Tensor | None, zeros: Tensor | None, form: int) -> Tensor:
    weight = _dequantize(unflatten(codes, scales, zeros, form, x.shape[1]))
    return functional.linear(x.to(weight.dtype), weight).float()


@op(rows_of)
def embed_codes(
    tokens: Tensor, codes: Tensor, scales: Tensor | None, zeros: Tensor | None, form: int, vocabulary: int, width: int
) -> Tensor:
    table = unflatten(codes, scales, zeros, form, width)
    return dequantize(table.map(lambda part: part.index_select(0, tokens))).contiguous()


@op(rows_of)
def linear_codes(
    x: Tensor, codes: Tensor, scales: Tensor | None, zeros: Tensor | None, form: int, columns: int
) -> Tensor:
    return _product(x, codes, scales, zeros, form)


@op(rows_of)
def swiglu_codes(
    x: Tensor,
    gate: Tensor, gate_scales: Tensor | None, gate_zeros: Tensor | None, gate_form: int,
    up: Tensor, up_scales: Tensor | None, up_zeros: Tensor | None, up_form: int,
    columns: int,
) -> Tensor:  # fmt: skip
    gates = _product(x, gate, gate_scales, gate_zeros, gate_form)
    return functional.silu(gates) * _product(x, up, up_scales, up_zeros, up_form)


@op(lambda x, *_: torch.empty_like(x))
def routed_codes(
    x: Tensor, gates: Tensor,
    gate: Tensor, gate_scales: Tensor | None, gate_zeros: Tensor | None, gate_form: int,
    up: Tensor | None, up_scales: Tensor | None, up_zeros: Tensor | None, up_form: int,
    down: Tensor, down_scales: Tensor | None, down_zeros: Tensor | None, down_form: int,
    width: int, top_k: int, scales_input: int, capacity: Tensor | None, share: float,
    kind: int, slope: float, limit: float, gate_bias: Tensor | None, up_bias: Tensor | None,
) -> Tensor:  # fmt: skip
    parts = gate, gate_scales, gate_zeros, gate_form, up, up_scales, up_zeros, up_form
    stacks = unflatten_experts((*parts, down, down_scales, down_zeros, down_form), x.shape[1], width)

    def matrices_of(expert: int | Tensor) -> list[Tensor]:
        return [_dequantize(stack, partial(pick, expert=expert)) for stack in stacks]

    activation = Activation(kind, slope, limit, gate_bias, up_bias)
    return run_experts(x, gates, matrices_of, top_k, scales_input, capacity, share, activation)
