"""Configs that optimum-ext 0.1.0 stored, which read some ambiguous options differently from today's rules."""

from typing import Any

from ..configs.neuron_config import ConfigInputs, NeuronConfig
from ..errors import ArtifactError
from .manifest import Manifest

Values = dict[str, Any]

_RELEASE = "0.1.0"
_ORIGINAL = "original_max_position_embeddings"
_FULL, _SLIDING = "full_attention", "sliding_attention"
# In that release, the family's name for a size won over the usual one.
_FAMILY_NAMES = {
    "gpt2": {
        "hidden_size": "n_embd",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
        "max_position_embeddings": "n_positions",
    },
    "mpt": {"hidden_size": "d_model", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"},
    "ernie4_5_moe": {"num_experts_per_tok": "moe_k"},
}


def respelling(values: Values, written_by: str) -> Values:
    """The keys to replace in a stored config.json, so that it computes what it did in the version that stored it.

    There are none for a config that has been respelt already.
    """
    if written_by != _RELEASE:
        return {}
    config, family = _without_nulls(values), values.get("model_type", "")
    changes = _gemma_rope(config) if family == "gemma3_text" else _rope(config, family)
    for usual, name in _FAMILY_NAMES.get(family, {}).items():
        if usual in config and name in config:
            changes[usual] = config[name]
    if family == "ernie4_5_moe" and "moe_num_experts" not in config:
        changes["moe_num_experts"] = config.get("num_local_experts")
    if family == "gemma3_text" and values.get("hidden_activation", "") is None:
        changes["hidden_activation"] = config.get("hidden_act")
    if values.get("use_sliding_window", False) is None:
        changes["use_sliding_window"] = True
    if config.get("per_layer_config"):  # it wasn't read
        changes["per_layer_config"] = None
    return {key: value for key, value in changes.items() if value != values.get(key)}


def respelt_config(config: NeuronConfig, manifest: Manifest) -> NeuronConfig:
    """An artifact without weights quantizes them as it loads. In 0.1.0, int4 meant every matrix in groups of 32."""
    is_affected = manifest.written_by == _RELEASE and manifest.checkpoint and config.quantization == "int4"
    if is_affected and not config.quantization_group_size:
        return ConfigInputs(given={"quantization_group_size": 32}).over(config).build()
    return config


def _rope(config: Values, family: str) -> Values:
    """In 0.1.0 `rope_scaling` inherited the base in `rope_parameters`, and a null was no value.

    The original length at the top level won in every family, but had no default there.
    """
    newer, older = _without_nulls(config.get("rope_parameters")), _without_nulls(config.get("rope_scaling"))
    base = {name: newer[name] for name in ("rope_theta", "partial_rotary_factor") if name in newer}
    key, section = ("rope_scaling", base | older) if older else ("rope_parameters", newer)
    if family == "phimoe":
        section = _with_top_level_length(section, config)
    changes: Values = {key: section} if section else {}
    if family == "phi3" and _ORIGINAL in section and _ORIGINAL not in config:
        changes[_ORIGINAL] = section[_ORIGINAL]
    return changes


def _gemma_rope(config: Values) -> Values:
    """In 0.1.0 `type` named a scaling, a top-level original length won, and `truncate` was read within a section."""
    ropes = _without_nulls(config.get("rope_parameters"))
    stored_full = _without_nulls(ropes.get(_FULL)) | _without_nulls(config.get("rope_scaling"))
    stored_sliding = _without_nulls(ropes.get(_SLIDING))
    full, sliding = _with_top_level_length(stored_full, config), _with_top_level_length(stored_sliding, config)
    if "type" in full:
        full = full | {"rope_type": _rope_type(full)}
    truncates = {section.get("truncate", True) for section in (full, sliding) if _rope_type(section) == "yarn"}
    if len(truncates) > 1:
        raise ArtifactError("The stored config.json sets YaRN's truncate for only some layers, which isn't supported.")
    parameters: Values = {_SLIDING: sliding} if sliding != stored_sliding else {}
    if False in truncates:
        parameters["truncate"] = False
    if parameters:
        return {"rope_scaling": full or None, "rope_parameters": ropes | parameters}
    return {"rope_scaling": full} if full != stored_full else {}


def _with_top_level_length(section: Values, config: Values) -> Values:
    is_used = _ORIGINAL in config and _rope_type(section) in ("llama3", "yarn", "longrope")
    return section | {_ORIGINAL: config[_ORIGINAL]} if is_used else section


def _rope_type(section: Values) -> Any:
    return section.get("rope_type", section.get("type"))


def _without_nulls(section: Any) -> Values:
    """Anything but a section counts as an empty one. Reading the config reports it."""
    return {key: value for key, value in section.items() if value is not None} if isinstance(section, dict) else {}
