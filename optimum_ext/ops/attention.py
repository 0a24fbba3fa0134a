"""Ops on a layer's KV cache: two tensors, its keys and its values, each [pages, KV heads, page size, head size].

In an int8 cache each key or value is followed by two more signed bytes, m and e, and stands for its bytes times
m * 2^e. One that wasn't finite is zeros with m = e = 127: in float32 that scale is infinite, so it reads as NaN.
"""

import torch
from torch import Tensor

from ..errors import StepError
from .library import op, quotient

SCALE_BYTES = 2  # that follow each key and value of an int8 cache
MASKED = -1e30  # the score of a key that isn't seen

_LARGEST_BYTE, _LEAST_EXPONENT = 127, -64
_QUERIES_AT_ONCE = 256  # bounds the scores, which would otherwise grow with the square of the prompt


@op(lambda *_: None, mutates=("cache",))
def write_kv(cache: Tensor, vectors: Tensor, slots: Tensor) -> None:
    """Store keys or values, [tokens, KV heads, head size], in their slots. An int8 cache gets a scale for each."""
    _store(cache, _as_bytes(vectors, *_fitted_scale(vectors)) if cache.dtype == torch.int8 else vectors, slots)


@op(lambda *_: None, mutates=("cache",))
def write_scaled_kv(cache: Tensor, vectors: Tensor, slots: Tensor) -> None:
    """`write_kv` to an int8 cache, for vectors that are already divided by static scales. The stored scales are 1."""
    if cache.dtype != torch.int8:
        raise StepError(f"write_scaled_kv: cache has the wrong dtype. It is {cache.dtype}, and must be torch.int8.")
    one = torch.ones_like(vectors[..., :1])
    _store(cache, _as_bytes(vectors, one, one - 1), slots)


