"""`resolve`, which has every default and every rule that needs a model or a machine, and `make_plan` around it."""

import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..artifact.kv_scales import BUNDLED_SCALES
from ..artifact.learned import LearnedWeights
from ..artifact.respelling import respelt_config
from ..artifact.source import Source
from ..checkpoint.names import DRAFT_CONFIG_NAME
from ..configs.loading import split_keywords
from ..configs.neuron_config import NEURON_ONLY, ConfigInputs, NeuronConfig, NxDNeuronConfig, Preview
from ..configs.parallel import DEGREES, ParallelSection
from ..configs.resolved import ResolvedConfig
from ..configs.shapes import USUAL_LENGTH
from ..configs.target import NEURON_CHIPS
from ..configs.tasks import GENERATING_TASKS
from ..configs.validated import fold_case, require
from ..errors import ConfigError, DeviceError, UnsupportedSettingError
from ..modeling.draft_heads import taps_of
from . import facts
from .draft_head import plan_draft_head
from .facts import CheckpointFacts, MachineFacts
from .plan import Plan
from .precision import (
    QUANTIZATION_SETTINGS,
    apply_precision,
    check_calibration,
    read_stored_schemes,
    stored_quantization_settings,
)
from .ranks import HOST_SETTINGS, Torchrun
from .task import check_task_settings, choose_task

LONGEST_SEQUENCE = 2**24  # float32, in which positions are encoded, can't tell later ones apart

_TEXTS_AT_ONCE = 32  # for a task that generates nothing, as in sentence-transformers
_HEADS_DRAFTS = 3  # the steps that EAGLE-3 heads are trained for
_RANK_SETTINGS = (*HOST_SETTINGS, "num_cores_per_group")  # these follow from the model and from torchrun
_UNPACKED_KEY = "weights_to_skip_layout_optimization"


def make_plan(
    model: str | os.PathLike[str],
    keywords: Mapping[str, Any],
    base: NeuronConfig | None = None,
    *,
    reads_weights: bool = True,
    only_config: bool = False,
    tasks: Sequence[str] = (),
) -> Plan:
    """Open a model, and resolve its config. `keywords` mixes options of loading with settings, which override `base`.

    Without `reads_weights` the plan fetches none to learn their dtype, and keeps a target that isn't here.
    With `only_config`, none are fetched to learn whether a tied head differs from the embedding.
    `tasks` are those that the caller can use, as `choose_task` takes them.
    """
    source, requested = _open_source(model, dict(keywords), base)
    task = choose_task(source, requested.given.get("task"), tasks)
    requested = _with_draft_length(source, requested, task)
    decoder = facts.read_decoder(source, task)
    facts.check_tokenizer(source, decoder)
    checkpoint = facts.read_checkpoint(source, decoder)
    machine = facts.read_machine(must_run=reads_weights, may_fall_back=not source.options.require_compiled)

    # The remaining facts may take a download, so a bad setting is refused first.
    inputs, _ = _complete(requested, checkpoint, machine)
    inputs.build()
    if facts.has_distinct_head(source, decoder, fetches=reads_weights and not only_config):
        source.override_config(facts.UNTIED)
        decoder, checkpoint = facts.read_decoder(source, task), replace(checkpoint, is_tied=False)
    if reads_weights and _lacks_dtype(requested, checkpoint):
        checkpoint = replace(checkpoint, dtype=facts.read_stored_dtype(source))
    if inputs.given.get("kv_scale_dir") == BUNDLED_SCALES:
        checkpoint = replace(checkpoint, bundled_kv_scales=source.bundled_kv_scales())
    stored = read_stored_schemes(source, decoder, reads_weights)
    quantizes_to_int4 = not stored.schemes and fold_case(inputs.given.get("quantization")) == "int4"
    if quantizes_to_int4 and source.manifest and source.saved_config:
        source.saved_config = respelt_config(source.saved_config, source.manifest)
        checkpoint = replace(checkpoint, saved_config=source.saved_config)

    config = resolve(requested, replace(checkpoint, quantization=stored.facts), machine)
    check_task_settings(config, decoder)
    rank = machine.torchrun.rank if machine.torchrun and config.world_size > 1 and reads_weights else 0
    if source.options.calibration_file is not None:
        check_calibration(source, config, stored, has_other_hosts=bool(machine.torchrun) and config.world_size > 1)
        source.learned = LearnedWeights()
    plan = _with_taps(Plan(source, apply_precision(decoder, config, stored), config, rank))
    if (head := source.draft_head) and not rank:
        plan = replace(plan, draft=plan_draft_head(plan, head, reads_weights))
    return plan


