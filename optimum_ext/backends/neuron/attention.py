"""Attention as a Neuron program has it: over the pages as they were before the step, and over the step's own tokens.

A program writes its cache last, since reading a pool after writing it may make the compiler copy the pool. Products are
in the model's dtype, and the softmax is in float32.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops.attention import MASKED, SCALE_BYTES, softmax_with_sinks
from ...ops.library import declare, quotient

# A row's queries are cut into this many blocks, and each skips the keys after it. More would mean more nodes.
_BLOCKS, _LEAST_BLOCK, _LARGEST_BLOCK = 4, 128, 1024

# What this step stores in a cache tensor, [tokens, KV heads, size]. Joining a program puts that in this op's place.
newest = declare(
    "newest(Tensor cache, int tokens) -> Tensor",
    lambda cache, tokens: cache.new_empty((tokens, cache.shape[1], cache.shape[3])),
)


class Context(NamedTuple):
    """The arguments that `paged_attention` and `partial_attention` share, after the queries."""

    key_cache: Tensor
    value_cache: Tensor
    offset: Tensor
    length: Tensor
    start: Tensor
    page_table: Tensor
    slopes: Tensor | None
    scale: float
    window: int
    chunk: int
    softcap: float
    ahead: Tensor | None = None  # as `lookahead_attention` takes it

    @property
    def reach(self) -> int:
        """The most positions that a token sees, or 0 for all."""
        return min(self.window or self.chunk, self.chunk or self.window)

    def earliest(self, positions: Tensor) -> Tensor:
        """The first position that a token at each of these sees."""
        earliest = (positions - self.window + 1).clamp(min=0) if self.window else positions * 0
        return earliest.maximum(positions - positions % self.chunk) if self.chunk else earliest


class Keys(NamedTuple):
    """A run of keys and values, each [rows * KV heads, keys, head size]."""

    keys: Tensor
    values: Tensor
    positions: Tensor  # [rows, keys]
    is_held: Tensor  # as `positions`: the key is the row's, and this rank's to attend to

    def part(self, first: int, end: int) -> "Keys":
        return Keys(*(field[:, first:end] for field in self))


@dataclass(frozen=True)
class Attention:
    dtype: torch.dtype
    is_fresh: bool  # rows start at position 0, so no page is read

    def paged(self, queries: Tensor, *arguments: Any) -> Tensor:
        """`ops.paged_attention`, but for padding, which gives any finite values."""
        return self._attend(queries, Context(*arguments[:-1]), arguments[-1], None)

    def lookahead(self, queries: Tensor, *arguments: Any) -> Tensor:
        *context, sinks, ahead = arguments
        return self._attend(queries, Context(*context)._replace(ahead=ahead), sinks, None)

    def partial(self, queries: Tensor, *arguments: Any) -> Tensor:
        *context, group, ranks = arguments
        return self._attend(queries, Context(*context), None, (group[:1], ranks))

    def new_keys(self, context: Context, tokens: int, shard: tuple[Tensor, int] | None = None) -> Keys:
        """The step's own keys. Each rank of a KV group has them all, but attends only to those that it stores."""
        rows = len(context.start)
        index = indices(tokens // rows, context.start)
        positions = context.start[:, None] + index
        keys, values = (self._widened(newest(cache, tokens)).unflatten(0, (rows, -1)) for cache in context[:2])
        if tokens > rows:  # no token sees the padding after it, but 0 times infinity is NaN
            values = torch.where((index < context.length[:, None])[:, :, None, None], values, 0.0)
        is_held = positions % shard[1] == shard[0] if shard else positions >= 0
        return Keys(keys.transpose(1, 2).flatten(0, 1), values.transpose(1, 2).flatten(0, 1), positions, is_held)

    def old_keys(self, context: Context, shard: tuple[Tensor, int] | None = None) -> Keys:
        """The keys before the step, from as many pages as a window can span."""
        start, table, ranks = context.start[:, None], context.page_table, shard[1] if shard else 1
        (rows, width), span = table.shape, context.key_cache.shape[2] * ranks
        count = min(width, -(-context.reach // span) + 1) if context.reach else width
        positions = indices(count * span // ranks, start)[None] * ranks + (shard[0] if shard else 0)
        earliest = context.earliest(start)
        if count < width:
            first = quotient(earliest, span)
            places = (first + indices(count, start)).clamp(max=width - 1) + indices(rows, start)[:, None] * width
            table, positions = table.flatten().index_select(0, places.flatten()), positions + first * span
        is_held = (positions >= earliest) & (positions < start)

        def read(cache: Tensor) -> Tensor:
            pages = cache.index_select(0, table.flatten()).unflatten(0, (rows, count))
            return self._widened(pages.transpose(1, 2).flatten(2, 3))

        # Not a product: a slot outside the sequence is stale, and may be NaN.
        values = torch.where(is_held[:, None, :, None], read(context.value_cache), 0.0)
        return Keys(read(context.key_cache).flatten(0, 1), values.flatten(0, 1), positions.expand(rows, -1), is_held)

    def _widened(self, stored: Tensor) -> Tensor:
        if stored.dtype != torch.int8:
            return stored
        # bfloat16 holds a byte and a scale exactly, but float16 lacks a scale's range.
        wide = stored.to(torch.bfloat16 if self.dtype == torch.bfloat16 else torch.float32)
        return (wide[..., :-SCALE_BYTES] * (wide[..., -2:-1] * wide[..., -1:].exp2())).to(self.dtype)

    def _attend(
        self, queries: Tensor, context: Context, sinks: Tensor | None, shard: tuple[Tensor, int] | None
    ) -> Tensor:
        (tokens, _, size), rows, kv_heads = queries.shape, len(context.start), context.key_cache.shape[1]
        stride, reach, ahead = tokens // rows, context.reach, context.ahead
        scaled = (queries * context.scale).to(self.dtype).reshape(rows, stride, kv_heads, -1)
        grouped = scaled.transpose(1, 2).reshape(rows * kv_heads, -1, size)  # each token's heads are consecutive
        group, new = grouped.shape[1] // stride, self.new_keys(context, tokens, shard)
        old = [] if self.is_fresh else [self.old_keys(context, shard)]
        pieces, block = [], min(max(-(-stride // _BLOCKS), _LEAST_BLOCK), _LARGEST_BLOCK)
        for first in range(0, stride, block):
            end, seen_from = min(first + block, stride), first - reach + 1 if reach else -1
            runs = [*(old if seen_from < 0 else ()), new.part(max(seen_from, 0), end if ahead is None else stride)]
            piece, at = grouped[:, first * group : end * group], new.positions[:, first:end]
            in_block = context if ahead is None else context._replace(ahead=ahead.view(rows, stride, 1)[:, first:end])
            pieces.append(self._block(piece, at, runs, in_block, sinks, shard is not None))
        attended = torch.cat(pieces, dim=1).view(rows, kv_heads, stride, -1)
        return attended.transpose(1, 2).reshape(tokens, -1).float()

    def _block(
        self, queries: Tensor, at: Tensor, runs: list[Keys], context: Context, sinks: Tensor | None, is_partial: bool
    ) -> Tensor:
        """queries[rows * KV heads, n * group, head size], which are `at` positions [rows, n] -> the same shape"""
        positions = torch.cat([run.positions for run in runs], dim=1)[:, None]
        is_held = torch.cat([run.is_held for run in runs], dim=1)[:, None]
        behind = at[:, :, None] - positions
        is_visible = is_held & (behind >= (0 if context.ahead is None else -context.ahead))
        if context.reach:
            is_visible = is_visible & (positions >= context.earliest(at)[:, :, None])
        is_visible, (rows, count), kv_heads = is_visible[:, None, :, None], at.shape, context.key_cache.shape[1]

        scores = torch.cat([queries.bmm(run.keys.mT) for run in runs], dim=2).float()
        scores = scores.view(rows, kv_heads, count, -1, scores.shape[2])
        if context.softcap:
            scores = (scores / context.softcap).tanh() * context.softcap
        if context.slopes is not None:
            scores = scores - context.slopes.view(kv_heads, 1, -1, 1) * behind[:, None, :, None]
        scores = torch.where(is_visible, scores, MASKED)
        if not is_partial:
            by_head = None if sinks is None else sinks.view(kv_heads, 1, -1, 1)
            return self._weighted_sum(softmax_with_sinks(scores, by_head), runs)
        peak = scores.amax(-1, keepdim=True)
        weights = torch.where(is_visible, (scores - peak).exp(), 0.0)
        total = weights.sum(-1, keepdim=True).clamp(min=1)
        log = (peak + total.log()).view(len(queries), -1, 1)
        return torch.cat((self._weighted_sum(weights / total, runs).float(), log), dim=2)

    def _weighted_sum(self, weights: Tensor, runs: list[Keys]) -> Tensor:
        flat = weights.to(self.dtype).reshape(len(runs[0].keys), -1, weights.shape[-1])
        parts = flat.split([run.values.shape[1] for run in runs], dim=2)
        first, *others = (part.bmm(run.values) for part, run in zip(parts, runs, strict=True))
        return sum(others, first)


def indices(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device)
