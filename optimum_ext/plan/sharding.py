"""Sharding a model: which layers, heads, experts and slices of the weights each rank holds.

A pipeline stage has tp_degree * ep_degree consecutive ranks. All of them split its heads, dense MLPs and vocabulary.
Each run of tp_degree of them holds a subset of the experts, and splits their width.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map

from ..configs.resolved import ResolvedConfig
from ..modeling.decoder import Decoder, Module
from ..modeling.layers.attention import Attention
from ..modeling.layers.block import Block
from ..modeling.layers.ends import Head
from ..modeling.layers.experts import Mixture
from ..modeling.layers.mixer import Mixer
from ..modeling.layers.mlp import MLP
from ..modeling.layers.norm import AcrossRanks, Norm
from ..modeling.layers.ranks import Ranks
from ..modeling.layers.recurrent import Mamba2
from ..modeling.weights import Group, ShardedWeight, Slice, StoredTensor, Weight
from ..ops.graph import Operand, Weights
from ..quantization.matrix import Quantized, codes_of, from_codes
from ..quantization.scheme import Scheme


@dataclass(frozen=True)
class RankPlacement:
    """A rank's position: its pipeline stage, and its index within that stage."""

    rank: int
    width: int  # ranks in a stage
    stages: int

    @classmethod
    def of(cls, config: ResolvedConfig, rank: int) -> "RankPlacement":
        return cls(rank, config.ranks_per_stage, config.pp_degree)

    @property
    def stage(self) -> int:
        return self.rank // self.width

    @property
    def index(self) -> int:
        return self.rank % self.width

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1

    def layers(self, decoder: Decoder) -> range:
        """This stage's blocks. The stages read about equal bytes of weights, and the last reads the head too."""
        if self.stages == 1:
            return range(len(decoder.blocks))
        blocks = [sum(_weight_bytes(each) for each in block.declared if not each.is_table) for block in decoder.blocks]
        head = sum(map(_weight_bytes, decoder.head.declared))
        before, starts, count = [0, *accumulate(blocks)], [0], len(blocks)
        for left in range(self.stages, 1, -1):  # each takes its share of what the earlier ones have left
            done = before[starts[-1]]
            # If the last stage's least is more than a share, the others divide the rest.
            goal = done + min((before[-1] + head - done) / left, (before[-2] - done) / (left - 1))
            _, end = min((abs(before[end] - goal), -end) for end in range(starts[-1] + 1, decoder.last_cut - left + 3))
            starts.append(-end)
        return range(*(*starts, count)[self.stage : self.stage + 2])


def _weight_bytes(weight: Weight) -> int:
    """About the bytes of a whole matrix in a model of 16 bits. Vectors don't count."""
    return Operand(weight.shape, torch.bfloat16, scheme=weight.scheme).nbytes if weight.is_matrix else 0