def _with_draft_length(source: Source, requested: ConfigInputs, task: str) -> ConfigInputs:
    """A draft head turns speculation on. One that an artifact holds is left out under speculation_length=0."""
    if task not in GENERATING_TASKS and source.options.draft_model is not None:
        raise UnsupportedSettingError(f"draft_model is for generating, but the task is {task}.")
    if DRAFT_CONFIG_NAME not in source.small_files:
        return requested
    length = requested.over(source.saved_config).given.get("speculation_length")
    if length is None:
        return replace(requested, given=requested.given | {"speculation_length": _HEADS_DRAFTS})
    if str(length) == "0":
        require(
            source.options.draft_model is None,
            f"draft_model asks for drafts, but speculation_length=0. Use speculation_length={_HEADS_DRAFTS}.",
        )
        del source.small_files[DRAFT_CONFIG_NAME]
    return requested


def _with_taps(plan: Plan) -> Plan:
    if (head := plan.source.draft_head) is None or not plan.config.speculation_length:
        return plan
    return replace(plan, decoder=replace(plan.decoder, taps=taps_of(plan.decoder, head)))


def _open_source(
    model: str | os.PathLike[str], keywords: dict[str, Any], base: NeuronConfig | None
) -> tuple[Source, ConfigInputs]:
    """Open the model with the keywords that are options of loading. The others are the requested settings."""
    if base is not None and not isinstance(base, NeuronConfig):
        raise ConfigError(f"neuron_config must be a NeuronConfig, not a {type(base).__name__}.")
    variant = keywords.pop("variant", None)
    options, settings = split_keywords(keywords)
    name, revision = settings.get("checkpoint_id"), settings.get("checkpoint_revision")
    if base is not None and base.checkpoint_id in (None, model):
        revision = revision or base.checkpoint_revision
    if revision and not options.revision and name in (None, model):  # or the revision is another repository's
        options = options.with_changes(revision=revision)
    return Source(model, options, checkpoint=(name, revision), variant=variant), ConfigInputs(given=settings).over(base)


def resolved_settings(config: ResolvedConfig) -> dict[str, Any]:
    """A resolved config as JSON values, from which `plan_from_resolved` makes the same plan in another process."""
    return config.model_dump(mode="json") | {_UNPACKED_KEY: list(config.weights_to_skip_layout_optimization)}


def plan_from_resolved(source: Source, settings: Mapping[str, Any], rank: int) -> Plan:
    values = dict(settings)
    unpacked = values.pop(_UNPACKED_KEY)
    config = ResolvedConfig.of(NxDNeuronConfig(**values), unpacked)
    decoder = facts.read_decoder(source, config.task)
    stored = read_stored_schemes(source, decoder, reads_weights=True)
    return _with_taps(Plan(source, apply_precision(decoder, config, stored), config, rank))


def with_inputs(config: ResolvedConfig, inputs: ConfigInputs) -> ResolvedConfig:
    """Derive a config's lengths again from changed inputs. Its ranks and its weights' formats stay as resolved."""
    unchanged = config.model_dump(include={*_RANK_SETTINGS, *QUANTIZATION_SETTINGS})
    return ResolvedConfig.of(inputs.build(**unchanged), config.weights_to_skip_layout_optimization)


