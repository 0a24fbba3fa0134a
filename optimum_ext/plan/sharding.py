"""Which rank does what.

A pipeline stage has tp_degree * ep_degree consecutive ranks. All of them split its heads, dense MLPs and vocabulary.
Each run of tp_degree of them has experts of its own, and splits their width.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map

from ..configs.resolved import ResolvedConfig
from ..modeling.decoder import Decoder, Module
from ..modeling.layers.attention import Attention
from ..modeling.layers.block import Block
from ..modeling.layers.experts import Mixture
from ..modeling.layers.mlp import MLP
from ..modeling.layers.norm import AcrossRanks, Norm
from ..modeling.layers.ranks import Ranks
from ..modeling.weights import Group, ShardedWeight, Slice, StoredTensor, Weight
from ..ops.graph import Weights
from ..quantization.matrix import Quantized, codes_of, from_codes
from ..quantization.scheme import Scheme


@dataclass(frozen=True)
class RankPlacement:
    """A rank's."""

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
        """Within its stage."""
        return self.rank % self.width

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.stages - 1

    def layers(self, count: int) -> range:
        """Where they don't divide, the earlier stages take one more."""
        size, more = divmod(count, self.stages)
        return range(*(stage * size + min(stage, more) for stage in (self.stage, self.stage + 1)))


