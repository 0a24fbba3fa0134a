"""Ops on a layer's KV pool, [pages, 2, KV heads, page size, head size], where keys come before values."""

from typing import NamedTuple

import torch
from torch import Tensor

from .library import op, quotient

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
    (_, _, heads, page_size, _), slots = kv.shape, slots[:, None, None]
    # Every leading axis is indexed: across a gap between indices, XLA would transpose the whole pool.
    half, head = (torch.arange(size, dtype=torch.int32, device=kv.device) for size in (2, heads))
    page, place = quotient(slots, page_size), slots % page_size
    kv[page, half[:, None], head, place] = torch.stack((keys, values), dim=1).to(kv.dtype)


@op(lambda queries, *_: queries.new_empty((queries.shape[0], queries.shape[1] * queries.shape[2])))
def paged_attention(
    queries: Tensor,
    kv: Tensor,
    offset: Tensor,
    length: Tensor,
    start: Tensor,
    page_table: Tensor,
    slopes: Tensor | None,
    scale: float,
    window: int,
    chunk: int,
) -> Tensor:
    """Causal attention. Padding gives zeros.

    queries[tokens, heads, head size] -> [tokens, heads * head size]

    A token sees the last `window` positions, within its own `chunk` of them; 0 is no limit. Pages before that are not
    read. With `slopes`, [heads], a score falls by its head's slope for each position that the key lies behind.

    This portable form needs the rows at a fixed stride; a tuned one also takes them packed.
    """
    rows, (_, _, kv_heads, _, size) = offset.shape[0], kv.shape
    stride, reach = queries.shape[0] // rows, min(window or chunk, chunk or window)
    index, end = torch.arange(stride, dtype=torch.int32, device=kv.device), start + length
    positions, earliest = _sight(index, length, start, window, chunk)
    grouped = queries.view(rows, stride, kv_heads, -1, size).permute(0, 2, 3, 1, 4) * scale
    pieces = []
    for first in range(0, stride, _QUERIES_AT_ONCE):
        own = slice(first, first + _QUERIES_AT_ONCE)
        piece = grouped[:, :, :, own]
        if reach or not first:
            span = reach + piece.shape[3] - 1 if reach else None
            keys, values, key_position = gather_pages(kv, page_table, earliest[:, first], end, span)
        behind = (positions[:, own, None] - key_position[:, None])[:, None, None]
        visible = (behind >= 0) & (key_position[:, None] >= earliest[:, own, None])[:, None, None]
        scores = (piece.flatten(2, 3) @ keys.mT).unflatten(2, piece.shape[2:4])
        if slopes is not None:
            scores = scores - slopes.view(kv_heads, -1, 1, 1) * behind
        weights = torch.where(visible, scores, _MASKED).softmax(-1)
        pieces.append((weights.flatten(2, 3) @ values).view(piece.shape))
    attended = torch.cat(pieces, dim=3).permute(0, 3, 1, 2, 4).flatten(2)
    return torch.where((index < length[:, None])[:, :, None], attended, 0.0).flatten(0, 1)


@op(lambda queries, *_: queries.new_empty((queries.shape[0], queries.shape[1] * (queries.shape[2] + 1))))
def partial_attention(
    queries: Tensor,
    kv: Tensor,
    offset: Tensor,
    length: Tensor,
    start: Tensor,
    page_table: Tensor,
    slopes: Tensor | None,
    scale: float,
    window: int,
    chunk: int,
    group: Tensor,
    ranks: int,
) -> Tensor:
    """`paged_attention` over one rank's positions. Position p is rank p % ranks's, and its pool holds it at p // ranks.

    queries[tokens, heads, head size] -> [tokens, heads * (head size + 1)]

    After a head's values comes the log of its softmax's denominator, by which the ranks' results are weighed. It is
    very low where a token sees none of this rank's positions. Padding gives zeros.
    """
    rows, (_, _, kv_heads, _, size), rank = offset.shape[0], kv.shape, group[:1]
    stride = queries.shape[0] // rows
    index = torch.arange(stride, dtype=torch.int32, device=kv.device)
    positions, earliest = _sight(index, length, start, window, chunk)
    bounds = (quotient(position + ranks - 1 - rank, ranks) for position in (earliest[:, 0], start + length))
    keys, values, place = gather_pages(kv, page_table, next(bounds), next(bounds), None)
    key_position = (place * ranks + rank)[:, None]
    grouped = queries.view(rows, stride, kv_heads, -1, size).permute(0, 2, 3, 1, 4) * scale
    pieces = []
    for first in range(0, stride, _QUERIES_AT_ONCE):
        own = slice(first, first + _QUERIES_AT_ONCE)
        piece, behind = grouped[:, :, :, own], (positions[:, own, None] - key_position)[:, None, None]
        visible = (behind >= 0) & (key_position >= earliest[:, own, None])[:, None, None]
        scores = (piece.flatten(2, 3) @ keys.mT).unflatten(2, piece.shape[2:4])
        if slopes is not None:
            scores = scores - slopes.view(kv_heads, -1, 1, 1) * behind
        scores = torch.where(visible, scores, _MASKED)
        peak = scores.amax(-1, keepdim=True)
        weights = torch.where(visible, (scores - peak).exp(), 0.0)
        total = weights.sum(-1, keepdim=True).clamp(min=1)
        pieces.append(torch.cat(((weights.flatten(2, 3) @ values).view(piece.shape) / total, peak + total.log()), -1))
    attended = torch.cat(pieces, dim=3).permute(0, 3, 1, 2, 4).flatten(2)
    return torch.where((index < length[:, None])[:, :, None], attended, 0.0).flatten(0, 1)


def _sight(index: Tensor, length: Tensor, start: Tensor, window: int, chunk: int) -> tuple[Tensor, Tensor]:
    """Each token's position, and the earliest that it sees, [rows, stride]."""
    # Padding stands where its row's last token does, so that it has something to see in any window.
    positions = start[:, None] + index.minimum((length[:, None] - 1).clamp(min=0))
    earliest = (positions - window + 1).clamp(min=0) if window else torch.zeros_like(positions)
    return positions, earliest.maximum(positions - positions % chunk) if chunk else earliest


def gather_pages(kv: Tensor, page_table: Tensor, first: Tensor, end: Tensor, span: int | None) -> tuple[Tensor, ...]:
    """The pages that hold `span` positions from each row's `first`, or all of them.

    -> keys and values [rows, KV heads, keys, head size], and their positions [rows, keys]
    """
    width, page_size = page_table.shape[1], kv.shape[3]
    count = width if span is None else min(width, -(-(span - 1) // page_size) + 1)
    steps = torch.arange(count * page_size, dtype=torch.int32, device=kv.device)
    first_page = quotient(first[:, None], page_size)
    table = page_table.gather(1, (first_page + steps[:count]).clamp(max=width - 1).long())
    pages = kv[table].permute(2, 0, 3, 1, 4, 5).flatten(3, 4).float()
    position = first_page * page_size + steps
    # Select, don't multiply: what lies outside a sequence is stale, and may be NaN.
    held = (position >= first[:, None]) & (position < end[:, None])
    return (*torch.where(held[:, None, :, None], pages, 0.0), position)