def resolve(requested: ConfigInputs, checkpoint: CheckpointFacts, machine: MachineFacts) -> ResolvedConfig:
    """Decide every setting. What `requested` gives overrides what an artifact saved, and the rest is automatic.

    This reads no file, device or environment variable. It warns of a fallback, and of a setting without effect.
    """
    inputs, fallbacks = _complete(requested, checkpoint, machine)
    if fallbacks:
        warnings.warn(" ".join(fallbacks), stacklevel=2)
    tentative = inputs.build()  # all but the settings that follow from it, which are `derived` below
    if tentative.target is None:  # neuron_route has displaced the automatic one
        raise UnsupportedSettingError(
            f"neuron_route={tentative.neuron_route!r} is for the Neuron compiler, but the target is not Neuron. "
            f"Leave it out, or use a target among {', '.join(NEURON_CHIPS)}."
        )
    derived = _rank_settings(tentative, checkpoint, machine.torchrun)
    if checkpoint.quantization:
        derived |= stored_quantization_settings(tentative, checkpoint.quantization, checkpoint.label)
    resolved = ResolvedConfig.of(inputs.build(**derived))
    for caveat in _caveats(resolved, requested, checkpoint):
        warnings.warn(caveat, stacklevel=2)
    _check_against_model(resolved, checkpoint)
    return resolved


def _complete(
    requested: ConfigInputs, checkpoint: CheckpointFacts, machine: MachineFacts
) -> tuple[ConfigInputs, list[str]]:
    """Add an artifact's saved settings and the automatic values. Also returns a sentence for each fallback."""
    saved, named = checkpoint.saved_config, requested.given
    merged = requested.over(saved)
    given = {name: value for name, value in merged.given.items() if name != "task"}  # `checkpoint` has it
    usable = machine.eager_targets if Preview.of(given).enforce_eager else machine.targets
    fallbacks = []
    if machine.must_run and not named.get("target"):
        fallbacks += _explain_fallback(given.get("target"), usable, checkpoint, machine)
        if given.get("target") not in usable:
            given.pop("target", None)
    target = Preview.of(given).target or usable[0]

    stale: tuple[str, ...] = _RANK_SETTINGS  # saved settings that are dropped, unless the caller names them again
    if saved and saved.target != target:  # its degrees and compiler settings were meant for another device
        stale += NEURON_ONLY
        if machine.must_run and target in machine.rank_capacity:
            capacity, noun = machine.rank_capacity[target]
            if lowered := _lower_degrees(given, named, machine.torchrun.world_size if machine.torchrun else capacity):
                given |= lowered
                values = ", ".join(f"{name}={value}" for name, value in lowered.items())
                fallbacks.append(f"There are too few {noun}s for its ranks, so {values}.")
    if "quantization" in named and named["quantization"] is None:
        stale += ("quantization_group_size",)  # so that the error is about quantization, which the user did give
    if checkpoint.commit:  # the record is of what was really read
        given = {name: value for name, value in given.items() if not name.startswith("checkpoint_")}
    if given.get("kv_scale_dir") == BUNDLED_SCALES:
        folder = checkpoint.bundled_kv_scales or BUNDLED_SCALES
        given["kv_scale_dir"] = folder if given.get("kv_cache_dtype") else None
    given = {name: value for name, value in given.items() if name in named or name not in stale}

    automatic = _automatic_values(merged.automatic, checkpoint) | {"target": usable[0]}
    if saved and saved.target == target and target in NEURON_CHIPS:  # the length is compiled in
        automatic |= {name: value for name, value in saved.config_inputs.automatic.items() if name == "sequence_length"}
    return ConfigInputs(merged.config_class, given, automatic), fallbacks


def _automatic_values(earlier: Mapping[str, Any], checkpoint: CheckpointFacts) -> dict[str, Any]:
    """The values for what the user leaves out. NeuronConfig adjusts them to what is given, such as the batch."""
    chosen_once = {
        "torch_dtype": checkpoint.dtype or _usual_dtype(checkpoint),
        "enable_bucketing": True,
        "continuous_batching": False,
    }
    chosen_at_each_load: dict[str, Any] = {
        "sequence_length": min(checkpoint.longest_sequence, LONGEST_SEQUENCE),
        "task": checkpoint.task,
        "prefill_chunk_size": USUAL_LENGTH,
        "glu_mlp": checkpoint.glu_mlp,
        "qk_layernorm": checkpoint.qk_layernorm,
    }
    if checkpoint.task not in GENERATING_TASKS:
        chosen_at_each_load["batch_size"] = _TEXTS_AT_ONCE
    if checkpoint.is_bidirectional:
        del chosen_at_each_load["prefill_chunk_size"]
    if checkpoint.checkpoint_id is not None:
        chosen_at_each_load |= {"checkpoint_id": checkpoint.checkpoint_id, "checkpoint_revision": checkpoint.commit}
    return {**chosen_once, **earlier, **chosen_at_each_load}


