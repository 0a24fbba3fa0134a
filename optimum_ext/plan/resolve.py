"""Settling a model's NeuronConfig from what the user said, what an artifact saved and what the checkpoint is."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from ..artifact.kv_scales import OWN_SCALES
from ..artifact.source import Source
from ..backends.neuron.host import find_devices, usable_chip
from ..checkpoint.names import MODEL_CONFIG_NAME
from ..checkpoint.tensors import QuantizedTensors
from ..configs.automatic import choose, choose_lengths
from ..configs.loading import split_keywords
from ..configs.neuron_config import NEURON_ONLY, NeuronConfig, NxDNeuronConfig
from ..configs.precision import DTYPE_NAMES, dtype_name
from ..configs.resolved import ResolvedConfig
from ..configs.target import TargetSection
from ..configs.validated import require
from ..errors import CheckpointError, ConfigError, DeviceError
from ..modeling.decoder import Decoder
from ..modeling.hyperparameters import Hyperparameters
from ..modeling.layout import best_layout
from ..modeling.registry import build_decoder
from ..modeling.rope_scaling import check_rope_overrides
from .checks import check_against_model, check_overrides, check_tokenizer, model_facts
from .plan import Plan
from .precision import apply_precision
from .ranks import HOST_SETTINGS, lowered, work_out
from .torchrun import Torchrun

_SKIPPED = "weights_to_skip_layout_optimization"
_DTYPES_IN_FILES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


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


def resolved_settings(config: ResolvedConfig) -> dict[str, Any]:
    """A resolved config as JSON values, from which `plan_from_resolved` makes the same plan in another process."""
    values = config.model_dump(mode="json") | config.compiler_settings
    skipped = list(config.weights_to_skip_layout_optimization)
    return {name: values[name] for name in NxDNeuronConfig.model_fields} | {_SKIPPED: skipped}


def plan_from_resolved(source: Source, settings: Mapping[str, Any], rank: int) -> Plan:
    class Config(NxDNeuronConfig):
        @property
        def weights_to_skip_layout_optimization(self) -> list[str]:
            return settings[_SKIPPED]

    decoder = build_decoder(Hyperparameters(source.json(MODEL_CONFIG_NAME)))
    config = Config(**{name: value for name, value in settings.items() if name != _SKIPPED})
    return Plan(source, apply_precision(source, decoder, config, reads_weights=True), config, rank)


def settle_config(
    source: Source, decoder: Decoder, base: NeuronConfig | None, settings: Mapping[str, Any], reads_weights: bool
) -> NeuronConfig:
    """`settings` override `base`, which overrides an artifact's own. What none of them sets is chosen."""
    if base is not None and not isinstance(base, NeuronConfig):
        raise ConfigError(f"neuron_config must be a NeuronConfig, not a {type(base).__name__}.")
    config_class = NeuronConfig
    given: dict[str, Any] = {}
    chosen: dict[str, Any] = {}
    for layer in (source.saved_config, base):
        if layer is not None:
            given, chosen = given | layer._set_by_user(), chosen | layer._chosen
            config_class = config_class if issubclass(config_class, type(layer)) else type(layer)
    named = (base._set_by_user() if base else {}) | dict(settings)
    given |= named

    dtype = given.get("torch_dtype") or chosen.get("torch_dtype") or _checkpoint_dtype(source, reads_weights)
    usable = usable_targets(TargetSection(enforce_eager=given.get("enforce_eager", False)).enforce_eager)
    chosen = choose(dtype) | chosen | choose_lengths(decoder.longest_sequence)
    chosen |= model_facts(decoder) | {"target": usable[0]}
    notes = []
    if given.get("target") not in (None, *usable) and not named.get("target") and reads_weights:
        made_for = given.pop("target")
        absence = f"{source.label} was made for {made_for}, which can't be used here."
        carried = {part for flavour in source.stores.toolchains for part in flavour.split("/")}
        if not {made_for, chosen["target"]} <= carried:  # otherwise it was made for both
            notes.append(_falling_back(source, absence, chosen["target"]))
    elif not given.get("target") and reads_weights and find_devices() and (chip := usable_chip())[0] is None:
        notes.append(_falling_back(source, chip[1], chosen["target"]))
    target = TargetSection(target=given.get("target") or chosen["target"]).target
    if (saved := source.saved_config) and saved.is_neuron and target == saved.target:
        chosen["sequence_length"] = saved._chosen.get("sequence_length", chosen["sequence_length"])  # it is compiled in
    stale: tuple[str, ...] = (*HOST_SETTINGS, "num_cores_per_group")
    if source.saved_config and source.saved_config.target != target:  # these were meant for another chip
        stale += tuple(NEURON_ONLY)
        if target in ("cpu", "cuda") and reads_weights and (changes := lowered(given, named, target)):
            given |= changes
            values = ", ".join(f"{name}={value}" for name, value in changes.items())
            notes.append(f"There are too few {'GPUs' if target == 'cuda' else 'cores'} for its ranks, so {values}.")
    given = {name: value for name, value in given.items() if name in named or name not in stale}
    if notes:
        warnings.warn(" ".join(notes), stacklevel=2)
    if named.get("quantization", True) is None and "quantization_group_size" not in named:
        given.pop("quantization_group_size", None)  # an artifact's, which isn't what to complain of
    if given.get("kv_scale_dir") == OWN_SCALES:
        given["kv_scale_dir"] = source.own_kv_scales() if given.get("kv_cache_dtype") else None
    if source.manifest is None:
        chosen |= {"checkpoint_id": source.location.id, "checkpoint_revision": source.location.commit}
        if source.location.commit:  # the record is of what was really read
            given = {name: value for name, value in given.items() if not name.startswith("checkpoint_")}
    config = config_class._widened_for(given)._assemble(given, chosen)
    work_out(config, decoder, named)

    if not config.on_device_sampling and "max_topk" in named and config.max_topk != NeuronConfig().max_topk:
        warnings.warn(f"max_topk={config.max_topk} has no effect without on_device_sampling=True.", stacklevel=2)
    if "embedding_on_disk" in named and config.embedding_on_disk and config.pp_degree == 1 and _is_tied(decoder):
        warnings.warn("embedding_on_disk saves no memory here, since the head is the same table.", stacklevel=2)
    if config.sequence_length > decoder.longest_sequence and not decoder.embedding.layer.learned_positions:
        warnings.warn(
            f"sequence_length={config.sequence_length} is beyond the {decoder.longest_sequence} positions that the "
            "model was made for. Its output will degrade past them.",
            stacklevel=2,
        )
    return config


