"""Codes packed into int32 words, lowest bits first, and scales that several rows share."""

import torch
from torch import Tensor

from ...quantization.scheme import Scheme

ONE_VALUE = ((1,), (), (1, 1))  # the shapes that a whole tensor's scale comes in


def words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def _bytes(packed: Tensor) -> Tensor:
    # Through a flat view, since an axis of length 1 may have any stride.
    return packed.contiguous().as_strided((packed.numel(),), (1,)).view(torch.uint8).view(len(packed), -1)


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """[rows, words] -> uint8 [rows, count]."""
    codes = _bytes(packed)
    if bits == 4:
        codes = torch.stack((codes & 15, codes >> 4), -1).flatten(1)
    return codes[:, :count]


def as_codes(packed: Tensor, scheme: Scheme, depth: int) -> Tensor:
    """[columns, words] -> [columns, code bytes]. A little-endian word's bytes are in our order already."""
    return _bytes(packed)[:, : scheme.code_bytes(depth)].contiguous()


def spread(values: Tensor, height: int, columns: int, groups: int) -> Tensor:
    """A value for each group of each `height` rows -> [columns, groups]."""
    return values.reshape(-1, groups)[torch.arange(columns, device=values.device) // height]
