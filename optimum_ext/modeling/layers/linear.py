"""A layer's uses of a weight matrix. Each calls the plain op, or its variant for a quantized matrix."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from ... import ops
from ...ops import quantized
from ...ops.graph import Weights
from ...ops.quantized import flatten
from ...quantization.matrix import Matrix, Quantized
from ..weights import declare, join


def declare_linear(name: str, bias: bool, /, **axes: int) -> Weights:
    """Declare a linear layer, with the output axis first: `declare_linear("up_proj", False, mlp=1536, hidden=576)`."""
    weights = {"weight": declare(f"{name}.weight", None, False, False, **axes)}
    if bias:
        output = next(iter(axes))
        weights["bias"] = declare(f"{name}.bias", None, False, False, **{output: axes[output]})
    return weights


def join_linear(*layers: Weights) -> Weights:
    """Join linear layers that have the same input into one, whose result is theirs side by side."""
    return {kind: join(*(layer[kind] for layer in layers)) for kind in layers[0]}


def linear(weights: Weights, x: Tensor, columns: int) -> Tensor:
    """[tokens, depth] -> [tokens, columns]"""
    matrix, bias = weights["weight"], weights.get("bias")
    if isinstance(matrix, Quantized):
        product = quantized.linear_codes(*flatten(x, matrix, columns))
        product = product if bias is None else product + bias
    else:
        product = ops.linear(x, matrix, bias, columns)
    return weights["lora"](product, x) if "lora" in weights else product


def swiglu(gate: Weights, up: Weights, x: Tensor, columns: int) -> Tensor:
    """silu(gate(x)) * up(x), for two linear layers with no bias. It is one op if they are quantized alike."""
    if "lora" in gate or getattr(gate["weight"], "scheme", None) != getattr(up["weight"], "scheme", None):
        return functional.silu(linear(gate, x, columns)) * linear(up, x, columns)
    op = quantized.swiglu_codes if isinstance(gate["weight"], Quantized) else ops.swiglu
    return op(*flatten(x, gate["weight"], up["weight"], columns))


def embed(tokens: Tensor, table: Matrix, vocabulary: int, width: int) -> Tensor:
    op = quantized.embed_codes if isinstance(table, Quantized) else ops.embed
    return op(*flatten(tokens, table, vocabulary, width))


def routed_experts(x: Tensor, gates: Tensor, gate: Matrix, up: Matrix | None, *others: Any) -> Tensor:
    if not isinstance(gate, Quantized):
        return ops.routed_experts(x, gates, gate, up, *others)  # type: ignore[arg-type]
    return quantized.routed_codes(*flatten(x, gates, gate, *([up] if up else [None, None, None, 0]), *others))
