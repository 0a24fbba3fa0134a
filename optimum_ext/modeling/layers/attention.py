"""Causal self-attention with grouped KV heads, over paged KV."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import ops
from ...ops.attention import SCALE_BYTES
from ...ops.graph import Operand, Weights
from ...ops.library import quotient
from ..weights import StoredTensor, Weight, declare
from .linear import declare_linear, join_linear, linear
from .mixer import Mixer
from .norm import Norm
from .positions import NO_POSITIONS, Positions
from .ranks import SINGLE_RANK, Ranks
from .step import PER_ROW, PER_TOKEN, CacheSpec, Inputs, PagedCache, SharedCache, StepInputs, WindowedCache


class Projected(NamedTuple):
    queries: Tensor  # [tokens, heads, head size]
    cached: list[Tensor]  # for each of the cache's tensors that the layer writes, [tokens, KV heads, head size]
    gates: Tensor | None = None  # [tokens, heads * head size]


@dataclass(frozen=True)
class Attention(Mixer):
    module_name = "self_attn"

    positions: Positions = NO_POSITIONS
    qkv_bias: bool = False
    output_bias: bool = False
    scale: float | None = None  # of the scores; by default 1 / sqrt(head_size)
    window: int = 0  # positions that a token sees, itself included; 0 is all
    chunk: int = 0  # a token sees only its own run of this many positions; 0 is all
    query_norm: Norm = Norm()  # noqa: RUF009  (frozen)
    key_norm: Norm = Norm()  # noqa: RUF009
    value_norm: Norm = Norm()  # noqa: RUF009
    softcap: float = 0.0  # scores are squeezed by a tanh to within this; 0 is no cap
    has_sinks: bool = False  # each head has a learned score, which joins its softmax and has no value
    is_gated: bool = False  # a sigmoid of one more projection scales each head's result
    values_from_keys: bool = False  # the keys' projection gives the values too
    kv_source: int | None = None  # an earlier layer, whose keys and values this one reads in place of its own
    kv_group: Ranks = SINGLE_RANK  # under flash decoding, the ranks that share a KV head and split its positions
    kv_dtype: torch.dtype | None = None  # int8, or None for the model's
    looks_ahead: bool = False  # an image's tokens all see each other

    def declare(self, name: str) -> Weights:
        parts = [
            declare_linear(f"{name}.{letter}_proj", self.qkv_bias, **{axis: width}, hidden=self.hidden)
            for letter, (axis, width) in self._projections.items()
        ]
        norms, queries = zip("qkv", self._norms, strict=True), self.heads * self.head_size
        weights: Weights = {
            "qkv": join_linear(*parts),
            "norms": [norm.declare(f"{name}.{letter}_norm") for letter, norm in norms],
            "output": declare_linear(f"{name}.o_proj", self.output_bias, hidden=self.hidden, heads=queries),
        }
        if self.has_sinks:
            weights["sinks"] = declare(f"{name}.sinks", float32=True, heads=self.heads)
        return weights

    def declare_kv_scales(self, layer: int) -> Weight:
        """The static int8 scales: one for each channel of each of the cache's tensors."""
        shape, owner = (self.kv_heads * self.head_size,), layer if self.kv_source is None else self.kv_source
        names = (f"layers.{owner}.{name}" for name in self._pages(torch.float32).tensors)
        return Weight(
            tuple(StoredTensor(name, shape, ("kv_heads",), float32=True, is_calibrated=True) for name in names)
        )

    def cache(self, dtype: torch.dtype) -> CacheSpec:
        """The ranks of a KV group each hold their share of a page's slots."""
        pages = self._pages(self.kv_dtype or dtype)
        return pages if self.kv_source is None else SharedCache(self.kv_source, pages)

    def inputs(self, dtype: torch.dtype) -> Inputs:
        table = Operand(self.positions.table_shape, torch.float32)
        rows = dict.fromkeys(("offset", "length", "start"), PER_ROW)
        ahead = {"ahead": PER_TOKEN} if self.looks_ahead else {}
        return {"position_table": table, **rows, **self.cache(dtype).inputs, **ahead}

    def operations(self, tokens: int, earlier: int) -> tuple[int, int]:
        ends = torch.arange(earlier + 1, earlier + tokens + 1, device="cpu")
        seen = (ends - 1) % self.chunk + 1 if self.chunk else ends
        seen = seen.clamp(max=self.window) if self.window else seen
        return 4 * int(seen.sum()) * self.heads * self.head_size, int(seen[-1])

    def __call__(self, weights: Weights, x: Tensor, step: StepInputs) -> Tensor:
        queries, cached, gates = self._project(weights, x)
        queries, keys, slopes = self.positions(queries, cached[0] if cached else None, step.position_table)
        cached, caches, write = [] if keys is None else [keys, *cached[1:]], list(step.cache.values()), ops.write_kv
        if is_scaled := "kv_scales" in weights:  # a rank's padding has zeros for scales
            scales = weights["kv_scales"].view(len(caches), self.kv_heads, -1).clamp(min=1e-20)
            queries, write = self._times(queries, scales[0]), ops.write_scaled_kv
            cached = [vectors / scales[index] for index, vectors in enumerate(cached)]
        slots = self._local_slots(weights, step.slots)
        for cache, vectors in zip(caches, cached, strict=False):
            write(cache, vectors.contiguous(), slots)

        rows = step.offset, step.length, step.start, step.page_table
        scoring = slopes, self.scale or self.head_size**-0.5, self.window, self.chunk, self.softcap
        context = caches[0], caches[-1], *rows, *scoring
        if self.looks_ahead:
            attended = ops.lookahead_attention(queries.contiguous(), *context, weights.get("sinks"), step.ahead)
        elif self.kv_group.count == 1:
            attended = ops.paged_attention(queries.contiguous(), *context, weights.get("sinks"))
        else:
            attended = self._attend_across_ranks(weights, queries, context)
        if is_scaled:
            attended = self._times(attended, scales[-1]).flatten(1)
        return self._output(weights, attended if gates is None else attended * gates.sigmoid())

    @property
    def _norms(self) -> tuple[Norm, ...]:
        return self.query_norm, self.key_norm, self.value_norm

    @property
    def _projections(self) -> dict[str, tuple[str, int]]:
        """The projections of the input, each with its axis and its width."""
        queries, keys = ("heads", self.heads * self.head_size), ("kv_heads", self.kv_heads * self.head_size)
        letters = "" if self.kv_source is not None else "k" if self.values_from_keys else "kv"
        return dict.fromkeys("qg" if self.is_gated else "q", queries) | dict.fromkeys(letters, keys)

    @property
    def _stored_size(self) -> int:
        return self.head_size + (SCALE_BYTES if self.kv_dtype else 0)

    def _pages(self, dtype: torch.dtype) -> CacheSpec:
        if window := min(self.window or self.chunk, self.chunk or self.window):  # the nearer limit, if it has any
            return WindowedCache(self.kv_heads, self._stored_size, dtype, window)
        return PagedCache(self.kv_heads, self._stored_size, dtype)

    def _project(self, weights: Weights, x: Tensor) -> Projected:
        widths = [width for _, width in self._projections.values()]
        parts = dict(zip(self._projections, linear(weights["qkv"], x, sum(widths)).split(widths, dim=1), strict=True))
        if "k" in parts:
            parts.setdefault("v", parts["k"])
        queries, *cached = (
            norm(norm_weights, parts[letter]).unflatten(1, (-1, self.head_size))
            for letter, norm, norm_weights in zip("qkv", self._norms, weights["norms"], strict=True)
            if letter in parts
        )
        return Projected(queries, cached, parts.get("g"))

    def _output(self, weights: Weights, attended: Tensor) -> Tensor:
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
        if self.has_sinks:  # once, and not on every rank
            logs = torch.cat((logs, weights["sinks"][:, None].expand_as(logs[:1])))
        return (values * logs.softmax(0)[: group.count]).sum(0).flatten(1)
