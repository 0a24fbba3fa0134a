"""Round-to-nearest quantization. It needs no calibration data, and gives the same bytes on any machine."""

import torch
from torch import Tensor
from torch.nn import functional

from .matrix import Quantized, from_codes, join_rows
from .scheme import Scheme

_VALUES_AT_ONCE = 1 << 18  # so that the float32 copies stay in the cache
_MIN_SCALE = 2.0**-100


def quantize(weight: Tensor, scheme: Scheme) -> Quantized[Tensor]:
    """Quantize a matrix [columns, depth] whose values are all finite."""
    return join_rows([_quantize(rows, scheme) for rows in weight.split(max(1, _VALUES_AT_ONCE // weight.shape[1]))])


def _quantize(rows: Tensor, scheme: Scheme) -> Quantized[Tensor]:
    depth, zeros = rows.shape[1], None
    groups = functional.pad(rows.float(), (0, -depth % scheme.group)).unflatten(1, (-1, scheme.group))
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    if scheme.has_zeros:
        top = 2**scheme.bits - 1
        scales = _round_up(high / top - low / top)
        zeros = (-low / scales).round()
        codes = (groups / scales).round_().add_(zeros).clamp_(0, top).to(torch.uint8)
        zeros = zeros[..., 0].to(torch.uint8)
    elif scheme.kind == "fp8":
        scales = _round_up(high.maximum(-low) / torch.finfo(torch.float8_e4m3fn).max)
        codes = (groups / scales).to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        scales = _round_up(high.maximum(-low) / (scheme.middle - 1))
        codes = (groups / scales).round_().add_(scheme.middle).to(torch.uint8)
    return from_codes(scheme, codes.flatten(1)[:, :depth], scales[..., 0].bfloat16(), zeros)


def _round_up(scales: Tensor) -> Tensor:
    """Round scales up to bfloat16 values before the codes are chosen, so that storing them adds no error."""
    return ((scales.clamp(min=_MIN_SCALE).view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32)
