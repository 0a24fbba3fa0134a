"""Ops that read a weight matrix. A back end may have packed it, so its logical size is an argument.

Activations are float32 between ops, whatever the weights' dtype.
"""

import torch
from torch import Tensor
from torch.nn import functional

from .library import op


def rows_of(rows: Tensor, *arguments: Tensor | int | None) -> Tensor:
    return rows.new_empty((rows.shape[0], arguments[-1]), dtype=torch.float32)  # type: ignore[arg-type]


@op(rows_of)
def embed(tokens: Tensor, table: Tensor, vocabulary: int, width: int) -> Tensor:
    """tokens[n], table[vocabulary, width] -> [n, width]"""
    return table.index_select(0, tokens).float()


@op(rows_of)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, columns: int) -> Tensor:
    """x[n, depth], weight[columns, depth], bias[columns] -> [n, columns]"""
    product = functional.linear(x.to(weight.dtype), weight).float()
    return product if bias is None else product + bias


@op(rows_of)
def swiglu(x: Tensor, gate: Tensor, up: Tensor, columns: int) -> Tensor:
    """x[n, depth], gate[columns, depth], up[columns, depth] -> silu(x gate) * (x up), [n, columns]"""
    x = x.to(gate.dtype)
    return functional.silu(functional.linear(x, gate).float()) * functional.linear(x, up)


@op(rows_of)
def linear_by_head(x: Tensor, weight: Tensor, heads: int, columns: int) -> Tensor:
    """Each head's part of x times that head's rows: x[n, heads * depth], weight[columns, depth] -> [n, columns]"""
    by_head = x.to(weight.dtype).unflatten(1, (heads, -1)).transpose(0, 1)
    return (by_head @ weight.unflatten(0, (heads, -1)).mT).transpose(0, 1).reshape(-1, columns).float()
