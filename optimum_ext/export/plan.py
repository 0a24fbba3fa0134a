"""The plan of a model: its architecture, its config and its graphs. Making one loads no weights."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

import torch
from torch.utils._pytree import tree_map

from ..artifact.names import MODEL_CONFIG_NAME
from ..artifact.source import Source
from ..configs.loading import split_keywords
from ..configs.neuron_config import NeuronConfig
from ..configs.programs import Program, programs_of
from ..configs.validated import require, suggest
from ..errors import CheckpointError, IncompatibleConfigError
from ..modeling.decoder import AnyStage, Decoder, Stage
from ..modeling.hyperparameters import Hyperparameters
from ..modeling.layers.ends import SamplingHead
from ..modeling.layout import Layout
from ..modeling.registry import build_decoder
from ..modeling.rope_scaling import check_rope_overrides
from ..modeling.weights import Group, Stored, Weight
from ..ops.collectives import GROUP_WORDS
from ..ops.graph import Graph, Operand
from ..parallel.cutting import cut_decoder
from ..parallel.layout import Place
from ..parallel.torchrun import Torchrun
from .foreign_code import foreign_code
from .precision import SETTINGS, apply_precision
from .rules import check_against_model, check_overrides, check_tokenizer
from .settings import settle_config
from .tying import UNTIED, has_distinct_head


@dataclass(frozen=True)
class Plan:
    source: Source
    decoder: Decoder
    config: NeuronConfig
    rank: int = 0
    replicas: int = 1  # copies of the model that share this host's memory

    @property
    def place(self) -> Place:
        return Place.of(self.config, self.rank)

    @cached_property
    def own(self) -> Decoder:
        """With every layer as this rank would have it. `layers` says which it has."""
        return cut_decoder(self.decoder, self.config, self.place.index)

    @property
    def layers(self) -> range:
        return self.place.layers(len(self.decoder.blocks))

    @property
    def embeds_on_host(self) -> bool:
        return self.place.is_first and self.config.embedding_on_disk

    @property
    def stages(self) -> list[AnyStage]:
        """This rank's, on its device."""
        own, place = self.own, self.place
        embeds = place.is_first and not self.embeds_on_host
        return [*[own.embedding] * embeds, *(own.blocks[i] for i in self.layers), *[own.head] * place.is_last]

    @cached_property
    def by_position(self) -> Decoder | None:
        """Under sequence parallelism, what encodes prompts in place of `own`."""
        return self.own.by_position() if self.config.sequence_parallel_enabled and self.place.width > 1 else None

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
    def own_bytes(self) -> int:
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
        pool = config._pages * config.pa_block_size if config._is_neuron else config.sequence_length
        return min(config.sequence_length, pool)

    @property
    def sampling_head(self) -> Stage[SamplingHead] | None:
        """With on-device sampling, what runs in place of the head for rows that want a token."""
        config, head = self.config, self.own.head
        # On Neuron it is the only head, and its logits stay on the device unless they are wanted.
        with_logits = config.output_logits or config._is_neuron
        layer = SamplingHead(head.layer, min(config.max_topk, head.layer.vocabulary), with_logits)
        return Stage(head.name, layer, head.weights) if config.on_device_sampling else None

    def kept_reference(self) -> bytes | None:
        """An artifact's reference logits, unless quantizing it has made it another model."""
        source, manifest, saved = self.source, self.source.manifest, self.source.saved_config
        if manifest and source.holds_weights:
            is_changed = not manifest.quantized and any(part.scheme for part in self.decoder.stored())
        else:
            is_changed = saved is not None and any(getattr(saved, own) != getattr(self.config, own) for own in SETTINGS)
        return None if is_changed else source.kept_reference()

    def dtype_of(self, part: Stored) -> torch.dtype:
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
        for decoder in filter(None, (self.own, self.by_position)):
            stages += [*decoder.stages, *decoder.capped_blocks(self.config.capacity_factor).values()]
        stages += filter(None, [self.sampling_head])
        return list({repr(graph): graph for graph in map(self.graph, stages)}.values())


def make_plan(
    model: str | os.PathLike[str],
    keywords: Mapping[str, Any],
    base: NeuronConfig | None = None,
    *,
    reads_weights: bool = True,
    only_config: bool = False,
) -> Plan:
    """`keywords` are options of loading and settings of the config, mixed.

    A plan whose weights are never to be read fetches none to learn their dtype, and keeps a target that isn't here.
    With `only_config`, none are fetched to learn whether a tied head differs from the embedding.
    """
    keywords = dict(keywords)
    variant = keywords.pop("variant", None)
    options, settings = split_keywords(keywords)
    name, revision = settings.get("checkpoint_id"), settings.get("checkpoint_revision")
    if isinstance(base, NeuronConfig) and (base.checkpoint_id in (None, model)):
        revision = revision or base.checkpoint_revision
    if name in (None, model):  # or the revision is another repository's
        options = options.model_copy(update={"revision": options.revision or revision})
    source = Source(model, options, checkpoint=(name, revision), variant=variant)
    decoder = _read_decoder(source)
    check_tokenizer(source, decoder)
    config = settle_config(source, decoder, base, settings, reads_weights)
    # This comes after the settings, so that a bad one costs no download.
    if has_distinct_head(source, decoder, fetches=reads_weights and not only_config):
        source.override_config(UNTIED)
        decoder = _read_decoder(source)
        config = settle_config(source, decoder, base, settings, reads_weights)
    decoder = apply_precision(source, decoder, config, reads_weights)
    check_against_model(config, decoder, source.json(MODEL_CONFIG_NAME)["model_type"])
    _check_position_limit(config, decoder)
    torchrun = Torchrun.find() if config.world_size > 1 and reads_weights else None
    return Plan(source, decoder, config, torchrun.rank if torchrun else 0)


def _read_decoder(source: Source) -> Decoder:
    hyperparameters, overrides = Hyperparameters(source.json(MODEL_CONFIG_NAME)), source.options.config_overrides
    try:
        check_rope_overrides(overrides or {})
        decoder = build_decoder(hyperparameters)
    except CheckpointError as cause:
        if not overrides:
            raise
        raise type(cause)(f"After config_overrides, {cause}") from cause
    check_overrides(source, hyperparameters)
    return decoder


def _check_position_limit(config: NeuronConfig, decoder: Decoder) -> None:
    for limit in filter(None, (scheme.limit for scheme in decoder.schemes)):
        require(
            config.sequence_length <= limit,
            f"sequence_length={config.sequence_length} is beyond max_position_embeddings={limit}, past which "
            f"rope_type='dynamic' changes with every token. That isn't supported. Use sequence_length={limit} or "
            "less, or a fixed scaling such as YaRN in config_overrides.",
        )