@dataclass(frozen=True)
class Heads:
    """A rank's. All ranks have as many, so that they share a graph: queries are padded, and KV heads are copied."""

    queries: Slice
    kv: Slice

    @classmethod
    def of(cls, attention: Attention, width: int, index: int) -> "Heads":
        group, copies = attention.heads // attention.kv_heads, copies_of(attention, width)
        if not copies:
            kv = Slice.share(attention.kv_heads, width, index)
            return cls(kv.times(group), kv)
        kv, own = (
            Slice.share(attention.kv_heads, attention.kv_heads, index // copies),
            Slice.share(group, copies, index % copies),
        )
        first = kv.start * group
        return cls(Slice(first + own.start * len(kv), first + own.stop * len(kv), own.size), kv)


def copies_of(attention: Attention, width: int) -> int:
    """How many ranks have one KV head and share its queries, or 0 if a rank has several."""
    return width // attention.kv_heads


_BLOCK = 32  # codes that an integer kernel takes at once


def shard_decoder(decoder: Decoder, config: ResolvedConfig, index: int) -> Decoder:
    """Every index gives the same graphs, and only other parts of the weights."""
    if config.ranks_per_stage == 1:
        return decoder
    cutter = _Cutter(config, index)
    decoder = replace(decoder, blocks=tuple(map(cutter.block, decoder.blocks)))
    if not config.vocab_parallel:
        return decoder
    ranks, embedding, head = Ranks(config.ranks_per_stage), decoder.embedding, decoder.head
    slices = {"vocab": Slice.share(head.layer.vocabulary, ranks.count, index)}
    tables, output = (
        cutter.cut(own, slices) | {"group": Group(ranks.count)} for own in (embedding.weights, head.weights)
    )
    return replace(
        decoder,
        embedding=Module(embedding.name, replace(embedding.layer, ranks=ranks), tables),
        head=Module(head.name, replace(head.layer, ranks=ranks), output),
    )


def slice_tensor(whole: Tensor, slices: Sequence[Slice]) -> Tensor:
    """Of its leading axes."""
    own = whole[tuple(slice(take.start, take.stop) for take in slices)]
    padding = [0, 0] * (whole.dim() - len(slices))
    padding += [amount for take in reversed(slices) for amount in (0, take.size - len(take))]
    return (functional.pad(own, padding) if any(padding) else own).contiguous()


def slice_quantized(whole: Quantized[Tensor], slices: Sequence[Slice], scheme: Scheme) -> Quantized[Tensor]:
    """In the slice's own scheme, and with the same values. Padding has a scale of 0."""
    rows, own = slices
    whole = whole.map(lambda part: slice_tensor(part, [rows, Slice(0, part.shape[1], part.shape[1])]))
    if len(own) == own.size == whole.depth:
        return whole
    assert whole.scales is not None
    at = (own.start + torch.arange(own.size, device="cpu")).clamp(max=whole.depth - 1)
    groups, is_held = at[:: scheme.group] // whole.scheme.group, torch.arange(own.size, device="cpu") < len(own)
    zeros = None if whole.zeros is None else whole.zeros[:, groups]
    codes = slice_tensor(codes_of(whole), [Slice(0, rows.size, rows.size), own])
    last = len(own) // scheme.group  # the group in which the padding begins
    codes[:, len(own) :] = scheme.middle if zeros is None else zeros[:, min(last, len(groups) - 1), None]
    return from_codes(scheme, codes, whole.scales[:, groups] * is_held[:: scheme.group], zeros)


class _Cutter:
    def __init__(self, config: ResolvedConfig, index: int) -> None:
        self._config, self._index = config, index
        self._ranks = Ranks(config.ranks_per_stage, config.rpl_reduce_dtype)
        self._group = {"group": Group(self._ranks.count)}
        # Blocks that had one scheme of positions still have one, and so one table a step.
        self._positions = cache(lambda positions, heads: positions.for_heads(heads))

    def block(self, module: Module[Block]) -> Module[Block]:
        block, weights = module.layer, module.weights
        attention, first = self._attention(block.attention, weights["attention"]["layer"])
        mlp, second = self._feed_forward(block.mlp, weights["mlp"]["layer"])
        own = {
            name: weights[name] | self._group | {"layer": cut} for name, cut in (("attention", first), ("mlp", second))
        }
        return Module(module.name, replace(block, attention=attention, mlp=mlp, ranks=self._ranks), own)

    def cut(self, weights: Weights, slices: dict[str, Slice]) -> Weights:
        """Along the axes with these names."""

        def of(part: StoredTensor) -> tuple[Slice, ...]:
            if part.axes == ("hidden",):  # a bias on what the ranks sum, which only one may add
                return (Slice(0, part.shape[0] * (self._index == 0), part.shape[0]),)
            return tuple(
                slices.get(axis, Slice(0, size, size)) for axis, size in zip(part.axes, part.shape, strict=True)
            )

        return tree_map(
            lambda weight: ShardedWeight(weight.parts, weight.stacked, tuple(map(of, weight.parts))), weights
        )

    def _attention(self, attention: Attention, weights: Weights) -> tuple[Attention, Weights]:
        each = [Heads.of(attention, self._ranks.count, index) for index in range(self._ranks.count)]
        own, size, kv_group = each[self._index], attention.head_size, Ranks(self._config.num_cores_per_group)
        slices = {"heads": own.queries.times(size), "kv_heads": own.kv.times(size)}
        cut = self.cut({name: held for name, held in weights.items() if name != "norms"}, slices)
        cut["norms"] = list(weights["norms"])
        norms: dict[str, Any] = {}
        for at, name in enumerate(("query_norm", "key_norm", "value_norm")):
            if _spans_heads(norm := getattr(attention, name), size):
                columns = tuple((heads.kv if at else heads.queries).times(size) for heads in each)
                norms[name] = AcrossRanks(norm, Ranks(self._ranks.count), columns)
                cut["norms"][at] = {"norm": weights["norms"][at]} | self._group
        attending = own.queries
        if kv_group.count > 1:
            cut["group"] = Group(kv_group.count)
            attending = replace(
                own.kv.times(attention.heads // attention.kv_heads), size=kv_group.count * own.queries.size
            )
        positions = self._positions(attention.positions, attending)
        return replace(
            attention, heads=own.queries.size, kv_heads=own.kv.size, positions=positions, kv_group=kv_group, **norms
        ), cut

    def _feed_forward(self, layer: MLP | Mixture, weights: Weights) -> tuple[MLP | Mixture, Weights]:
        return self._mixture(layer, weights) if isinstance(layer, Mixture) else self._mlp(layer, weights)

    def _mlp(self, mlp: MLP, weights: Weights) -> tuple[MLP, Weights]:
        take = _share_width(mlp.width, self._ranks.count, self._index, weights)
        return replace(mlp, width=take.size), self.cut(weights, {"mlp": take})

    def _mixture(self, mixture: Mixture, weights: Weights) -> tuple[Mixture, Weights]:
        """Every rank has the whole router."""
        tp_degree, ep_degree = self._config.tp_degree, self._config.ep_degree
        width = _share_width(mixture.width, tp_degree, self._index % tp_degree, weights["experts"])
        own = Slice.share(mixture.router.experts, ep_degree, self._index // tp_degree)

        def held(stack: Weight) -> ShardedWeight:
            (slices,) = self.cut({"one": Weight(stack.parts[:1])}, {"mlp": width})["one"].slices
            nothing, blanks = tuple(replace(take, start=0, stop=0) for take in slices), own.size - len(own)
            parts = stack.parts[own.start : own.stop] + stack.parts[:1] * blanks
            return ShardedWeight(parts, True, (slices,) * len(own) + (nothing,) * blanks)

        cut = weights | {"experts": list(map(held, weights["experts"]))} | (self._group if ep_degree > 1 else {})
        if mixture.shared:
            shared, cut["shared"] = self._mlp(mixture.shared, weights["shared"])
            mixture = replace(mixture, shared=shared)  # type: ignore[arg-type]
        return replace(mixture, width=width.size, ep_degree=ep_degree, tp_degree=tp_degree), cut


def _share_width(width: int, ranks: int, index: int, weights: Any) -> Slice:
    """Of quantized weights, in whole blocks: a share that began inside one would need a scale for each few codes."""
    in_blocks = ranks > 1 and 2 * width >= _BLOCK * ranks and any(own.scheme for own in tree_leaves(weights))
    return Slice.share(width, ranks, index, _BLOCK if in_blocks else 1)


def _spans_heads(norm: Norm, head_size: int) -> bool:
    sizes = [getattr(norm, "size", 0), *(max(weight.shape) for weight in tree_leaves(norm.declare("")))]
    return max(sizes) > head_size