def _usual_dtype(checkpoint: CheckpointFacts) -> str:
    return "float32" if checkpoint.is_bidirectional else "bfloat16"


def _lacks_dtype(requested: ConfigInputs, checkpoint: CheckpointFacts) -> bool:
    merged = requested.over(checkpoint.saved_config)
    return not (checkpoint.dtype or merged.given.get("torch_dtype") or merged.automatic.get("torch_dtype"))


def _explain_fallback(
    saved_target: str | None, usable: tuple[str, ...], checkpoint: CheckpointFacts, machine: MachineFacts
) -> list[str]:
    """Say why the model runs on neither an artifact's target nor the machine's device, if it doesn't."""
    if saved_target is None:
        cause = machine.unusable_device
    elif saved_target in usable or {saved_target, usable[0]} <= checkpoint.bundled_targets:
        cause = None
    else:
        cause = f"{checkpoint.label} was made for {saved_target}, which can't be used here."
    if cause and not machine.may_fall_back:
        raise DeviceError(
            f"{cause} require_compiled forbids running on {usable[0]} instead, unless it is named as target."
        )
    return [f"{cause} Running on {usable[0]}."] if cause else []


def _lower_degrees(given: Mapping[str, Any], fixed: Mapping[str, Any], capacity: int) -> dict[str, Any]:
    """The changes with which an artifact has at most `capacity` ranks. The `fixed` settings stay."""
    degrees = ParallelSection(**{name: given[name] for name in DEGREES if name in given})
    if degrees.world_size <= capacity:
        return {}
    capacity //= math.prod(getattr(degrees, name) for name in DEGREES if name in fixed)
    changes: dict[str, Any] = {}
    for name in ("tp_degree", "ep_degree", "pp_degree"):
        if name not in fixed:
            degree = max(1, min(getattr(degrees, name), capacity))
            if degree < getattr(degrees, name):
                changes[name] = degree
            capacity //= degree
    if changes and given.get("flash_decoding_enabled") and "flash_decoding_enabled" not in fixed:
        changes["flash_decoding_enabled"] = False
    return changes


def _rank_settings(config: NeuronConfig, checkpoint: CheckpointFacts, torchrun: Torchrun | None) -> dict[str, Any]:
    size = _kv_group_size(config, checkpoint.kv_heads) if config.flash_decoding_enabled else 1
    require(
        config.num_cores_per_group == size or "num_cores_per_group" not in config.model_fields_set,
        f"num_cores_per_group={config.num_cores_per_group}, but with these degrees {size} of this model's ranks would "
        f"hold one KV head. Use num_cores_per_group={size}, or leave it out.",
    )
    settings = {"num_cores_per_group": size}
    if torchrun and torchrun.world_size == config.world_size > 1:
        settings |= {"start_rank_id": torchrun.rank - torchrun.local_rank, "local_ranks_size": torchrun.local_size}
    return {name: value for name, value in settings.items() if name not in config.model_fields_set}