@dataclass(frozen=True)
class Heads:
    """A mixer's heads on one rank. Queries are padded and KV heads replicated, so that all ranks share a graph."""

    queries: Slice
    kv: Slice

    @classmethod
    def of(cls, mixer: Mixer, width: int, index: int) -> "Heads":
        group, copies = mixer.heads // mixer.kv_heads, copies_of(mixer, width)
        if not copies:
            kv = Slice.share(mixer.kv_heads, width, index)
            return cls(kv.times(group), kv)
        kv = Slice.share(mixer.kv_heads, mixer.kv_heads, index // copies)
        in_group = Slice.share(group, copies, index % copies)
        first = kv.start * group
        return cls(Slice(first + in_group.start * len(kv), first + in_group.stop * len(kv), in_group.size), kv)

    def along(self, axis: str, size: int, mixer: Mixer) -> Slice:
        """The rank's slice of an axis of this size, which is "heads" or "kv_heads" of the whole mixer."""
        return self.queries.times(size // mixer.heads) if axis == "heads" else self.kv.times(size // mixer.kv_heads)


def copies_of(mixer: Mixer, width: int) -> int:
    """How many ranks replicate each KV head and divide its queries, or 0 if a rank has several KV heads."""
    return width // mixer.kv_heads


_SUMMED_BIASES = (("hidden",), ("hidden", "experts"))  # the axes of a bias on what ranks sum, which only one may add
_BLOCKS = (64, 32)  # codes that an integer kernel takes at once, the faster first


def shard_decoder(decoder: Decoder, config: ResolvedConfig, index: int) -> Decoder:
    """The decoder of a stage's rank `index`. All ranks get the same graphs, with other slices of the weights."""
    if config.ranks_per_stage == 1:
        return decoder
    sharder = _Sharder(config, index)
    decoder = replace(decoder, blocks=tuple(map(sharder.block, decoder.blocks)))
    if not config.vocab_parallel:
        return decoder
    ranks, embedding, head = Ranks(config.ranks_per_stage), decoder.embedding, decoder.head
    assert isinstance(head.layer, Head)
    slices = _along("vocab", Slice.share(embedding.layer.vocabulary, ranks.count, index))
    group = {"group": Group(ranks.count)}
    tables, output = (sharder.shard(module.weights, slices) | group for module in (embedding, head))
    return replace(
        decoder,
        embedding=Module(embedding.name, replace(embedding.layer, ranks=ranks), tables),
        head=Module(head.name, replace(head.layer, ranks=ranks), output),
    )


def slice_tensor(whole: Tensor, slices: Sequence[Slice]) -> Tensor:
    """Slice a tensor's leading axes, and pad each with zeros to its slice's size."""
    shard = whole[tuple(slice(part.start, part.stop) for part in slices)]
    padding = [0, 0] * (whole.dim() - len(slices))
    padding += [amount for part in reversed(slices) for amount in (0, part.size - len(part))]
    return (functional.pad(shard, padding) if any(padding) else shard).contiguous()


def slice_quantized(whole: Quantized[Tensor], slices: Sequence[Slice], scheme: Scheme) -> Quantized[Tensor]:
    """Slice a quantized matrix into `scheme` without changing its values. Padding has a scale of 0."""
    rows, columns = slices
    whole = whole.map(lambda part: slice_tensor(part, [rows, Slice(0, part.shape[1], part.shape[1])]))
    if len(columns) == columns.size == whole.depth:
        return whole
    assert whole.scales is not None
    at = (columns.start + torch.arange(columns.size, device="cpu")).clamp(max=whole.depth - 1)
    groups, is_valid = (
        at[:: scheme.group] // whole.scheme.group,
        torch.arange(columns.size, device="cpu") < len(columns),
    )
    zeros = None if whole.zeros is None else whole.zeros[:, groups]
    codes = slice_tensor(codes_of(whole), [Slice(0, rows.size, rows.size), columns])
    last = len(columns) // scheme.group  # the group in which the padding begins
    codes[:, len(columns) :] = scheme.middle if zeros is None else zeros[:, min(last, len(groups) - 1), None]
    return from_codes(scheme, codes, whole.scales[:, groups] * is_valid[:: scheme.group], zeros)


class _Sharder:
    """Turns blocks into one rank's shards of them."""

    def __init__(self, config: ResolvedConfig, index: int) -> None:
        self._config, self._index = config, index
        self._ranks = Ranks(config.ranks_per_stage, config.rpl_reduce_dtype)
        self._group = {"group": Group(self._ranks.count)}
        # Blocks that shared a position encoding still share one, so that its table is computed once a step.
        self._positions = cache(lambda positions, heads: positions.for_heads(heads))

    def block(self, module: Module[Block]) -> Module[Block]:
        block, weights = module.layer, dict(module.weights)
        layers: dict[str, Any] = {}
        for name, shard in (("mixer", self._mixer), ("mlp", self._feed_forward)):
            if layer := getattr(block, name):
                layers[name], sharded = shard(layer, weights[name]["layer"])
                weights[name] = weights[name] | self._group | {"layer": sharded}
        return Module(module.name, replace(block, ranks=self._ranks, **layers), weights)

    def shard(self, weights: Weights, slice_of: Callable[[str, int], Slice | None]) -> Weights:
        """Shard weights along each axis for whose name and size there is a slice."""

        def slices_of(part: StoredTensor) -> tuple[Slice, ...]:
            whole = [Slice(0, size, size) for size in part.shape]
            if part.axes in _SUMMED_BIASES:
                return (Slice(0, part.shape[0] * (self._index == 0), part.shape[0]), *whole[1:])
            return tuple(
                each if (cut := slice_of(axis, each.size)) is None else cut
                for axis, each in zip(part.axes, whole, strict=True)
            )

        return tree_map(
            lambda weight: ShardedWeight(weight.parts, weight.stacked, tuple(map(slices_of, weight.parts))), weights
        )

    def _mixer(self, mixer: Mixer, weights: Weights) -> tuple[Mixer, Weights]:
        by_rank = [Heads.of(mixer, self._ranks.count, index) for index in range(self._ranks.count)]
        local = by_rank[self._index]
        sharded = self.shard(
            {name: value for name, value in weights.items() if name != "norms"},
            lambda axis, size: local.along(axis, size, mixer) if axis in ("heads", "kv_heads") else None,
        )
        changes: dict[str, Any] = {"heads": local.queries.size, "kv_heads": local.kv.size}
        if isinstance(mixer, Attention):
            changes |= self._attention(mixer, by_rank, weights["norms"], sharded)
        elif isinstance(mixer, Mamba2) and copies_of(mixer, self._ranks.count) > 1:  # its norm spans a group's heads
            columns = tuple(heads.queries.times(mixer.head_size) for heads in by_rank)
            changes["norm"] = AcrossRanks(mixer.norm, Ranks(self._ranks.count), columns)
            sharded["norm"] = {"norm": {}} | self._group
        return replace(mixer, **changes), sharded

    def _attention(
        self, attention: Attention, by_rank: list[Heads], norms: list[Weights], sharded: Weights
    ) -> dict[str, Any]:
        """Add an attention's norms and its KV group to its `sharded` weights. Returns the changes to its fields."""
        local, size, kv_group = by_rank[self._index], attention.head_size, Ranks(self._config.num_cores_per_group)
        sharded["norms"] = list(norms)
        changes: dict[str, Any] = {"kv_group": kv_group}
        for at, name in enumerate(("query_norm", "key_norm", "value_norm")):
            if _spans_heads(norm := getattr(attention, name), size):
                columns = tuple((heads.kv if at else heads.queries).times(size) for heads in by_rank)
                changes[name] = AcrossRanks(norm, Ranks(self._ranks.count), columns)
                sharded["norms"][at] = {"norm": norms[at]} | self._group
        attending = local.queries
        if kv_group.count > 1:
            sharded["group"] = Group(kv_group.count)
            group_queries = local.kv.times(attention.heads // attention.kv_heads)
            attending = replace(group_queries, size=kv_group.count * local.queries.size)
        return changes | {"positions": self._positions(attention.positions, attending)}

    def _feed_forward(self, layer: MLP | Mixture, weights: Weights) -> tuple[MLP | Mixture, Weights]:
        return self._mixture(layer, weights) if isinstance(layer, Mixture) else self._mlp(layer, weights)

    def _mlp(self, mlp: MLP, weights: Weights) -> tuple[MLP, Weights]:
        width = _share_width(mlp.width, self._ranks.count, self._index, weights)
        return replace(mlp, width=width.size), self.shard(weights, _along("mlp", width))

    def _mixture(self, mixture: Mixture, weights: Weights) -> tuple[Mixture, Weights]:
        """Shard the experts and their width. Every rank has the whole router."""
        tp_degree, ep_degree = self._config.tp_degree, self._config.ep_degree
        width = _share_width(mixture.width, tp_degree, self._index % tp_degree, weights["experts"])
        experts = Slice.share(mixture.router.experts, ep_degree, self._index // tp_degree)

        def shard_stack(stack: Weight) -> ShardedWeight:
            (slices,) = self.shard({"one": Weight(stack.parts[:1])}, _along("mlp", width))["one"].slices
            nothing, blanks = tuple(replace(axis, start=0, stop=0) for axis in slices), experts.size - len(experts)
            parts = stack.parts[experts.start : experts.stop] + stack.parts[:1] * blanks
            return ShardedWeight(parts, True, (slices,) * len(experts) + (nothing,) * blanks)

        sharded = weights | (self._group if ep_degree > 1 else {})
        sharded |= {
            name: list(map(shard_stack, weights[name])) for name in ("experts", "expert_biases") if name in weights
        }
        sharded |= self.shard(
            {name: weights[name] for name in ("down_biases", "from_latent") if name in weights}, lambda *_: None
        )
        if mixture.shared:
            shared, sharded["shared"] = self._mlp(mixture.shared, weights["shared"])
            mixture = replace(mixture, shared=shared)
        return replace(mixture, width=width.size, ep_degree=ep_degree, tp_degree=tp_degree), sharded


def _along(name: str, cut: Slice) -> Callable[[str, int], Slice | None]:
    return lambda axis, _: cut if axis == name else None


def _share_width(width: int, ranks: int, index: int, weights: Any) -> Slice:
    """A rank's slice of an MLP's width. Quantized weights split in whole blocks, which keeps their groups large."""
    groups = [weight.scheme.group for weight in tree_leaves(weights) if weight.scheme and ranks > 1]
    fitting = (size for size in _BLOCKS if groups and 2 * width >= size * ranks and size <= max(*groups, 32))
    return Slice.share(width, ranks, index, next(fitting, 1))


def _spans_heads(norm: Norm, head_size: int) -> bool:
    sizes = [getattr(norm, "size", 0), *(max(weight.shape) for weight in tree_leaves(norm.declare("")))]
    return max(sizes) > head_size
