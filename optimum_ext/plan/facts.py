"""Reading what `resolve` needs to know of a checkpoint and of this machine."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from ..artifact.source import Source
from ..backends.backend import Backend
from ..backends.registry import BACKENDS, backend_for, unusable_device, usable_targets
from ..checkpoint.names import GENERATION_CONFIG_NAME, MODEL_CONFIG_NAME
from ..checkpoint.sentence_modules import read_sentence_modules
from ..configs.neuron_config import NeuronConfig
from ..configs.overrides import DTYPE_KEYS, TEXT_CONFIG, TOKEN_KEYS, flat_overrides, with_text_config
from ..configs.precision import DTYPE_NAMES, dtype_name
from ..configs.tasks import FEATURE_EXTRACTION, GENERATING_TASKS, TEXT_GENERATION
from ..configs.validated import suggest
from ..errors import CheckpointError, ConfigError, UnsupportedArchitectureError
from ..modeling.decoder import Decoder
from ..modeling.hyperparameters import Hyperparameters
from ..modeling.layers.experts import Mixture
from ..modeling.layers.mlp import GatedMLP
from ..modeling.layers.norm import LayerNorm, PlainRMSNorm
from ..modeling.layout import best_layout
from ..modeling.registry import build_decoder
from ..modeling.rope_scaling import check_rope_overrides
from ..modeling.tasks import with_sentence_modules
from .precision import QuantizationFacts
from .ranks import Torchrun

UNTIED = {"tie_word_embeddings": False}
_DTYPES_IN_FILES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16"}


@dataclass(frozen=True, kw_only=True)
class CheckpointFacts:
    """What a config depends on in a checkpoint or an artifact."""

    label: str  # for messages
    model_type: str
    dtype: str | None
    longest_sequence: int  # that the model was made for
    most_stages: int  # that a pipeline can cut it into
    kv_heads: tuple[int, ...]  # of each attention layer
    task: str = TEXT_GENERATION
    is_bidirectional: bool = False
    shares_kv: bool = False  # between layers
    learned_positions: int = 0  # the rows of its table of positions, if it has one
    dynamic_rope_limit: int | None = None
    has_experts: bool = False
    glu_mlp: bool = True
    qk_layernorm: bool = False
    is_tied: bool = False  # the head is the embedding's table
    checkpoint_id: str | None = None  # None for an artifact, whose saved config has it
    commit: str | None = None
    saved_config: NeuronConfig | None = None
    bundled_targets: frozenset[str] = frozenset()  # that an artifact has compiled files for
    bundled_kv_scales: str | None = None  # their folder
    quantization: QuantizationFacts | None = None  # if the weights are stored quantized


@dataclass(frozen=True, kw_only=True)
class MachineFacts:
    """What a config depends on in the machine that loads the model."""

    targets: tuple[str, ...]  # that it can run, best first
    eager_targets: tuple[str, ...]  # the same, under enforce_eager
    unusable_device: str | None = None  # why a device that it has can't be used
    rank_capacity: Mapping[str, tuple[int, str]] = field(default_factory=dict)  # by target, such as (2, "GPU")
    torchrun: Torchrun | None = None
    must_run: bool = True  # False for a plan that is only reported on, which keeps a target that isn't here
    may_fall_back: bool = True  # to another target than an artifact's, or than the best device


def read_machine(must_run: bool, may_fall_back: bool) -> MachineFacts:
    backends: dict[str, type[Backend]] = {name: backend_for(name) for backend in BACKENDS for name in backend.targets}
    return MachineFacts(
        targets=usable_targets(),
        eager_targets=usable_targets(enforce_eager=True),
        unusable_device=unusable_device(),
        rank_capacity={
            target: (count, backend.device_noun)
            for target, backend in backends.items()
            if (count := backend.rank_capacity()) is not None
        },
        torchrun=Torchrun.find(),
        must_run=must_run,
        may_fall_back=may_fall_back,
    )


def read_checkpoint(source: Source, decoder: Decoder) -> CheckpointFacts:
    """The facts that take no download: all but `quantization`, `bundled_kv_scales` and a dtype that isn't declared."""
    values, attentions = with_text_config(source.json(MODEL_CONFIG_NAME)), decoder.attentions.values()
    mlps = [module.layer.mlp for module in decoder.blocks if module.layer.mlp]
    dtype = dtype_name(values.get("dtype") or values.get("torch_dtype"))
    toolchains = source.stores.toolchains if source.manifest else ()
    return CheckpointFacts(
        label=source.label,
        model_type=values["model_type"],
        dtype=dtype if dtype in DTYPE_NAMES else None,
        longest_sequence=decoder.longest_sequence,
        most_stages=decoder.last_cut + 1,
        kv_heads=tuple(attention.kv_heads for attention in attentions),
        task=decoder.task,
        is_bidirectional=decoder.is_bidirectional,
        shares_kv=any(attention.kv_source is not None for attention in attentions),
        learned_positions=decoder.embedding.layer.learned_positions - decoder.embedding.layer.first_position,
        dynamic_rope_limit=min((scheme.limit for scheme in decoder.position_encodings if scheme.limit), default=None),
        has_experts=bool(decoder.routers),
        glu_mlp=all(mlp.is_gated if isinstance(mlp, Mixture) else isinstance(mlp, GatedMLP) for mlp in mlps),
        qk_layernorm=any(isinstance(attention.key_norm, PlainRMSNorm | LayerNorm) for attention in attentions),
        is_tied=not set(decoder.embedding.declared).isdisjoint(decoder.head.declared),
        checkpoint_id=None if source.manifest else source.location.id,
        commit=None if source.manifest else source.location.commit,
        saved_config=source.saved_config,
        bundled_targets=frozenset(part for name in toolchains for part in name.split("/")),
    )