def _kv_group_size(config: NeuronConfig, kv_heads: tuple[int, ...]) -> int:
    """How many ranks share a KV head under flash decoding."""
    width, page = config.tp_degree * config.ep_degree, config.pa_block_size
    size, *others = {max(1, width // heads) for heads in kv_heads} or {1}
    require(not others, "flash_decoding_enabled=True needs the same KV heads in every layer. Leave it out.")
    require(
        width % size == 0,
        f"flash_decoding_enabled=True has {size} ranks share each KV head, but {width} ranks don't divide into such "
        f"groups. Use a tp_degree that is a multiple of the {kv_heads[0]} KV heads.",
    )
    require(
        page % size == 0,
        f"flash_decoding_enabled=True splits each page among {size} ranks, but pa_block_size={page} doesn't divide. "
        f"Use pa_block_size={page + -page % size}.",
    )
    return size


def _caveats(config: ResolvedConfig, requested: ConfigInputs, checkpoint: CheckpointFacts) -> Iterator[str]:
    """Warnings about the settings. One that only an artifact saved isn't called useless again at every load."""
    named, width = requested.given, config.ranks_per_stage
    if _lacks_dtype(requested, checkpoint):
        yield f"{checkpoint.label} names no dtype, so {_usual_dtype(checkpoint)} is assumed. Set it with torch_dtype."
    within_a_stage = {
        "vocab_parallel": config.vocab_parallel,
        "sequence_parallel_enabled": config.sequence_parallel_enabled,
        "flash_decoding_enabled": config.flash_decoding_enabled,
        "rpl_reduce_dtype": config.rpl_reduce_dtype != config.torch_dtype,
    }
    for name in (name for name, is_on in within_a_stage.items() if is_on and name in named):
        if width == 1:
            yield f"{name} has no effect unless tp_degree or ep_degree is above 1."
        elif name == "flash_decoding_enabled" and config.num_cores_per_group == 1:
            yield f"{name} has no effect, since no two of the {width} ranks hold one KV head."
    if "max_topk" in named and not config.on_device_sampling and config.max_topk != NeuronConfig().max_topk:
        yield f"max_topk={config.max_topk} has no effect without on_device_sampling=True."
    if "embedding_on_disk" in named and config.embedding_on_disk and config.pp_degree == 1 and checkpoint.is_tied:
        yield "embedding_on_disk saves no memory here, since the head is the same table."
    if config.sequence_length > checkpoint.longest_sequence and not checkpoint.learned_positions:
        yield (
            f"sequence_length={config.sequence_length} is beyond the {checkpoint.longest_sequence} positions that the "
            "model was made for. Its output will degrade past them."
        )


def _check_against_model(config: ResolvedConfig, checkpoint: CheckpointFacts) -> None:
    def require_value(name: str, expected: object, reason: str) -> None:
        require(
            getattr(config, name) == expected,
            f"{name}={getattr(config, name)!r} doesn't suit this {checkpoint.model_type} model, which {reason}. "
            f"Use {name}={expected!r}.",
        )

    is_gated, has_norm = checkpoint.glu_mlp, checkpoint.qk_layernorm
    require_value("glu_mlp", is_gated, "has gated MLPs" if is_gated else "has no gated MLPs")
    require_value("qk_layernorm", has_norm, f"has {'a' if has_norm else 'no'} norm on queries and keys")
    if not checkpoint.has_experts:
        require_value("ep_degree", 1, "has no experts")
        require_value("capacity_factor", None, "has no experts")
        require_value("expert_quantization", config.quantization, "has no experts")
    if not checkpoint.kv_heads:
        require_value("kv_cache_dtype", None, "has no attention layers")
    length, stages = config.sequence_length, checkpoint.most_stages
    if positions := checkpoint.learned_positions:
        require(
            length <= positions,
            f"sequence_length={length} is beyond the {positions} positions that this {checkpoint.model_type} model "
            f"has learned. Use sequence_length={positions} or less.",
        )
    together = ", counting as one those that share KV and so must be in one stage" if checkpoint.shares_kv else ""
    require(
        config.pp_degree <= stages,
        f"pp_degree={config.pp_degree} needs a layer for each stage, but the model has {stages}{together}. "
        f"Use pp_degree={stages} or less.",
    )
    if limit := checkpoint.dynamic_rope_limit:
        require(
            length <= limit,
            f"sequence_length={length} is beyond max_position_embeddings={limit}, past which rope_type='dynamic' "
            f"changes with every token. That isn't supported. Use sequence_length={limit} or less, or a fixed scaling "
            "such as YaRN in config_overrides.",
        )
