"""What a layer calls with a matrix that may be quantized. Arguments are as for the ops of the same names."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from ..quantization.matrix import Matrix, Quantized
from . import experts, matmul, quantized
from .quantized import flatten


def embed(tokens: Tensor, table: Matrix, vocabulary: int, width: int) -> Tensor:
    chosen = quantized.embed_codes if isinstance(table, Quantized) else matmul.embed
    return chosen(*flatten(tokens, table, vocabulary, width))


def linear(x: Tensor, weight: Matrix, bias: Tensor | None, columns: int) -> Tensor:
    if not isinstance(weight, Quantized):
        return matmul.linear(x, weight, bias, columns)
    product = quantized.linear_codes(*flatten(x, weight, columns))
    return product if bias is None else product + bias


def swiglu(x: Tensor, gate: Matrix, up: Matrix, columns: int) -> Tensor:
    if getattr(gate, "scheme", None) != getattr(up, "scheme", None):
        return functional.silu(linear(x, gate, None, columns)) * linear(x, up, None, columns)
    return (quantized.swiglu_codes if isinstance(gate, Quantized) else matmul.swiglu)(*flatten(x, gate, up, columns))


def routed_experts(x: Tensor, gates: Tensor, gate: Matrix, *others: Any) -> Tensor:
    chosen = quantized.routed_codes if isinstance(gate, Quantized) else experts.routed_experts
    return chosen(*flatten(x, gates, gate, *others))
