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


def row_by_row(attend: Callable[..., Tensor], queries: Tensor, *others: Any) -> Tensor:
    """Run a portable attention op on each row alone. That reads the offsets on the host."""
    if queries.is_cuda and torch.cuda.is_current_stream_capturing():  # a recorded step's rows have a fixed stride
        return attend(queries, *others)
    caches, by_row, options = others[:2], others[2:6], others[6:]
    results = [
        attend(piece, *caches, *(tensor[row : row + 1] for tensor in by_row), *options)
        for row, piece in enumerate(queries.tensor_split(by_row[0][1:].tolist()))
    ]
    return torch.cat(results)
