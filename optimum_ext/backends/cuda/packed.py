"""Ops whose portable forms need rows at a fixed stride, for rows that are packed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def admit(chosen: Tensor, offset: Tensor, length: Tensor, capacity: Tensor, dropped: Tensor) -> Tensor:
    token = torch.arange(len(chosen), dtype=torch.int32, device=chosen.device)
    row = torch.searchsorted(offset, token, right=True) - 1
    chosen = torch.where((token - offset[row] < length[row])[:, None], chosen, 0.0)
    before = chosen.cumsum(0) - chosen
    kept = chosen * (before - before[offset[row]] < capacity[row, None])
    dropped.index_add_(0, row, (chosen - kept).sum(1).int())
    return kept


def row_by_row(attend: Callable[..., Tensor], queries: Tensor, kv: Tensor, offset: Tensor, *rest: Any) -> Tensor:
    """It reads the offsets on the host, except in a step that is being recorded, whose stride is fixed."""
    if queries.is_cuda and torch.cuda.is_current_stream_capturing():
        return attend(queries, kv, offset, *rest)
    pieces = queries.tensor_split(offset[1:].tolist())
    each = [[own[row : row + 1] for own in (offset, *rest[:3])] for row in range(len(offset))]
    return torch.cat([attend(piece, kv, *own, *rest[3:]) for piece, own in zip(pieces, each, strict=True)])
