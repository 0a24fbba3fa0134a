"""Laying a quantized matrix out as codes.h reads it, and back; and the size of any packed weight."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ...ops.graph import Operand
from ...quantization.matrix import Quantized, codes_of, describe, from_codes
from ...quantization.scheme import Scheme
from .toolchain import lanes_of

_RUN = 4  # groups whose scales and zeros lie together
_DEPTH_MULTIPLE = 32  # that the depth of a matrix of floats is rounded up to, as in weight.h


@dataclass(frozen=True)
class Packing:
    """The packed layout of one quantized matrix, in strips of `lanes` columns."""

    scheme: Scheme
    columns: int
    depth: int
    lanes: int

    @classmethod
    def of(cls, weight: Operand, lanes: int) -> "Packing":
        assert weight.scheme is not None
        return cls(weight.scheme, weight.sizes[-2], weight.sizes[-1], lanes)

    @property
    def shape(self) -> tuple[int, int]:
        """The number of strips, and the bytes in each."""
        groups = self.scheme.groups(self.depth)
        codes = (groups - 1) * self._code_bytes(self.scheme.group) + self._code_bytes(self._last)
        heads = (groups + -groups % _RUN) * self.scheme.group_bytes
        return -(-self.columns // self.lanes), self.lanes * (heads + codes)

    def pack(self, matrix: Quantized[Tensor], packed: Tensor) -> None:
        scheme, (strips, size), groups = self.scheme, self.shape, self.scheme.groups(self.depth)
        if scheme.group * scheme.bits == 8 * (width := self._code_bytes(scheme.group)) or groups == 1:
            codes = _padded(matrix.codes, groups * width)
        else:
            by_group = _padded(codes_of(matrix), groups * scheme.group).unflatten(1, (groups, -1))
            codes = from_codes(scheme, _padded(by_group, width * 8 // scheme.bits), by_group).codes
        _, *heads = matrix.parts.values()
        runs = []
        for part in (*heads, codes.reshape(self.columns, -1).view(self._word)):
            if spare := strips * self.lanes - self.columns:
                part = functional.pad(part, (0, 0, 0, spare))
            by_lane = part.view(strips, self.lanes, -1).mT.contiguous()
            runs.append(by_lane.view(strips, -1).view(torch.uint8).view(strips, groups, -1))
        all_heads, words = torch.cat(runs[:-1], dim=2).flatten(1), runs[-1].flatten(1)
        of_heads, of_codes = _RUN * self.lanes * scheme.group_bytes, _RUN * self.lanes * width
        whole = (groups - 1) // _RUN  # runs before the last, whose codes are cut short
        body = packed[:, : (at := whole * (of_heads + of_codes))].view(strips, whole, of_heads + of_codes)
        body[:, :, :of_heads] = all_heads[:, : whole * of_heads].view(strips, whole, of_heads)
        body[:, :, of_heads:] = words[:, : whole * of_codes].view(strips, whole, of_codes)
        packed[:, at : at + of_heads] = _padded(all_heads[:, whole * of_heads :], of_heads)
        packed[:, at + of_heads :] = words[:, whole * of_codes :][:, : size - at - of_heads]

    def unpack(self, packed: Tensor) -> Quantized[Tensor]:
        scheme, groups, width = self.scheme, self.scheme.groups(self.depth), self._code_bytes(self.scheme.group)
        _, *heads = (dtype for _, dtype in describe(scheme, (self.columns, self.depth)).parts.values())
        sizes, count = [self.lanes * _RUN * size for size in (scheme.group_bytes, width)], -(-groups // _RUN)
        both = _padded(packed, count * sum(sizes)).unflatten(1, (count, -1)).split(sizes, dim=2)
        all_heads, codes = (half.reshape(len(packed), count * _RUN, -1)[:, :groups] for half in both)
        runs = (*all_heads.split([self.lanes * dtype.itemsize for dtype in heads], dim=2), codes)
        *others, words = (
            run.flatten().clone().view(dtype).view(len(packed), -1, self.lanes).mT.flatten(0, 1)[: self.columns]
            for run, dtype in zip(runs, (*heads, self._word), strict=True)
        )
        padded = Quantized(
            scheme, width * 8 // scheme.bits, words.contiguous().view(torch.uint8).unflatten(1, (groups, -1))
        )
        return from_codes(scheme, codes_of(padded)[:, :, : scheme.group].flatten(1)[:, : self.depth], *others)

    @property
    def _word(self) -> torch.dtype:
        """What a lane holds of its column before the next lane has its turn."""
        return torch.uint8 if self.scheme.kind == "fp8" else torch.int32

    @property
    def _last(self) -> int:
        return (self.depth - 1) % self.scheme.group + 1

    def _code_bytes(self, count: int) -> int:
        """The bytes that `count` codes of one group and one column take, with their padding."""
        group = self.scheme.group
        unit = 64 if group % 64 == 0 or group == self.depth else 32 if group % 32 == 0 else 8
        return (count + -count % unit) * self.scheme.bits // 8


def packed_operand(weight: Operand, lanes: int) -> Operand | Quantized[Operand]:
    """The single padded tensor that holds a weight on the cpu back end. The kernels check its shape."""
    if not weight.packed:
        return weight
    *stack, columns, depth = weight.sizes
    if weight.scheme:
        codes = Operand((*stack, *Packing.of(weight, lanes).shape), torch.uint8)
        return Quantized(weight.scheme, depth, codes, dtype=weight.dtype)
    pair = 2 if weight.dtype == torch.bfloat16 else 1
    return Operand(
        (*stack, -(-columns // lanes), (depth + -depth % _DEPTH_MULTIPLE) // pair, lanes, pair), weight.dtype
    )


def packed_bytes(weight: Operand, instruction_set: str) -> int:
    packed = packed_operand(weight, lanes_of(instruction_set))
    return packed.nbytes if isinstance(packed, Operand) else packed.codes.nbytes


def _padded(tensor: Tensor, size: int) -> Tensor:
    return tensor if tensor.shape[-1] == size else functional.pad(tensor, (0, size - tensor.shape[-1]))
