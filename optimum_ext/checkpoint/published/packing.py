"""Codes packed into words, lowest bits first, and the scales that several codes share."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ...quantization.matrix import Quantized, codes_of, from_codes
from ...quantization.scheme import Scheme

ONE_VALUE = ((1,), (), (1, 1))  # the shapes that a whole tensor's scale comes in


def words(count: int, bits: int, word_bits: int = 32) -> int:
    return -(-count * bits // word_bits)


def as_bytes(packed: Tensor) -> Tensor:
    """[rows, words] -> uint8 [rows, bytes]."""
    # Through a flat view, since an axis of length 1 may have any stride.
    return packed.contiguous().as_strided((packed.numel(),), (1,)).view(torch.uint8).view(len(packed), -1)


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """[rows, words] -> uint8 [rows, count]. A row is one stream of bits, so a code may lie across two words."""
    stream = as_bytes(packed)
    if bits == 8:
        return stream[:, :count]
    period = math.lcm(bits, 8) // 8  # after this many bytes, a code starts at a byte's start again
    runs = functional.pad(stream, (0, -stream.shape[1] % period)).unflatten(1, (-1, period))
    codes = []
    for start in range(0, 8 * period, bits):
        byte, shift = divmod(start, 8)
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code |= runs[..., byte + 1] << (8 - shift)
        codes.append(code & ((1 << bits) - 1))
    return torch.stack(codes, -1).flatten(1)[:, :count]


def recentre(codes: Tensor, bits: int, scheme: Scheme) -> Tensor:
    """Move codes or zero points of this width so that their middle is the scheme's, which may be wider."""
    return codes + (scheme.middle - (1 << (bits - 1)))


def from_words(
    scheme: Scheme, depth: int, packed: Tensor, bits: int, scales: Tensor, zeros: Tensor | None
) -> Quantized[Tensor]:
    """Make a matrix from [columns, words] of codes of this width. `zeros` are recentred already."""
    if bits == scheme.bits:  # a little-endian word's bytes are in our order already
        return Quantized(scheme, depth, as_bytes(packed)[:, : scheme.code_bytes(depth)].contiguous(), scales, zeros)
    return from_codes(scheme, recentre(unpack(packed, bits, depth), bits, scheme), scales, zeros)


def spread(values: Tensor, height: int, columns: int) -> Tensor:
    """[..., a row for each `height` columns, groups] -> [..., columns, groups]."""
    return values[..., torch.arange(columns, device=values.device) // height, :]


def to_floats(matrix: Quantized[Tensor]) -> Tensor:
    """Dequantize a matrix or a stack in place, so that the result is the only float copy."""
    scheme, scales = matrix.scheme, matrix.scales
    assert scales is not None
    values = code_values(matrix)
    whole = matrix.depth // scheme.group
    body, rest = values[..., : whole * scheme.group], values[..., whole * scheme.group :]
    for view, groups in (body.unflatten(-1, (whole, -1)), slice(whole)), (rest[..., None, :], slice(-1, None)):
        view -= scheme.middle if matrix.zeros is None else matrix.zeros[..., groups, None].float()
        view *= scales[..., groups, None]
    return values


def code_values(matrix: Quantized[Tensor]) -> Tensor:
    """The number that each code stands for before its zero point and scale are applied, in float32."""
    return (matrix.codes.view(torch.float8_e4m3fn) if matrix.scheme.kind == "fp8" else codes_of(matrix)).float()
