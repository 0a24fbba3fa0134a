"""Paged attention under a running softmax.

A tile is consecutive queries of one row and KV head, token by token and within a token head by head, so the heads that
share a key read it once. Where tiles are too few to fill the GPU, as in token generation, each is split over its
positions, and a second kernel merges the parts.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....ops import write_kv
from . import kernel
from .kernel import Kernel, int_tensor, random_tensor
from .kv import power_of_two

_PROGRAMS = 512  # that fill a GPU
_MOST_SPLITS = 32
_LEAST_POSITIONS = 256  # of a split: fewer would save less than the merge takes


class Tiles(NamedTuple):
    queries: int
    keys: int
    splits: int
    warps: int


@triton.jit
def _find_row(offset, rows, tile, GROUP: tl.constexpr, QUERIES: tl.constexpr):
    """The row that a tile belongs to. Row r's tiles begin at offset[r] * GROUP // QUERIES + r."""
    row = -1
    for first in range(0, rows, 128):
        each = first + tl.arange(0, 128)
        begins = tl.load(offset + each, each < rows, 0) * GROUP // QUERIES + each
        row += tl.sum(((each < rows) & (begins <= tile)).to(tl.int32))
    return row


@triton.jit
def _read(at, is_valid, dtype: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """Load keys or values, with zeros outside the sequence, where the cache is stale and may hold NaN."""
    across = tl.arange(0, PADDED)
    x = tl.load(at[:, None] + across[None, :], is_valid[:, None] & (across < SIZE)[None, :], 0)
    if at.dtype.element_ty == tl.int8:
        scale = tl.load(at + SIZE, is_valid, 0).to(tl.float32) * power_of_two(tl.load(at + SIZE + 1, is_valid, 0))
        x = x.to(tl.float32) * scale[:, None]
    return x.to(dtype)


@triton.jit(do_not_specialize=["tokens", "rows", "width"])
def _attend(
    queries, key_cache, value_cache, offset, length, start, page_table, slopes, sinks, group, ahead, bias, out, logs,
    scale, tokens, rows, width,
    WINDOW: tl.constexpr, CHUNK: tl.constexpr, SOFTCAP: tl.constexpr, RANKS: tl.constexpr, KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr, PAGE: tl.constexpr, SIZE: tl.constexpr, STORED: tl.constexpr, PADDED: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, REACH: tl.constexpr,
):  # fmt: skip
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row = _find_row(offset, rows, tile, GROUP, QUERIES)
    first_token = tl.load(offset + row)
    span = tl.load(offset + row + 1, row + 1 < rows, tokens) - first_token  # with its padding
    first_query = (tile - first_token * GROUP // QUERIES - row) * QUERIES
    if first_query >= span * GROUP:
        return
    query, across, count = first_query + tl.arange(0, QUERIES), tl.arange(0, PADDED), tl.load(length + row)
    index, head = query // GROUP, kv_head * GROUP + query % GROUP
    line = (first_token + index).to(tl.int64) * (KV_HEADS * GROUP) + head
    is_inside = (index < span)[:, None] & (across < SIZE)[None, :]
    q = tl.load(queries + line[:, None] * SIZE + across[None, :], is_inside, 0.0)
    if key_cache.dtype.element_ty != tl.int8:
        q = q.to(key_cache.dtype.element_ty)

    position = tl.load(start + row) + tl.minimum(index, tl.maximum(count - 1, 0))
    earliest, latest = tl.zeros_like(position), position
    if ahead is not None:
        latest += tl.load(ahead + first_token + index, index < count, 0)
    if WINDOW > 0:
        earliest = tl.maximum(position - WINDOW + 1, 0)
    if CHUNK > 0:
        earliest = tl.maximum(earliest, position - position % CHUNK)
    rank = 0
    if RANKS > 1:
        rank = tl.load(group)
    low = (tl.min(earliest) + RANKS - 1 - rank) // RANKS
    high = tl.where(first_query < count * GROUP, (tl.max(latest) + RANKS - rank) // RANKS, low)
    share = tl.cdiv(high - low, tl.num_programs(2) * KEYS) * KEYS
    low += split * share
    high = tl.minimum(high, low + share)

    peak, total = tl.full((QUERIES,), -1e30, tl.float32), tl.zeros((QUERIES,), tl.float32)
    if sinks is not None:  # a first score, which only one split counts
        peak = tl.where(split == 0, tl.load(sinks + head), peak)
        total = tl.where(split == 0, total + 1.0, total)
    result = tl.zeros((QUERIES, PADDED), tl.float32)
    for first in range(low, high, KEYS):
        place = first + tl.arange(0, KEYS)
        is_valid = place < high
        page = tl.load(page_table + row * width + place // PAGE, is_valid, 0).to(tl.int64)
        at = ((page * KV_HEADS + kv_head) * PAGE + place % PAGE) * STORED
        keys = _read(key_cache + at, is_valid, q.dtype, SIZE, PADDED)
        values = _read(value_cache + at, is_valid, q.dtype, SIZE, PADDED)
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1) * SOFTCAP
        key_position = (place * RANKS + rank)[None, :]
        if slopes is not None:
            scores -= tl.load(slopes + head)[:, None] * (position[:, None] - key_position)
        if bias is not None:
            behind = tl.minimum(tl.maximum(position[:, None] - key_position, -REACH), REACH)
            scores += tl.load(bias + head[:, None] * (2 * REACH + 1) + REACH + behind)
        is_seen = is_valid[None, :] & (key_position <= latest[:, None]) & (key_position >= earliest[:, None])
        scores = tl.where(is_seen, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fading = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        result = tl.dot(weights.to(q.dtype), values, result * fading[:, None], input_precision="ieee")
        peak, total = higher, total * fading + tl.sum(weights, 1)

    total = tl.maximum(total, 1.0)
    line += split.to(tl.int64) * tokens * (KV_HEADS * GROUP)
    result = tl.where((index < count)[:, None], result / total[:, None], 0.0)
    tl.store(out + line[:, None] * SIZE + across[None, :], result.to(out.dtype.element_ty), is_inside)
    of_padding = tl.where(split == 0, 0.0, -1e30)  # which merge to 0
    tl.store(logs + line, tl.where(index < count, peak + tl.log(total), of_padding), index < span)


@triton.jit
def _merge(parts, part_logs, out, logs, SIZE: tl.constexpr, PADDED: tl.constexpr, SPLITS: tl.constexpr):
    line, across = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    each = tl.arange(0, SPLITS) * tl.num_programs(0) + line
    split_logs = tl.load(part_logs + each)
    peak = tl.max(split_logs)
    weights = tl.exp(split_logs - peak)
    values = tl.load(parts + each[:, None] * SIZE + across[None, :], (across < SIZE)[None, :], 0.0)
    result = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + line * SIZE + across, result.to(out.dtype.element_ty), across < SIZE)
    tl.store(logs + line, peak + tl.log(tl.sum(weights)))


def _keys_in_tile(size: int, itemsize: int) -> int:
    row_bytes = triton.next_power_of_2(size) * itemsize  # what shared memory limits
    return 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16


def _choose(queries: Tensor, key_cache: Tensor, *others: Any) -> Tiles:
    _, offset, _, _, table, _, _, window, chunk, *_ = others
    (tokens, heads, size), rows, kv_heads = queries.shape, len(offset), key_cache.shape[1]
    keys = _keys_in_tile(size, queries.itemsize)
    if tokens * (heads // kv_heads) > 32 * rows:
        return Tiles(2 * keys, keys, 1, 8 if keys == 64 else 4)
    reach = min(filter(None, (table.shape[1] * key_cache.shape[2], window, chunk)))
    splits = max(1, min(reach // _LEAST_POSITIONS, _PROGRAMS // (rows * kv_heads), _MOST_SPLITS))
    return Tiles(16, keys, 1 << splits.bit_length() - 1, 4)


def _run(
    tiles: Tiles, queries: Tensor, key_cache: Tensor, value_cache: Tensor,
    offset: Tensor, length: Tensor, start: Tensor, table: Tensor,
    slopes: Tensor | None, scale: float, window: int, chunk: int, softcap: float,
    sinks: Tensor | None, ahead: Tensor | None = None,
    bias: Tensor | None = None, group: Tensor | None = None, ranks: int = 1,
) -> Tensor:  # fmt: skip
    (tokens, heads, size), (kv_heads, page, stored), rows = queries.shape, key_cache.shape[1:], len(offset)
    out, logs = torch.empty_like(queries), queries.new_empty((tokens, heads), dtype=torch.float32)
    parts = [logs.new_empty((tiles.splits, *result.shape)) if tiles.splits > 1 else result for result in (out, logs)]
    sizes = {"SIZE": size, "PADDED": max(16, triton.next_power_of_2(size))}
    kernel.launch(
        _attend, (tokens * (heads // kv_heads) // tiles.queries + rows, kv_heads, tiles.splits),
        queries, key_cache, value_cache, offset, length, start, table, slopes, sinks, group, ahead, bias, *parts,
        scale, tokens, rows, table.shape[1],
        WINDOW=window, CHUNK=chunk, SOFTCAP=softcap, RANKS=ranks, KV_HEADS=kv_heads, GROUP=heads // kv_heads, PAGE=page,
        STORED=stored, **sizes, QUERIES=tiles.queries, KEYS=tiles.keys, REACH=0 if bias is None else bias.shape[1] // 2,
        num_warps=tiles.warps, num_stages=2,
    )  # fmt: skip
    if tiles.splits > 1:
        kernel.launch(_merge, (tokens * heads,), *parts, out, logs, **sizes, SPLITS=tiles.splits, num_warps=1)
    return (out if group is None else torch.cat((out, logs[:, :, None]), 2)).flatten(1)


def _run_in_part(tiles: Tiles, *arguments: Any) -> Tensor:
    no_sinks_ahead_or_bias = [None] * 3
    return _run(tiles, *arguments[:-2], *no_sinks_ahead_or_bias, *arguments[-2:])


def _as_paged(
    qkv: Tensor, offset: Tensor, length: Tensor, bias: Tensor | None, heads: int, size: int, scale: float, window: int,
    precision: int,
) -> tuple[Any, ...]:  # fmt: skip
    """Bidirectional attention as `_run` takes it: each token's key and value are a page."""
    by_head, token = qkv.unflatten(1, (-1, size)), torch.arange(len(qkv), dtype=torch.int32, device=qkv.device)
    keys, values = (half[:, :, None].contiguous() for half in by_head[:, heads:].chunk(2, dim=1))
    ahead = (offset + length)[torch.searchsorted(offset, token, right=True) - 1] - 1 - token
    rows = offset, length, torch.zeros_like(length), offset[:, None] + token
    scoring = None, scale, window, 0, 0.0, None, ahead.clamp(max=window - 1) if window else ahead, bias
    return by_head[:, :heads].contiguous(), keys, values, *rows, *scoring


def _choose_bidirectional(
    qkv: Tensor, offset: Tensor, length: Tensor, bias: Any, heads: int, size: int, *_: Any
) -> Tiles:
    keys = _keys_in_tile(size, qkv.itemsize)
    return Tiles(keys if len(qkv) > 16 * len(offset) else 16, keys, 1, 4)


def _trial_bidirectional(qkv: Tensor, _: Tensor, __: Tensor, *rest: Any) -> tuple[Any, ...]:
    return random_tensor(qkv, 140, qkv.shape[1]) / 2, int_tensor(qkv, [0, 70]), int_tensor(qkv, [70, 3]), *rest


def _trial_with_lookahead(*arguments: Any) -> tuple[Any, ...]:
    return *_trial(*arguments)[:-1], int_tensor(arguments[0], [0, 2, 1, 0, 0, 1, 0, 0, 0, 0])


def _trial(queries: Tensor, cache: Tensor, *rest: Any) -> tuple[Any, ...]:
    """A test input: two rows at a stride of 5, over more than a tile of keys, on pages that are out of order."""
    heads, page = cache.shape[1:3]
    pages, size = -(-80 // page), queries.shape[2]
    caches = [cache.new_zeros((2 * pages, *cache.shape[1:])) for _ in range(2)]
    for target, vectors in zip(caches, random_tensor(cache, 2, 2 * pages * page, heads, size).float(), strict=True):
        write_kv(target, vectors, int_tensor(cache, range(2 * pages * page)))
    rows = ([0, 5], [5, 2], [70, 0], [range(2 * pages - 1, 0, -2), range(0, 2 * pages, 2)])
    return (
        random_tensor(queries, 10, *queries.shape[1:]) / 4,
        *caches,
        *(int_tensor(cache, column) for column in rows),
        *rest[5:],
    )


def _agrees_in_part(actual: Tensor, expected: Tensor, _: Tiles) -> bool:
    """Compare partial attention. A very low log would hide errors, and float32 may come from a narrower cache."""
    return kernel.is_near(actual.clamp(min=-10), expected.clamp(min=-10), share=0.01)


ATTEND = Kernel(_choose, _run, _trial)
ATTEND_IN_PART = Kernel(_choose, _run_in_part, _trial, _agrees_in_part)
ATTEND_AHEAD = Kernel(_choose, _run, _trial_with_lookahead)
ATTEND_BOTH_WAYS = Kernel(
    _choose_bidirectional, lambda tiles, *given: _run(tiles, *_as_paged(*given)), _trial_bidirectional
)