def _fitted_scale(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The m and e of the smallest scale that clips nothing. m is at least 64 unless the vector is nearly zero."""
    step = vectors.abs().amax(-1, keepdim=True) / _LARGEST_BYTE
    unit = (step / _LARGEST_BYTE).clamp(min=2.0 ** (_LEAST_EXPONENT - 1))
    # The comparison settles the power of two above the unit, so that the last digits of log2 don't matter.
    nearest = unit.log2().round()
    exponent = torch.where(unit < nearest.exp2(), nearest, nearest + 1)
    return (step / exponent.exp2()).ceil().clamp(1, _LARGEST_BYTE), exponent


def _as_bytes(vectors: Tensor, mantissa: Tensor, exponent: Tensor) -> Tensor:
    """[..., head size] -> [..., head size + SCALE_BYTES], whole numbers that are still floats."""
    finite = (vectors.abs() <= torch.finfo(torch.float32).max).all(-1, keepdim=True)
    rounded = (vectors / (mantissa * exponent.exp2())).round().clamp(-_LARGEST_BYTE, _LARGEST_BYTE)
    scale = torch.cat((mantissa, exponent), -1)
    return torch.cat((torch.where(finite, rounded, 0.0), torch.where(finite, scale, _LARGEST_BYTE)), -1)


def _store(cache: Tensor, vectors: Tensor, slots: Tensor) -> None:
    (_, heads, page_size, _), slots = cache.shape, slots[:, None]
    # Every leading axis is indexed: across a gap between indices, XLA would transpose the whole cache.
    head = torch.arange(heads, dtype=torch.int32, device=cache.device)
    cache[quotient(slots, page_size), head, slots % page_size] = vectors.to(cache.dtype)


@op(lambda queries, *_: queries.new_empty((queries.shape[0], queries.shape[1] * queries.shape[2])))
def paged_attention(
    queries: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    offset: Tensor,
    length: Tensor,
    start: Tensor,
    page_table: Tensor,
    slopes: Tensor | None,
    scale: float,
    window: int,
    chunk: int,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    """Causal attention. Padding gives zeros.

    queries[tokens, heads, head size] -> [tokens, heads * head size]

    A token sees the last `window` positions, within its own `chunk` of them; 0 is no limit. Pages before that are not
    read. With `slopes`, [heads], a score falls by its head's slope for each position that the key lies behind.
    A `softcap` other than 0 squeezes the scores to within it, by a tanh. `sinks`, [heads], are one more score for each
    head, which joins the softmax and has no value. The two caches may be one tensor.

    This portable form needs the rows at a fixed stride; a tuned one also takes them packed.
    """
    scoring = slopes, scale, window, chunk, softcap, sinks
    return _attend(queries, key_cache, value_cache, length, start, page_table, *scoring)


@op(lambda queries, *_: queries.new_empty((queries.shape[0], queries.shape[1] * queries.shape[2])))
def lookahead_attention(
    queries: Tensor, key_cache: Tensor, value_cache: Tensor,
    offset: Tensor, length: Tensor, start: Tensor, page_table: Tensor,
    slopes: Tensor | None, scale: float, window: int, chunk: int, softcap: float, sinks: Tensor | None,
    ahead: Tensor,
) -> Tensor:  # fmt: skip
    """`paged_attention` in which each token also sees the next ahead[tokens] of its row, as within an image."""
    scoring = slopes, scale, window, chunk, softcap, sinks
    return _attend(queries, key_cache, value_cache, length, start, page_table, *scoring, ahead=ahead)


@op(lambda queries, *_: queries.new_empty((queries.shape[0], queries.shape[1] * (queries.shape[2] + 1))))
def partial_attention(
    queries: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    offset: Tensor,
    length: Tensor,
    start: Tensor,
    page_table: Tensor,
    slopes: Tensor | None,
    scale: float,
    window: int,
    chunk: int,
    softcap: float,
    group: Tensor,
    ranks: int,
) -> Tensor:
    """`paged_attention` over one rank's positions. Rank p % ranks holds position p, at p // ranks in its cache.

    queries[tokens, heads, head size] -> [tokens, heads * (head size + 1)]

    After a head's values comes the log of its softmax's denominator, by which the ranks' results are weighed. It is
    very low where a token sees none of this rank's positions. Padding gives zeros. Whoever weighs them adds any sinks.
    """
    scoring = slopes, scale, window, chunk, softcap, None
    return _attend(queries, key_cache, value_cache, length, start, page_table, *scoring, (group[:1], ranks))


def _attend(
    queries: Tensor, key_cache: Tensor, value_cache: Tensor, length: Tensor, start: Tensor, page_table: Tensor,
    slopes: Tensor | None, scale: float, window: int, chunk: int, softcap: float, sinks: Tensor | None,
    shard: tuple[Tensor, int] | None = None, ahead: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """The body of `paged_attention`, or with `shard`, a rank and the number of ranks, of `partial_attention`."""
    rows, kv_heads, size = length.shape[0], key_cache.shape[1], queries.shape[2]
    stride, reach = queries.shape[0] // rows, min(window or chunk, chunk or window)
    index, end = torch.arange(stride, dtype=torch.int32, device=queries.device), start + length
    positions, earliest = _visible_range(index, length, start, window, chunk)
    grouped = queries.view(rows, stride, kv_heads, -1, size).permute(0, 2, 3, 1, 4) * scale
    if shard:
        rank, ranks = shard
        low, high = (quotient(position + ranks - 1 - rank, ranks) for position in (earliest[:, 0], end))
        keys, values, place = _gather_pages(key_cache, value_cache, page_table, low, high, None)
        key_position = place * ranks + rank
    pieces = []
    for first in range(0, stride, _QUERIES_AT_ONCE):
        part = slice(first, first + _QUERIES_AT_ONCE)
        piece = grouped[:, :, :, part]
        if not shard and (reach or not first):
            span = reach + (piece.shape[3] if ahead is None else stride - first) - 1 if reach else None
            keys, values, key_position = _gather_pages(
                key_cache, value_cache, page_table, earliest[:, first], end, span
            )
        behind = (positions[:, part, None] - key_position[:, None])[:, None, None]
        least = 0 if ahead is None else -ahead.view(rows, 1, 1, stride, 1)[:, :, :, part]
        visible = (behind >= least) & (key_position[:, None] >= earliest[:, part, None])[:, None, None]
        scores = (piece.flatten(2, 3) @ keys.mT).unflatten(2, piece.shape[2:4])
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        if slopes is not None:
            scores = scores - slopes.view(kv_heads, -1, 1, 1) * behind
        scores = torch.where(visible, scores, MASKED)
        if shard:
            peak = scores.amax(-1, keepdim=True)
            weights = torch.where(visible, (scores - peak).exp(), 0.0)
            total = weights.sum(-1, keepdim=True).clamp(min=1)
            result = (weights.flatten(2, 3) @ values).view(piece.shape) / total
            pieces.append(torch.cat((result, peak + total.log()), -1))
        else:
            weights = softmax_with_sinks(scores, None if sinks is None else sinks.view(kv_heads, -1, 1, 1))
            pieces.append((weights.flatten(2, 3) @ values).view(piece.shape))
    attended = torch.cat(pieces, dim=3).permute(0, 3, 1, 2, 4).flatten(2)
    return torch.where((index < length[:, None])[:, :, None], attended, 0.0).flatten(0, 1)


def softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """Each key's weight, from scores[..., keys] and sinks that broadcast to [..., 1]."""
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat((scores, sinks.expand(*scores.shape[:-1], 1)), -1).softmax(-1)[..., :-1]


def _visible_range(index: Tensor, length: Tensor, start: Tensor, window: int, chunk: int) -> tuple[Tensor, Tensor]:
    """Each token's position, and the earliest that it sees, [rows, stride]."""
    # Padding stands where its row's last token does, so that it has something to see in any window.
    positions = start[:, None] + index.minimum((length[:, None] - 1).clamp(min=0))
    earliest = (positions - window + 1).clamp(min=0) if window else torch.zeros_like(positions)
    return positions, earliest.maximum(positions - positions % chunk) if chunk else earliest


def _gather_pages(
    key_cache: Tensor, value_cache: Tensor, page_table: Tensor, first: Tensor, end: Tensor, span: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Read the pages that hold `span` positions from each row's `first`, or with no span all of them.

    -> keys and values [rows, KV heads, keys, head size], and their positions [rows, keys]
    """
    width, page_size = page_table.shape[1], key_cache.shape[2]
    count = width if span is None else min(width, -(-(span - 1) // page_size) + 1)
    steps = torch.arange(count * page_size, dtype=torch.int32, device=key_cache.device)
    first_page = quotient(first[:, None], page_size)
    table = page_table.gather(1, (first_page + steps[:count]).clamp(max=width - 1).long())
    position = first_page * page_size + steps
    is_valid = ((position >= first[:, None]) & (position < end[:, None]))[:, None, :, None]

    def read(cache: Tensor) -> Tensor:
        vectors = cache[table].transpose(1, 2).flatten(2, 3).float()
        if cache.dtype == torch.int8:
            vectors = vectors[..., :-SCALE_BYTES] * (vectors[..., -2:-1] * vectors[..., -1:].exp2())
        return torch.where(
            is_valid, vectors, 0.0
        )  # not a product: a slot outside the sequence is stale, and may be NaN

    return read(key_cache), read(value_cache), position
