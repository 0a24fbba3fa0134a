"""A quantized matrix, as an artifact stores it and the portable ops take it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import register_pytree_node

from .scheme import Scheme

Part = TypeVar("Part")
Other = TypeVar("Other")


@dataclass(frozen=True)
class Quantized(Generic[Part]):
    """A quantized matrix [columns, depth], or a stack of them. It is a pytree of tensors, or of their descriptions.

    A back end that repacks the matrix may put all of it into `codes`.
    """

    scheme: Scheme
    depth: int
    codes: Part  # uint8 [columns, code bytes]. Of two 4-bit codes the first is the low half
    scales: Part | None = None  # [columns, groups]
    zeros: Part | None = None  # uint8 [columns, groups]
    dtype: torch.dtype = field(default=torch.float32, kw_only=True)  # that it is dequantized to for a matrix product

    @property
    def parts(self) -> dict[str, Part]:
        named = {"codes": self.codes, "scales": self.scales, "zeros": self.zeros}
        return {name: part for name, part in named.items() if part is not None}

    @property
    def nbytes(self: "Quantized[Tensor]") -> int:
        return sum(part.nbytes for part in self.parts.values())

    def __getitem__(self: "Quantized[Tensor]", rows: Any) -> "Quantized[Tensor]":
        return self.map(lambda part: part[rows])

    def map(self, change: Callable[[Part], Other]) -> "Quantized[Other]":
        return Quantized(self.scheme, self.depth, *map(change, self.parts.values()), dtype=self.dtype)


def _flatten(matrix: Quantized[Any]) -> tuple[list[Any], tuple[Scheme, int, torch.dtype]]:
    return list(matrix.parts.values()), (matrix.scheme, matrix.depth, matrix.dtype)


register_pytree_node(Quantized, _flatten, lambda parts, context: Quantized(*context[:2], *parts, dtype=context[2]))

Matrix = Tensor | Quantized[Tensor]


def describe(scheme: Scheme, shape: Sequence[int]) -> Quantized[tuple[tuple[int, ...], torch.dtype]]:
    """The shape and dtype of each part of a quantized matrix of this shape."""
    *rows, depth = shape
    groups = (*rows, scheme.groups(depth))
    scales = groups, torch.float32 if scheme.wide_scales else torch.bfloat16
    zeros = (groups, torch.uint8) if scheme.has_zeros else None
    return Quantized(scheme, depth, ((*rows, scheme.code_bytes(depth)), torch.uint8), scales, zeros)


def from_codes(scheme: Scheme, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Quantized[Tensor]:
    """Pack codes that take a byte each, [columns, depth], into a quantized matrix."""
    depth = codes.shape[-1]
    if scheme.bits == 4:
        even = functional.pad(codes, (0, depth % 2))
        pairs = even.reshape(-1).view(torch.int16)
        codes = (pairs | pairs >> 4).to(torch.uint8).view(*even.shape[:-1], even.shape[-1] // 2)
    return Quantized(scheme, depth, codes, scales, zeros).map(Tensor.contiguous)


def codes_of(matrix: Quantized[Tensor]) -> Tensor:
    """Unpack a matrix's codes to a byte each, [columns, depth]."""
    if matrix.scheme.bits == 8:
        return matrix.codes
    pairs = matrix.codes.to(torch.int16)
    return ((pairs | pairs << 4) & 0x0F0F).view(torch.uint8)[..., : matrix.depth]


def join_rows(pieces: Sequence[Any]) -> Any:
    """Concatenate the rows of matrices that are all floats, or all quantized with one scheme."""
    if not isinstance(pieces[0], Quantized):
        return torch.cat(list(pieces))
    joined = map(torch.cat, zip(*(piece.parts.values() for piece in pieces), strict=True))
    return Quantized(pieces[0].scheme, pieces[0].depth, *joined)


def dequantize(matrix: Quantized[Tensor]) -> Tensor:
    """Dequantize to float32."""
    assert matrix.scales is not None
    return (levels(matrix, torch.float32) * matrix.scales.float()[..., None]).flatten(-2)[..., : matrix.depth]


def levels(matrix: Quantized[Tensor], dtype: torch.dtype) -> Tensor:
    """The weights before their scales, [..., columns, groups, group], which bfloat16 holds exactly.

    It takes float arithmetic alone, so that it runs on devices that lack 4- and 8-bit types.
    """
    scheme, depth, values = matrix.scheme, matrix.depth, matrix.codes.to(dtype)
    if scheme.bits == 4:
        high = (values * (1 / 16)).floor()
        values = torch.stack((values - 16 * high, high), -1).flatten(-2)[..., :depth]
    if scheme.kind == "fp8":
        values = _decode_e4m3(values)
    elif scheme.kind == "mxfp4":
        values = decode_mxfp4(values)
    if depth % scheme.group:
        values = functional.pad(values, (0, -depth % scheme.group))
    zeros = scheme.middle if matrix.zeros is None else matrix.zeros.to(dtype)[..., None]
    return values.unflatten(-1, (-1, scheme.group)) - zeros


def _decode_e4m3(codes: Tensor) -> Tensor:
    is_negative = codes >= 128
    size = torch.where(is_negative, codes - 128, codes)
    exponent = ((size * (1 / 8)).floor() - 1).clamp(min=0)  # the two lowest exponents have the same step
    size = (size - 8 * exponent) * torch.exp2(exponent).round() * 2.0**-9
    return torch.where(is_negative, -size, size)


def decode_mxfp4(codes: Tensor) -> Tensor:
    """From codes, as floats, to their values: 0, 1, 2, 3, 4, 6, 8, 12, and then the negatives of those."""
    is_negative = codes >= 8
    size = torch.where(is_negative, codes - 8, codes)
    size = size + (size - 4).relu() + 2 * (size - 6).relu()
    return torch.where(is_negative, -size, size)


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
        scales = round_scales_up(high / top - low / top)
        zeros = (-low / scales).round()
        codes = (groups / scales).round_().add_(zeros).clamp_(0, top).to(torch.uint8)
        zeros = zeros[..., 0].to(torch.uint8)
    elif scheme.kind == "fp8":
        scales = round_scales_up(high.maximum(-low) / torch.finfo(torch.float8_e4m3fn).max)
        codes = (groups / scales).to(torch.float8_e4m3fn).view(torch.uint8)
    elif scheme.kind == "mxfp4":
        values = decode_mxfp4(torch.arange(8.0, device=rows.device))
        scales = round_scales_up(high.maximum(-low) / values[-1])
        sizes = torch.bucketize((groups / scales).abs_(), (values[1:] + values[:-1]) / 2)
        codes = (sizes + 8 * (groups < 0)).to(torch.uint8)
    else:
        scales = round_scales_up(high.maximum(-low) / (scheme.middle - 1))
        codes = (groups / scales).round_().add_(scheme.middle).to(torch.uint8)
    return from_codes(scheme, codes.flatten(1)[:, :depth], scales[..., 0].bfloat16(), zeros)


def round_scales_up(scales: Tensor) -> Tensor:
    """Round scales up to bfloat16 values before the codes are chosen, so that storing them adds no error."""
    return ((scales.clamp(min=_MIN_SCALE).view(torch.int32) + 0xFFFF) & -0x10000).view(torch.float32)
