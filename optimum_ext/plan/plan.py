"""`Plan`: a model's architecture, its resolved config and one rank's part of it. Making one loads no weights."""

import math
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from fractions import Fraction
from functools import cached_property

import torch

from ..artifact.source import Source
from ..backends.backend import Backend
from ..backends.registry import backend_for
from ..backends.stage import StageGraphs
from ..checkpoint.names import DRAFT_PREFIX
from ..configs.resolved import ResolvedConfig
from ..configs.validated import require, suggest
from ..engine.executor import reserved_states
from ..modeling.decoder import AnyModule, Decoder
from ..modeling.layers.lora import LoraSlots, linear_layers
from ..modeling.layers.step import CacheSpec
from ..modeling.layout import Layout
from ..modeling.weights import Group, StoredTensor, Weight
from ..ops.collectives import GROUP_WORDS
from ..ops.graph import Graph, Operand
from .graphs import StageBuilder, lora_name
from .precision import QUANTIZATION_SETTINGS
from .ranks import Torchrun
from .sharding import RankPlacement, shard_decoder


@dataclass(frozen=True)
class Plan:
    source: Source
    decoder: Decoder
    config: ResolvedConfig
    rank: int = 0
    replicas: int = 1  # copies of the model that share this host's memory
    draft: "Plan | None" = None  # of its draft head, on rank 0

    # The whole model

    @property
    def backend_class(self) -> type[Backend]:
        """The target's best back end, for facts about its device. `choose_backend` says which one would run."""
        return backend_for(self.config.target)

    @property
    def vocabulary(self) -> int:
        return self.decoder.embedding.layer.vocabulary

    @property
    def parameters(self) -> int:
        return sum(math.prod(part.shape) for part in self.decoder.stored() if not part.optional)

    @property
    def weight_bytes(self) -> int:
        parts = self.decoder.stored()
        return sum(Operand(part.shape, self.dtype_of(part), scheme=part.scheme).nbytes for part in parts)

    @property
    def draft_tensors(self) -> dict[str, list[StoredTensor]]:
        """The draft head's stored tensors by module, without those that it shares with the model."""
        modules = self.draft.decoder.stored_by_module() if self.draft else {}
        head = {name: [part for part in parts if part.name.startswith(DRAFT_PREFIX)] for name, parts in modules.items()}
        return {name: parts for name, parts in head.items() if parts}

    @property
    def expert_share(self) -> Fraction | None:
        """Under a capacity factor, the share of a prompt's tokens that one expert takes."""
        factor = self.config.capacity_factor
        return self.decoder.expert_share(factor) if factor else None

    @cached_property
    def windows(self) -> tuple[int, ...]:
        """The window of each page group, with 0 for full attention. All ranks number the groups alike."""
        specs = (attention.cache(self.config.torch_dtype) for attention in self.decoder.attentions.values())
        return tuple(sorted({spec.window for spec in specs} or {0}))

    @cached_property
    def states(self) -> int:
        """The slots for recurrent state that the cache starts with. 0 for a model that has none."""
        config = self.config
        if not any(block.layer.cache(config.torch_dtype).states for block in self.decoder.blocks):
            return 0
        in_flight = config.pp_degree + config.async_mode + config.speculation_length
        return reserved_states(config.max_batch_size, in_flight, config.is_prefix_caching)

    @property
    def reserves_all_groups(self) -> bool:
        """Whether a sliding group takes a whole pool, since that is compiled in or was sized as a prefix cache."""
        return self.backend_class.fixed_shapes or bool(self.config.pa_num_blocks and self.config.is_prefix_caching)

    @property
    def longest_check(self) -> int:
        """The longest sequence that a check can run. With fixed shapes it must fit the cache that is compiled in."""
        config = self.config
        if self.backend_class.fixed_shapes:
            return min(config.sequence_length, config.num_pages * config.pa_block_size)
        return config.sequence_length

    def reference_logits(self) -> bytes | None:
        """An artifact's reference logits, unless quantizing it has made it another model."""
        source, manifest, saved = self.source, self.source.manifest, self.source.saved_config
        if manifest and source.holds_weights:
            is_changed = not manifest.quantized and any(part.scheme for part in self.decoder.stored())
        else:
            is_changed = saved is not None and any(
                getattr(saved, name) != getattr(self.config, name) for name in QUANTIZATION_SETTINGS
            )
        return None if is_changed else source.reference_logits()

    @cached_property
    def unpacked(self) -> frozenset[str]:
        """The names of the stored tensors that weights_to_skip_layout_optimization keeps in their plain layout."""
        patterns, found = self.config.weights_to_skip_layout_optimization, set[str]()
        parts_by_name: dict[str, set[StoredTensor]] = {}  # under our names, and those of any checkpoint
        for layout in (Layout(), *self.decoder.layouts) if patterns else ():
            for part, origin in layout.locate(self.decoder.stored()).items():
                for name in origin.names:
                    parts_by_name.setdefault(name, set()).add(part)
        for pattern in patterns:
            parts = [part for name, named in parts_by_name.items() if fnmatchcase(name, pattern) for part in named]
            opening = f"weights_to_skip_layout_optimization names {pattern!r}, but"
            require(bool(parts), f"{opening} the model has no such weight.{suggest(pattern, parts_by_name)}")
            is_quantized = any(part.scheme for part in parts)
            require(not is_quantized, f"{opening} a quantized weight has only one layout. Leave it out.")
            found.update(part.name for part in parts)
        return frozenset(found)

    def dtype_of(self, part: StoredTensor) -> torch.dtype:
        return torch.float32 if part.float32 else self.config.torch_dtype

    def operand(self, weight: Weight | Group) -> Operand:
        """Describe a weight as a graph takes it."""
        if isinstance(weight, Group):
            return Operand((GROUP_WORDS,), torch.int32)
        packed = weight.is_matrix and not any(part.name in self.unpacked for part in weight.parts)
        return Operand(weight.shape, self.dtype_of(weight.parts[0]), packed, weight.scheme)

    def graphs(self) -> list[Graph]:
        """Each distinct graph that any rank of the model calls."""
        calls = [call for stage in range(self.config.pp_degree) for call in self.stage_graphs(stage).every_call()]
        return list({repr(call.graph): call.graph for call in calls}.values())

    # This rank's part

    @property
    def place(self) -> RankPlacement:
        return RankPlacement.of(self.config, self.rank)

    @property
    def ranks_on_host(self) -> int:
        """Without torchrun, all ranks run here, whatever host an export was made for."""
        return self.config.local_ranks_size if Torchrun.find() else self.config.world_size

    @property
    def device_id(self) -> int:
        """The index of this rank's GPU or Neuron core."""
        ids, local_rank = self.source.options.device_ids, self.rank - self.config.start_rank_id
        return ids[local_rank] if ids else local_rank

    @cached_property
    def shard(self) -> Decoder:
        """The decoder with every layer cut to this rank's heads and widths, including other pipeline stages' layers."""
        return shard_decoder(self.decoder, self.config, self.place.index)

    @cached_property
    def layers(self) -> range:
        """The indices of the blocks in this rank's pipeline stage."""
        return self.place.layers(self.decoder)

    @property
    def embeds_on_host(self) -> bool:
        return self.place.is_first and self.config.embedding_on_disk

    @property
    def weights(self) -> list[Weight]:
        """The weights on this rank's device. A tied embedding and head share one."""
        modules: list[AnyModule] = [self.shard.blocks[index] for index in self.layers]
        if self.place.is_first and not self.embeds_on_host:
            modules.insert(0, self.shard.embedding)
        if self.place.is_last:
            modules.append(self.shard.head)
        return list(dict.fromkeys(weight for module in modules for weight in module.declared))

    @property
    def shard_bytes(self) -> int:
        """The size of this rank's weights, before a back end packs them."""
        return sum(self.operand(weight).nbytes for weight in self.weights)

    @cached_property
    def caches(self) -> list[CacheSpec]:
        """The cache of each of this rank's layers."""
        return [self.shard.blocks[index].layer.cache(self.config.torch_dtype) for index in self.layers]

    @cached_property
    def lora_slots(self) -> list[tuple[LoraSlots, ...]]:
        """For each of this rank's blocks, its linear layers' slots for adapters."""
        sizes = self.config.max_loras, self.config.max_lora_rank
        return [
            tuple(
                LoraSlots(path, tuple(shape[0] for shape in weight.shapes), weight.shape[1], *sizes)
                for path, weight in linear_layers(self.shard.blocks[index].weights if self.config.max_loras else {})
            )
            for index in self.layers
        ]

    @cached_property
    def lora_operands(self) -> dict[str, Operand]:
        """The tensors of all those slots, by their names in a pass."""
        return {
            lora_name(index, name): operand
            for index, layers in zip(self.layers, self.lora_slots, strict=True)
            for layer in layers
            for name, operand in zip(layer.names, layer.inputs(self.config.torch_dtype).values(), strict=True)
        }

    @property
    def page_slots(self) -> int:
        """How many of a page's tokens this rank holds. Under flash decoding a KV group's ranks split them."""
        return self.config.pa_block_size // self.config.num_cores_per_group

    def stage_graphs(
        self, stage: int | None = None, *, always_logits: bool = False, is_watched: bool = False
    ) -> StageGraphs:
        """This rank's graphs and their order, or those of the first rank of another pipeline stage.

        With `always_logits` the sampling head returns them even without output_logits. With `is_watched` each layer
        ends with all of its tokens' hidden states, for a hook.
        """
        plan = self if stage is None or stage == self.place.stage else replace(self, rank=stage * self.place.width)
        return StageBuilder(plan).build(always_logits or self.config.output_logits, is_watched)
