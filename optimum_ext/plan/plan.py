"""The plan of a model: its architecture, its config and its graphs. Making one loads no weights."""

import dataclasses
import inspect
import math
import secrets
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from fractions import Fraction
from functools import cache, cached_property
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from ..artifact.manifest import digest
from ..artifact.source import Source
from ..backends.backend import AttentionShape, Backend
from ..backends.neuron.programs import Program, programs_of
from ..backends.neuron.steps import ByPosition, Call, Steps, group_name
from ..backends.registry import backend_for
from ..configs.resolved import ResolvedConfig
from ..configs.validated import suggest
from ..errors import IncompatibleConfigError
from ..modeling.decoder import AnyStage, Decoder, Stage
from ..modeling.layers.ends import SamplingHead
from ..modeling.layers.positions import Alibi
from ..modeling.layout import Layout
from ..modeling.weights import Group, StoredTensor, Weight
from ..ops.collectives import GROUP_WORDS
from ..ops.graph import Graph, Operand
from ..ops.sampling import FEW_BIASES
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

    @property
    def windows(self) -> tuple[int, ...]:
        """The window of each page group, with 0 for full attention. All ranks number the groups alike."""
        return tuple(
            sorted({stage.layer.attention.window or stage.layer.attention.chunk for stage in self.decoder.blocks})
        )

    def page_bytes(self) -> list[int]:
        """For each page group, the bytes that one page takes in all of this rank's layers."""
        sizes = dict.fromkeys(self.windows, 0)
        for layer in (self.shard.blocks[index].layer.attention for index in self.layers):
            page = layer.state(self.config.torch_dtype).sized({"pages": 1, "page_slots": self.page_slots})
            sizes[layer.window or layer.chunk] += page.nbytes
        return list(sizes.values())

    def steps(self, stage: int) -> Any:
        return steps_of(replace(self, rank=stage * self.config.ranks_per_stage))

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

    @cached_property
    def by_position(self) -> Decoder | None:
        """Under sequence parallelism, what encodes prompts in place of `own`."""
        return self.shard.by_position() if self.config.sequence_parallel_enabled and self.place.width > 1 else None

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
    def programs(self) -> tuple[Program, ...]:
        """What a Neuron target compiles."""
        factor = self.config.capacity_factor
        return programs_of(self.config, self.decoder.expert_share(factor) if factor else None)

    @property
    def longest_check(self) -> int:
        """Elsewhere a check has a KV pool of its own, but on Neuron the pool's size is compiled in."""
        config = self.config
        pool = config.num_pages * config.pa_block_size if config.is_neuron else config.sequence_length
        return min(config.sequence_length, pool)

    @property
    def sampling_head(self) -> Stage[SamplingHead] | None:
        """With on-device sampling, what runs in place of the head for rows that want a token."""
        config, head = self.config, self.shard.head
        # On Neuron it is the only head, and its logits stay on the device unless they are wanted.
        with_logits = config.output_logits or config.is_neuron
        layer = SamplingHead(head.layer, min(config.max_topk, head.layer.vocabulary), with_logits)
        return Stage(head.name, layer, head.weights) if config.on_device_sampling else None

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

    def graph(self, stage: AnyStage) -> Graph:
        layer, weights = stage.layer, tree_map(self.operand, stage.weights)
        return Graph(
            type(layer).__name__.lower(), layer, weights, layer.inputs(self.config.torch_dtype), foreign_code(layer)
        )

    def graphs(self) -> list[Graph]:
        """One for each kind of stage, on any rank."""
        stages: list[AnyStage] = []
        for decoder in filter(None, (self.shard, self.by_position)):
            stages += [*decoder.stages, *decoder.capped_blocks(self.config.capacity_factor).values()]
        if head := self.sampling_head:
            stages.append(replace(head, layer=replace(head.layer, with_logits=self.config.output_logits)))
        return list({repr(graph): graph for graph in map(self.graph, stages)}.values())


def steps_of(plan: Plan) -> Steps:
    """Of the rank's pipeline stage."""
    config, own, place, schemes = plan.config, plan.shard, plan.place, plan.shard.schemes
    operands, places = list[Operand](), dict[Weight | Group, Sequence[int | str]]()
    for weight in plan.weights:
        first = len(operands)
        operands += tree_leaves(plan.operand(weight).portable)
        places[weight] = range(first, len(operands))

    def call(name: str, stage: AnyStage, table: int = 0) -> Call:
        leaves = ([group_name(leaf.size)] if isinstance(leaf, Group) else places[leaf] for leaf in stage.leaves)
        return Call(name, plan.graph(stage), tuple(each for leaf in leaves for each in leaf), table)

    def blocks(decoder: Decoder, layers: Sequence[int]) -> tuple[tuple[Call, ...], dict[int, Call]]:
        def block(index: int, stage: AnyStage) -> Call:
            return call(f"layer {index}", stage, schemes.index(decoder.blocks[index].layer.attention.positions))

        capped = decoder.capped_blocks(config.capacity_factor)
        plain = tuple(block(index, decoder.blocks[index]) for index in layers)
        return plain, {at: block(index, capped[index]) for at, index in enumerate(layers) if index in capped}

    by_position = None
    if (split := plan.by_position) and (layers := [i for i in plan.layers if split.blocks[i].layer.by_position]):
        scatter, rejoin = (call(f"sequence parallelism's {stage.name}", stage) for stage in own.around_positions)
        by_position = ByPosition(scatter, *blocks(split, layers), rejoin)
    return Steps(
        plan.programs,
        tuple(operands),
        call("the embedding", own.embedding) if place.is_first and not plan.embeds_on_host else None,
        *blocks(own, plan.layers),
        by_position,
        call("the head", own.head) if place.is_last else None,
        call("the sampling head", plan.sampling_head) if place.is_last and plan.sampling_head else None,
        config.num_pages + 1,
        config.pa_block_size,
        min(FEW_BIASES, own.embedding.layer.vocabulary),
        place.width,
        config.num_cores_per_group,
    )


def foreign_code(layer: object) -> str:
    """A digest of the modules that define the layer's parts, so that editing one never finds a stale graph."""
    return "".join(sorted({_digest_of(cls) for cls in _classes(layer)}))


def _classes(layer: object) -> Iterator[type]:
    if dataclasses.is_dataclass(layer):
        yield from (cls for cls in type(layer).__mro__[:-1] if not cls.__module__.startswith("optimum_ext."))
        for field in dataclasses.fields(layer):
            yield from _classes(getattr(layer, field.name))


@cache
def _digest_of(cls: type) -> str:
    try:
        return digest(inspect.getsource(sys.modules[cls.__module__]).encode())
    except (KeyError, OSError, TypeError):  # a notebook's cell has no file, so its graphs serve this class alone
        return secrets.token_hex(16)
