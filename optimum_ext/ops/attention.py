"""Ops on a layer's KV pool, [pages, 2, KV heads, page size, head size], where keys come before values."""

from typing import NamedTuple

import torch
from torch import Tensor

from .library import op

_QUERIES_AT_ONCE = 256  # bounds the scores, which would otherwise grow with the square of the prompt
_MASKED = -1e30


class Rows(NamedTuple):
    """How a step's flat tokens belong to sequences. All int32."""

    slots: Tensor  # [tokens] page * page size + place in the page; padding goes to page 0
    offset: Tensor  # [rows] the row's first token among the step's
    length: Tensor  # [rows] its tokens in this step
    start: Tensor  # [rows] the position of its first token in its sequence
    page_table: Tensor  # [rows, pages] the sequence's pages in order, then page 0


@op(lambda *_: None, mutates=("kv",))
def write_kv(kv: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    """Store keys and values, [tokens, KV heads, head size], in their slots."""
    page_size = kv.shape[3]
    kv[slots // page_size, :, :, slots % page_size] = torch.stack((keys, values), dim=1).to(kv.dtype)


@op(lambda queries, *_: queries.new_empty((queries.shape[0], queries.shape[1] * queries.shape[2])))
def paged_attention(
    queries: Tensor,
    kv: Tensor,
    offset: Tensor,
    length: Tensor,
    start: Tensor,
    page_table: Tensor,
    scale: float,
    window: int,
) -> Tensor:
    """Causal attention over the last `window` positions, or all if that is 0. Padding gives zeros.

    queries[tokens, heads, head size] -> [tokens, heads * head size]

    This portable form needs the rows at a fixed stride; a tuned one also takes them packed.
    """
    rows, (_, _, kv_heads, _, size) = offset.shape[0], kv.shape
    stride = queries.shape[0] // rows
    pages = kv[page_table].permute(2, 0, 3, 1, 4, 5).flatten(3, 4).float()  # [2, rows, KV heads, keys, size]
    key_position = torch.arange(pages.shape[3], dtype=torch.int32, device=kv.device)
    # Select, don't multiply: what lies past a sequence's end is stale, and may be NaN.
    keys, values = torch.where((key_position < (start + length)[:, None])[:, None, :, None], pages, 0.0)

    index = torch.arange(stride, dtype=torch.int32, device=kv.device)
    grouped = queries.view(rows, stride, kv_heads, -1, size).permute(0, 2, 3, 1, 4) * scale
    pieces = []
    for first in range(0, stride, _QUERIES_AT_ONCE):
        piece = grouped[:, :, :, first : first + _QUERIES_AT_ONCE]
        behind = (start[:, None] + index[first : first + _QUERIES_AT_ONCE])[:, None, None, :, None] - key_position
        visible = (behind >= 0) & (behind < window) if window else behind >= 0
        scores = (piece.flatten(2, 3) @ keys.mT).unflatten(2, piece.shape[2:4])
        weights = torch.where(visible, scores, _MASKED).softmax(-1)
        pieces.append((weights.flatten(2, 3) @ values).view(piece.shape))
    attended = torch.cat(pieces, dim=3).permute(0, 3, 1, 2, 4).flatten(2)
    return torch.where((index < length[:, None])[:, :, None], attended, 0.0).flatten(0, 1)
