"""The plan of a model: its architecture, its config and its graphs. Making one loads no weights."""

import math
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from fractions import Fraction
from functools import cached_property

import torch

from ..artifact.source import Source
from ..backends.backend import AttentionShape, Backend
from ..backends.registry import backend_for
from ..backends.stage import GraphCall, StageGraphs
from ..configs.resolved import ResolvedConfig
from ..configs.validated import suggest
from ..errors import IncompatibleConfigError
from ..modeling.decoder import AnyStage, Decoder
from ..modeling.layers.positions import Alibi
from ..modeling.layers.step import CacheSpec
from ..modeling.layout import Layout
from ..modeling.weights import Group, StoredTensor, Weight
from ..ops.collectives import GROUP_WORDS
from ..ops.graph import Graph, Operand
from .graphs import StageBuilder
from .precision import SETTINGS
from .sharding import RankPlacement, shard_decoder
from .torchrun import Torchrun


@dataclass(frozen=True)
class Plan:
    source: Source
    decoder: Decoder
    config: ResolvedConfig
    rank: int = 0
    replicas: int = 1  # copies of the model that share this host's memory

    @property
    def backend_class(self) -> type[Backend]:
        """The target's best back end, for facts about its device. `choose_backend` says which one would run."""
        return backend_for(self.config.target)

    @property
    def ranks_on_host(self) -> int:
        """Without torchrun, all ranks run here, whatever host an export was made for."""
        return self.config.local_ranks_size if Torchrun.find() else self.config.world_size

    @property
    def vocabulary(self) -> int:
        return self.decoder.embedding.layer.vocabulary

    @property
    def expert_share(self) -> Fraction | None:
        """Under a capacity factor, the share of a prompt's tokens that one expert takes."""
        factor = self.config.capacity_factor
        return self.decoder.expert_share(factor) if factor else None

    @property
    def attention_shapes(self) -> list[AttentionShape]:
        layers = (stage.layer.attention for stage in self.shard.blocks)
        return [
            AttentionShape(layer.heads, layer.head_size, layer.chunk, isinstance(layer.positions, Alibi))
            for layer in layers
        ]

    @cached_property
    def caches(self) -> list[CacheSpec]:
        """The cache of each of this rank's layers."""
        return [self.shard.blocks[index].layer.cache(self.config.torch_dtype) for index in self.layers]

    @cached_property
    def windows(self) -> tuple[int, ...]:
        """The window of each page group, with 0 for full attention. All ranks number the groups alike."""
        return tuple(sorted({stage.layer.cache(self.config.torch_dtype).window for stage in self.decoder.blocks}))

    def page_bytes(self) -> list[int]:
        """For each page group, the bytes that one page takes in all of this rank's layers."""
        return [
            sum(cache.saved(self.page_slots).nbytes for cache in self.caches if cache.window == window)
            for window in self.windows
        ]

    @property
    def place(self) -> RankPlacement:
        return RankPlacement.of(self.config, self.rank)

    @cached_property
    def shard(self) -> Decoder:
        """With every layer as this rank would have it. `layers` says which it has."""
        return shard_decoder(self.decoder, self.config, self.place.index)

    @property
    def layers(self) -> range:
        return self.place.layers(len(self.decoder.blocks))

    @property
    def embeds_on_host(self) -> bool:
        return self.place.is_first and self.config.embedding_on_disk

    @property
    def stages(self) -> list[AnyStage]:
        """This rank's, on its device."""
        own, place = self.shard, self.place
        embeds = place.is_first and not self.embeds_on_host
        return [*[own.embedding] * embeds, *(own.blocks[i] for i in self.layers), *[own.head] * place.is_last]

    @property
    def page_slots(self) -> int:
        """Of a page's tokens, how many a rank holds."""
        return self.config.pa_block_size // self.config.num_cores_per_group

    @property
    def device_id(self) -> int:
        """This rank's GPU or Neuron core."""
        ids, local = self.source.options.device_ids, self.rank - self.config.start_rank_id
        return ids[local] if ids else local

    @property
    def device(self) -> str:
        """Where torch holds this rank's tensors."""
        if self.config.target != "cuda":
            return "cpu"
        return f"cuda:{self.device_id}" if self.config.world_size > 1 or self.source.options.device_ids else "cuda"

    @cached_property
    def unpacked(self) -> frozenset[str]:
        """The stored tensors that the config keeps in their own layout."""
        patterns, found = self.config.weights_to_skip_layout_optimization, set()
        names: dict[str, set[str]] = {}  # the checkpoint's, and ours
        for layout in (Layout(), *self.decoder.layouts) if patterns else ():
            for part, origin in layout.locate(self.decoder.stored()).items():
                for name in origin.names:
                    names.setdefault(name, set()).add(part.name)
        for pattern in patterns:
            if not (matches := [own for name in names if fnmatchcase(name, pattern) for own in names[name]]):
                raise IncompatibleConfigError(
                    f"weights_to_skip_layout_optimization names {pattern!r}, but the model has no such weight."
                    + suggest(pattern, names),
                )
            if any(part.scheme and part.name in matches for part in self.decoder.stored()):
                raise IncompatibleConfigError(
                    f"weights_to_skip_layout_optimization names {pattern!r}, but a quantized weight has only one "
                    "layout. Leave it out."
                )
            found.update(matches)
        return frozenset(found)

    @property
    def parameters(self) -> int:
        return sum(math.prod(part.shape) for part in self.decoder.stored() if not part.optional)

    @property
    def weight_bytes(self) -> int:
        return sum(
            Operand(part.shape, self.dtype_of(part), scheme=part.scheme).nbytes for part in self.decoder.stored()
        )

    @property
    def weights(self) -> list[Weight]:
        """This rank's. One that two stages declare, such as a tied embedding and head, comes once."""
        return list(dict.fromkeys(weight for stage in self.stages for weight in stage.declared))

    @property
    def shard_bytes(self) -> int:
        """Of this rank's weights, unpacked."""
        return sum(self.operand(weight).nbytes for weight in self.weights)

    @property
    def longest_check(self) -> int:
        """Elsewhere a check has a KV pool of its own, but on Neuron the pool's size is compiled in."""
        config = self.config
        pool = config.num_pages * config.pa_block_size if config.is_neuron else config.sequence_length
        return min(config.sequence_length, pool)

    def reference_logits(self) -> bytes | None:
        """An artifact's reference logits, unless quantizing it has made it another model."""
        source, manifest, saved = self.source, self.source.manifest, self.source.saved_config
        if manifest and source.holds_weights:
            is_changed = not manifest.quantized and any(part.scheme for part in self.decoder.stored())
        else:
            is_changed = saved is not None and any(getattr(saved, own) != getattr(self.config, own) for own in SETTINGS)
        return None if is_changed else source.reference_logits()

    def dtype_of(self, part: StoredTensor) -> torch.dtype:
        return torch.float32 if part.float32 else self.config.torch_dtype

    def operand(self, weight: Weight | Group) -> Operand:
        if isinstance(weight, Group):
            return Operand((GROUP_WORDS,), torch.int32)
        packed = weight.is_matrix and not any(part.name in self.unpacked for part in weight.parts)
        return Operand(weight.shape, self.dtype_of(weight.parts[0]), packed, weight.scheme)

    def stage_graphs(
        self, stage: int | None = None, *, always_logits: bool = False, is_watched: bool = False
    ) -> StageGraphs:
        """This rank's graphs and their order, or those of the first rank of another pipeline stage.

        With `always_logits` the sampling head returns them even without output_logits. With `is_watched` each layer
        ends with all of its tokens' hidden states, for a hook.
        """
        plan = self if stage is None else replace(self, rank=stage * self.config.ranks_per_stage)
        return StageBuilder(plan).build(always_logits or self.config.output_logits, is_watched)

    def graphs(self) -> list[Graph]:
        """Each distinct graph that any rank of the model calls."""
        calls: list[GraphCall] = []
        for stage in map(self.stage_graphs, range(self.config.pp_degree)):
            calls += [call for layers in {id(each): each for each in stage.layers.values()}.values() for call in layers]
            calls += filter(None, (stage.head, stage.sampling_head))
        return list({repr(call.graph): call.graph for call in calls}.values())
