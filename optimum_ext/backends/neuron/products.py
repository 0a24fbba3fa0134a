"""Products with a quantized matrix as a Neuron program has them: in 16 bits, with the scales applied to the output."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...ops import quantized
from ...quantization.matrix import Matrix, Quantized, dequantize, levels


def product(x: Tensor, matrix: Matrix) -> Tensor:
    """x[batch, n, depth], matrix[batch, columns, depth] -> [batch, n, columns], in the matrix's dtype or in float32"""
    x = x.to(matrix.dtype)
    if not isinstance(matrix, Quantized):
        return x.bmm(matrix.mT)
    if matrix.dtype == torch.float16:  # a sum of unscaled codes would overflow it
        return x.bmm(dequantize(matrix).half().mT)
    assert matrix.scales is not None
    codes = levels(matrix, matrix.dtype)
    (batch, rows, depth), (_, columns, groups, group) = x.shape, codes.shape
    if groups > 1 and 2 * rows > group:  # each group's output would be larger than its weights
        return x.bmm((codes * matrix.scales.to(matrix.dtype)[..., None]).flatten(2)[..., :depth].mT)
    by_group = functional.pad(x, (0, -depth % group)).unflatten(2, (groups, group)).transpose(1, 2)
    parts = by_group.flatten(0, 1).bmm(codes.transpose(1, 2).flatten(0, 1).mT).view(batch, groups, rows, columns)
    return (parts.float() * matrix.scales.float().mT[:, :, None]).sum(1)


def _linear_codes(x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, form: int, *_: Any) -> Tensor:
    return product(x[None], quantized.unflatten(codes, scales, zeros, form, x.shape[1])[None]).squeeze(0).float()


def _swiglu_codes(x: Tensor, *matrices: Any) -> Tensor:
    return functional.silu(_linear_codes(x, *matrices)) * _linear_codes(x, *matrices[4:])


FORMS = {quantized.linear_codes: _linear_codes, quantized.swiglu_codes: _swiglu_codes}
