"""What a layer calls with a matrix that may be quantized. Arguments are as for the ops of the same names."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from ..quantization.matrix import Matrix, Quantized
from . import experts, linear, quantized
from .quantized import flatten


def embed(tokens: Tensor, table: Matrix, vocabulary: int, width: int) -> Tensor:
    chosen = quantized.embed_codes if isinstance(table, Quantized) else linear.embed
    return chosen(*flatten(tokens, table, vocabulary, width))


def project(x: Tensor, weight: Matrix, bias: Tensor | None, columns: int) -> Tensor:
    if not isinstance(weight, Quantized):
        return linear.project(x, weight, bias, columns)
    product = quantized.project_codes(*flatten(x, weight, columns))
    return product if bias is None else product + bias


def swiglu(x: Tensor, gate: Matrix, up: Matrix, columns: int) -> Tensor:
    if getattr(gate, "scheme", None) != getattr(up, "scheme", None):
        return functional.silu(project(x, gate, None, columns)) * project(x, up, None, columns)
    return (quantized.swiglu_codes if isinstance(gate, Quantized) else linear.swiglu)(*flatten(x, gate, up, columns))


def routed_experts(x: Tensor, gates: Tensor, gate: Matrix, *others: Any) -> Tensor:
    chosen = quantized.routed_codes if isinstance(gate, Quantized) else experts.routed_experts
    return chosen(*flatten(x, gates, gate, *others))