def _falling_back(source: Source, cause: str, target: str) -> str:
    if source.options.require_compiled:
        raise DeviceError(
            f"{cause} require_compiled forbids running on {target} instead, unless it is named as target."
        )
    return f"{cause} Running on {target}."


def usable_targets(eager: bool = False) -> tuple[str, ...]:
    """Best first."""
    chip = None if eager else usable_chip()[0]
    return (*filter(None, [chip]), *["cuda"] * torch.cuda.is_available(), "cpu")


def _is_tied(decoder: Decoder) -> bool:
    return not set(decoder.embedding.declared).isdisjoint(decoder.head.declared)


def _checkpoint_dtype(source: Source, reads_weights: bool) -> str:
    config = source.json(MODEL_CONFIG_NAME)
    if (name := dtype_name(config.get("dtype") or config.get("torch_dtype"))) in DTYPE_NAMES:
        return name
    if not reads_weights:
        warnings.warn(f"{source.label} names no dtype, so bfloat16 is assumed. Set it with torch_dtype.", stacklevel=2)
        return "bfloat16"
    files = source.open_tensors()
    quantized = files.schemes if isinstance(files, QuantizedTensors) else {}
    matrices = [own.dtype for name, own in files.headers.items() if len(own.shape) == 2 and name not in quantized]
    return _DTYPES_IN_FILES.get(matrices[0] if matrices else "", "float32")


UNTIED = {"tie_word_embeddings": False}


def has_distinct_head(source: Source, decoder: Decoder, fetches: bool) -> bool:
    """Whether the model must be untied to use both tensors, as transformers 5 does.

    Only if `fetches` are weights downloaded to find out. A tie that `config_overrides` asks for is never undone.
    """
    table = decoder.tied
    if table is None or source.manifest or UNTIED.keys() & (source.options.config_overrides or {}).keys():
        return False
    if not fetches and not source.is_local:
        return False
    try:
        if not source.may_hold("lm_head.weight"):
            return False
        files = source.open_tensors()
    except CheckpointError:  # a plan needs no weights, and whoever reads them reports this
        return False
    names = best_layout(decoder.layouts, decoder.stored(), files.headers)[table].names
    return all(name in files.headers for name in names) and not torch.equal(*(files.read(name) for name in names))
