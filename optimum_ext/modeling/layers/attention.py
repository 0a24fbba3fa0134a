"""Causal self-attention with grouped KV heads, over paged KV."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...ops.attention import SCALE_BYTES
from ...ops.graph import Operand, Weights
from ...ops.library import quotient
from ..weights import StoredTensor, Weight, join
from .linear import declare_linear, linear
from .norm import Norm
from .positions import NO_POSITIONS, Positions
from .ranks import SINGLE_RANK, Ranks
from .step import PER_ROW, CacheSpec, Inputs, PagedCache, StepInputs, WindowedCache


@dataclass(frozen=True)
class Attention:
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    positions: Positions = NO_POSITIONS
    qkv_bias: bool = False
    output_bias: bool = False
    scale: float | None = None  # of the scores; by default 1 / sqrt(head_size)
    window: int = 0  # positions that a token sees, itself included; 0 is all
    chunk: int = 0  # a token sees only its own run of this many positions; 0 is all
    query_norm: Norm = Norm()  # noqa: RUF009  (frozen)
    key_norm: Norm = Norm()  # noqa: RUF009
    value_norm: Norm = Norm()  # noqa: RUF009
    kv_group: Ranks = SINGLE_RANK  # under flash decoding, the ranks that share a KV head and split its positions
    kv_dtype: torch.dtype | None = None  # int8, or None for the model's

    def declare(self, name: str) -> Weights:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        q = declare_linear(f"{name}.q_proj", self.qkv_bias, heads=queries, hidden=self.hidden)
        k = declare_linear(f"{name}.k_proj", self.qkv_bias, kv_heads=keys, hidden=self.hidden)
        v = declare_linear(f"{name}.v_proj", self.qkv_bias, kv_heads=keys, hidden=self.hidden)
        return {
            "qkv": {kind: join(q[kind], k[kind], v[kind]) for kind in q},
            "norms": [norm.declare(f"{name}.{letter}_norm") for letter, norm in zip("qkv", self._norms, strict=True)],
            "output": declare_linear(f"{name}.o_proj", self.output_bias, hidden=self.hidden, heads=queries),
        }

    def declare_kv_scales(self, layer: int) -> Weight:
        """The static int8 scales: one for each channel of the keys, and then of the values."""
        shape = (self.kv_heads * self.head_size,)
        names = (f"layers.{layer}.{half}" for half in ("keys", "values"))
        return Weight(
            tuple(StoredTensor(name, shape, ("kv_heads",), float32=True, is_calibrated=True) for name in names)
        )

    def cache(self, dtype: torch.dtype) -> CacheSpec:
        """The cache of a model in this dtype. The ranks of a KV group each hold their share of a page's slots."""
        size = self.head_size + (SCALE_BYTES if self.kv_dtype else 0)
        if window := min(self.window or self.chunk, self.chunk or self.window):  # the nearer limit, if it has any
            return WindowedCache(self.kv_heads, size, self.kv_dtype or dtype, window)
        return PagedCache(self.kv_heads, size, self.kv_dtype or dtype)

    def inputs(self, dtype: torch.dtype) -> Inputs:
        table = Operand(self.positions.table_shape, torch.float32)
        rows = dict.fromkeys(("offset", "length", "start"), PER_ROW)
        return {"position_table": table, **rows, **self.cache(dtype).inputs}

    @property
    def _norms(self) -> tuple[Norm, ...]:
        return self.query_norm, self.key_norm, self.value_norm

    def __call__(self, weights: Weights, x: Tensor, step: StepInputs) -> Tensor:
        """[tokens, hidden] -> [tokens, hidden]"""
        widths = [heads * self.head_size for heads in (self.heads, self.kv_heads, self.kv_heads)]
        parts = linear(weights["qkv"], x, sum(widths)).split(widths, dim=1)
        queries, keys, values = (
            norm(norm_weights, part).unflatten(1, (-1, self.head_size))
            for norm, norm_weights, part in zip(self._norms, weights["norms"], parts, strict=True)
        )
        queries, keys, slopes = self.positions(queries, keys, step.position_table)
        write = ops.write_kv
        if is_scaled := "kv_scales" in weights:  # a rank's padding has zeros for scales
            key_scales, value_scales = weights["kv_scales"].view(2, self.kv_heads, -1).clamp(min=1e-20)
            queries, write = self._times(queries, key_scales), ops.write_scaled_kv
            keys, values = keys / key_scales, values / value_scales
        key_cache, value_cache, slots = step.cache["keys"], step.cache["values"], self._local_slots(weights, step.slots)
        write(key_cache, keys.contiguous(), slots)
        write(value_cache, values.contiguous(), slots)

        rows = step.offset, step.length, step.start, step.page_table
        context = (key_cache, value_cache, *rows, slopes, self.scale or self.head_size**-0.5, self.window, self.chunk)
        if self.kv_group.count == 1:
            attended = ops.paged_attention(queries.contiguous(), *context)
        else:
            attended = self._attend_across_ranks(weights, queries, context)
        if is_scaled:
            attended = self._times(attended, value_scales).flatten(1)
        return linear(weights["output"], attended, self.hidden)

    def _times(self, x: Tensor, scales: Tensor) -> Tensor:
        """Multiply each head by the scales, [KV heads, head size], of its KV head -> [tokens, heads, head size]"""
        by_kv_head = x.flatten(1).unflatten(1, (self.kv_heads, -1, self.head_size))
        return (by_kv_head * scales[:, None]).flatten(1, 2)

    def _local_slots(self, weights: Weights, slots: Tensor) -> Tensor:
        """Map slots to this rank's share of each page. Another rank's token goes to the scratch page."""
        if (count := self.kv_group.count) == 1:
            return slots
        return torch.where(slots % count == self.kv_group.index(weights), quotient(slots, count), 0)

    def _attend_across_ranks(self, weights: Weights, queries: Tensor, context: tuple[Any, ...]) -> Tensor:
        """Flash decoding: attend with the whole group's queries over this rank's positions, then merge the parts."""
        group, size = self.kv_group, self.head_size
        all_queries = group.gather_columns(weights, queries.flatten(1)).unflatten(1, (-1, size))
        partial = ops.partial_attention(all_queries, *context, weights["group"], group.count)  # type: ignore[call-arg]
        by_rank = group.gather_stacked(weights, partial).unflatten(2, (-1, size + 1))
        values, logs = by_rank.index_select(2, group.shard_indices(weights, self.heads)).split([size, 1], dim=3)
        return (values * logs.softmax(0)).sum(0).flatten(1)
