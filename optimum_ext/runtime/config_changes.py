"""transformers' ways to change a model's config at loading, turned into config_overrides and settings."""

import os
from typing import Any

from transformers import AutoConfig, PretrainedConfig

from ..artifact.adapter.model_config import ADAPTED_KEYS
from ..artifact.names import MODEL_CONFIG_NAME
from ..artifact.source import Source
from ..configs.loading import ALIASES, KEYWORDS, LoadOptions, split_keywords
from ..configs.neuron_config import NeuronConfig
from ..configs.overrides import DTYPE_KEYS, ROPE_KEYS, TOKEN_KEYS, apply_overrides
from ..configs.precision import dtype_name
from ..configs.validated import require
from ..errors import CheckpointError, ConfigError
from ..modeling.hyperparameters import Hyperparameters
from ..modeling.registry import build_decoder
from .companions import read_model_config
from .generation_options import plain
from .loading_keywords import check_supported

_IN_SEVERAL_PLACES = (*ROPE_KEYS, *TOKEN_KEYS)  # so one that agrees with config.json may still change something


def with_config_changes(model: Any, base: NeuronConfig | None, config: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """Turn a changed `config`, and keywords that name its attributes such as `pad_token_id`, into config_overrides."""
    unknown = keywords.keys() - {*KEYWORDS, "variant"} - getattr(type(base), "model_fields", {}).keys()
    if config is None and not unknown:
        return keywords
    ours = {name: value for name, value in keywords.items() if name not in {*unknown, "variant"}}
    options, settings = split_keywords(ours)
    revision = settings.get("checkpoint_revision") or getattr(base, "checkpoint_revision", None)
    unchanged = options.model_copy(update={"config_overrides": None})
    source = Source(model, unchanged, checkpoint=(settings.get("checkpoint_id"), revision))
    stored = read_model_config(source)
    before = stored.to_dict()
    given = {} if config is None else _read_config(config, options).to_dict()
    changes = {name: value for name, value in given.items() if value != before.get(name)}
    check_supported(changes)

    attributes = unknown & {*vars(stored), *stored.attribute_map, *_IN_SEVERAL_PLACES}
    changes |= {stored.attribute_map.get(name, name): plain(keywords[name]) for name in attributes}
    changes = {
        name: value for name, value in changes.items() if value != before.get(name) or name in _IN_SEVERAL_PLACES
    }
    overrides = _that_matter(_keeping_merged_structure(changes, source), source) | (options.config_overrides or {})
    remaining = {name: value for name, value in keywords.items() if name not in attributes}

    is_dtype_set = settings.get("torch_dtype") or "torch_dtype" in getattr(base, "model_fields_set", ())
    if not is_dtype_set and (dtype := _dtype_in(given)) not in (None, _dtype_in(source.json(MODEL_CONFIG_NAME))):
        remaining = {name: value for name, value in remaining.items() if ALIASES.get(name) != "torch_dtype"}
        remaining["torch_dtype"] = dtype
    return remaining | {"config_overrides": overrides or None}


def _read_config(config: Any, options: LoadOptions) -> PretrainedConfig:
    if isinstance(config, PretrainedConfig):
        return config
    if not isinstance(config, str | os.PathLike):
        raise ConfigError(f"config must be a transformers config or the path of one, not a {type(config).__name__}.")
    hub = {"revision", "subfolder", "token", "cache_dir", "local_files_only", "trust_remote_code"}
    try:
        return AutoConfig.from_pretrained(config, **options.model_dump(include=hub, exclude_none=True))
    except Exception as cause:  # transformers rejects a config with any kind of error
        raise ConfigError(f"config={os.fspath(config)!r} can't be read as a transformers config: {cause}") from cause


def _dtype_in(values: dict[str, Any]) -> str | None:
    return next((dtype_name(values[key]) for key in DTYPE_KEYS if values.get(key)), None)


def _keeping_merged_structure(changes: dict[str, Any], source: Source) -> dict[str, Any]:
    """Without the changes that only restate the model as it was before an adapter or an export changed it.

    As in transformers and PEFT, a given config describes the base, and the adapter is applied to that.
    """
    if source.manifest and changes.get("tie_word_embeddings"):  # transformers 5 doesn't tie a head that is stored
        changes = {name: value for name, value in changes.items() if name != "tie_word_embeddings"}
    if not (names := sorted(changes.keys() & ADAPTED_KEYS)):
        return changes
    advice = "To change the merged model, use config_overrides."
    try:
        base = source.adapter_base()
    except CheckpointError as cause:
        raise ConfigError(
            f"{names[0]} differs from that of {source.label}, whose adapter's base can't be read to tell whether it "
            f"is a change: {cause} Leave it out. {advice}"
        ) from cause
    if base is None:  # a pushed artifact doesn't record a local adapter, which may have added layers
        require(
            source.manifest is None or "num_hidden_layers" not in names,
            f"num_hidden_layers differs from that of the artifact {source.label}. Leave it out, or change it with "
            "config_overrides.",
        )
        return changes
    before, merged = read_model_config(base).to_dict(), read_model_config(source).to_dict()
    adapted = [name for name in names if before.get(name) != merged.get(name)]
    for name in adapted:
        require(
            changes[name] == before.get(name),
            f"{name}={changes[name]!r} is given, but the adapter of {source.label} changes it from "
            f"{before.get(name)!r} to {merged.get(name)!r}. {advice}",
        )
    return {name: value for name, value in changes.items() if name not in adapted}


def _that_matter(changes: dict[str, Any], source: Source) -> dict[str, Any]:
    """Without the changes that the architecture doesn't read, such as a dropout rate."""
    changes = {name: value for name, value in changes.items() if name not in DTYPE_KEYS}
    hyperparameters = Hyperparameters(apply_overrides(source.json(MODEL_CONFIG_NAME), changes))
    build_decoder(hyperparameters)
    return {name: value for name, value in changes.items() if name in {*hyperparameters.keys_read, *TOKEN_KEYS}}