def read_stored_dtype(source: Source) -> str:
    """The dtype of the first unquantized matrix. This fetches the weights."""
    files = source.open_tensors()
    floats = (header for name, header in files.headers.items() if name not in files.schemes)
    stored = next((header.dtype for header in floats if len(header.shape) == 2), "")
    return _DTYPES_IN_FILES.get(stored, "float32")


def read_decoder(source: Source, task: str) -> Decoder:
    hyperparameters, overrides = Hyperparameters(source.json(MODEL_CONFIG_NAME)), source.options.config_overrides
    try:
        check_rope_overrides(flat_overrides(overrides or {}))
        decoder = build_model(source, task, hyperparameters)
    except CheckpointError as cause:
        if not overrides:
            raise
        raise type(cause)(f"After config_overrides, {cause}") from cause
    _check_overrides_are_read(source, hyperparameters)
    return decoder


def build_model(source: Source, task: str, config: Hyperparameters) -> Decoder:
    decoder = build_decoder(config, task)
    if task == FEATURE_EXTRACTION:
        with suppress(UnsupportedArchitectureError):  # the hidden states are still right, and `encode` reports it
            return with_sentence_modules(decoder, read_sentence_modules(source.small_files))
    return decoder


def _check_overrides_are_read(source: Source, config: Hyperparameters) -> None:
    """An override that nothing reads would be ignored in silence."""
    known = {*config.keys_read, *TOKEN_KEYS, *DTYPE_KEYS}
    overrides = source.options.config_overrides or {}
    overrides = flat_overrides(overrides) if TEXT_CONFIG in known else overrides
    sections = {key.partition(".")[0] for key in known if "." in key}
    inner = [f"{name}.{key}" for name in sections & overrides.keys() for key in overrides[name] or ()]
    for key in (*overrides, *inner):
        if key not in known or (key in overrides and "." in key):
            raise ConfigError(
                f"config_overrides has {key!r}, which this {config.get('model_type')} model makes no use of."
                + suggest(key, known)
            )


def check_tokenizer(source: Source, decoder: Decoder) -> None:
    """Warn if the `tokenizer` option names one that doesn't seem to suit the model."""
    if (name := source.options.tokenizer) is None:
        return
    files, vocabulary = source.small_files, decoder.embedding.layer.vocabulary
    inner = source.json("tokenizer.json").get("model") if "tokenizer.json" in files else None
    if isinstance(inner, dict) and (size := len(inner.get("vocab") or ())) > vocabulary:
        warnings.warn(
            f"tokenizer={name!r} has {size:,} tokens, but the model has {vocabulary:,}. It may be another model's.",
            stacklevel=2,
        )
    configs = [
        with_text_config(source.json(file)) for file in (MODEL_CONFIG_NAME, GENERATION_CONFIG_NAME) if file in files
    ]
    if decoder.task in GENERATING_TASKS and all(config.get("eos_token_id") is None for config in configs):
        warnings.warn(
            f"{source.label} names no EOS token, so only a length will end an answer. "
            'Give its id as in config_overrides={"eos_token_id": 1}.',
            stacklevel=2,
        )


def has_distinct_head(source: Source, decoder: Decoder, fetches: bool) -> bool:
    """Whether the model must be untied to use both tensors, as transformers 5 does.

    Only if `fetches` are weights downloaded to find out. A tie that `config_overrides` asks for is never undone.
    """
    table = decoder.tied
    if (
        table is None
        or decoder.task not in GENERATING_TASKS
        or source.manifest
        or UNTIED.keys() & (source.options.config_overrides or {}).keys()
    ):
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
