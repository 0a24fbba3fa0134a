"""`config_overrides`: changes to a checkpoint's config.json."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._files import dump_json, parse_json
from ..errors import ConfigError

_BESIDE_THE_SCALING = ("rope_theta", "partial_rotary_factor")
_ORIGINAL = "original_max_position_embeddings"
TOKEN_KEYS, DTYPE_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id"), ("dtype", "torch_dtype")
ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_local_base_freq", *_BESIDE_THE_SCALING)
LISTS_BY_LAYER = ("layer_types", "mlp_layer_types", "no_rope_layers")
TEXT_CONFIG = "text_config"  # the section that holds a multimodal model's language model
_AT_BOTH_LEVELS = (*TOKEN_KEYS, *DTYPE_KEYS, "tie_word_embeddings")


def read_overrides(given: Any) -> Any:
    """Read overrides that are given as a mapping, as JSON text, or as a JSON file."""
    if isinstance(given, Mapping):
        try:
            return parse_json(dump_json(dict(given)), "it", ConfigError)
        except TypeError as cause:
            raise ValueError(f"it must hold only what JSON can: {cause}") from cause
    if not isinstance(given, str | os.PathLike):
        return given
    if str(given).lstrip().startswith("{"):
        return parse_json(str(given).encode(), "it", ConfigError)
    try:
        return parse_json(Path(given).expanduser().read_bytes(), "that file", ConfigError)
    except OSError as cause:
        raise ValueError(f"it is neither a JSON object nor a file that can be read ({cause.strerror})") from cause


def apply_overrides(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The values of config.json with the overrides applied.

    A section is merged into the old one, but a RoPE scaling replaces the old scaling, and leaves the base.
    A smaller `num_hidden_layers` keeps the first layers, each of the kind that it was.
    A multimodal model's overrides are its language model's, whether they are given at the top or under `text_config`.
    """
    if isinstance(inner := values.get(TEXT_CONFIG), dict) and inner:
        overrides = flat_overrides(overrides)
        outer = {key: value for key, value in values.items() if key != TEXT_CONFIG}
        outer = apply_overrides(outer, {key: overrides[key] for key in _AT_BOTH_LEVELS if key in overrides})
        return outer | {TEXT_CONFIG: apply_overrides(inner, overrides)}
    if _has_two_ropes(older_rope_spelling(values)):  # which no older key can express
        if isinstance(sections := overrides.get("rope_parameters"), dict):
            old = values["rope_parameters"]
            merged = {kind: _merged_rope(old.get(kind), section) for kind, section in sections.items()}
            overrides = {**overrides, "rope_parameters": old | merged}
    elif overrides.keys() & set(ROPE_KEYS):
        values, overrides = older_rope_spelling(values), older_rope_spelling(overrides)
        overrides = _unshadowed(overrides, values)
    changed = {key: value for key, value in values.items() if not (key in DTYPE_KEYS and overrides.keys() & DTYPE_KEYS)}
    for key, value in overrides.items():
        merges = key not in ROPE_KEYS and isinstance(value, dict) and isinstance(values.get(key), dict)
        changed[key] = values[key] | value if merges else value
    if type(layers := overrides.get("num_hidden_layers")) is int:
        changed |= {key: changed[key][:layers] for key in LISTS_BY_LAYER if isinstance(changed.get(key), list)}
    return changed


def flat_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The overrides, with those under `text_config` moved to the top."""
    if not isinstance(inner := overrides.get(TEXT_CONFIG), dict):
        return dict(overrides)
    return {key: value for key, value in overrides.items() if key != TEXT_CONFIG} | inner


def with_text_config(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values of config.json, where a multimodal model's language model fills in those that the top lacks."""
    inner = values.get(TEXT_CONFIG)
    return (
        {**inner, **{key: value for key, value in values.items() if value is not None}}
        if isinstance(inner, dict)
        else dict(values)
    )


def _merged_rope(old: Any, new: Any) -> Any:
    """Change some of a layer type's RoPE options. A section that names its type replaces the old one."""
    return old | new if isinstance(old, dict) and isinstance(new, dict) and "rope_type" not in new else new


def _has_two_ropes(values: Mapping[str, Any]) -> bool:
    return isinstance(sections := values.get("rope_parameters"), dict) and "full_attention" in sections


def _unshadowed(overrides: dict[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Copy the options of a new RoPE scaling to the keys that would overrule them."""
    if not isinstance(scaling := overrides.get("rope_scaling"), dict):
        return overrides
    if "type" in scaling:  # Gemma reads only the newer name
        overrides = overrides | {"rope_scaling": {"rope_type": scaling["type"]} | scaling}
    if _ORIGINAL in scaling and _ORIGINAL in values:
        overrides = {_ORIGINAL: scaling[_ORIGINAL]} | overrides
    return overrides


def older_rope_spelling(values: Mapping[str, Any]) -> dict[str, Any]:
    """Move each RoPE option to its transformers 4 key, so that no override is shadowed by another spelling of it."""
    older = dict(values)
    for key in ("rope_parameters", "rope_scaling"):
        if not isinstance(section := values.get(key), dict):
            continue
        if "full_attention" in section or "sliding_attention" in section:  # Gemma's two
            local = section.get("sliding_attention") or {}
            is_partial = "partial_rotary_factor" in (section.get("full_attention") or ())
            if is_partial or local.get("rope_type", "default") != "default":
                return dict(values)
            older |= {"rope_local_base_freq": local["rope_theta"]} if "rope_theta" in local else {}
            section = section.get("full_attention") or {}
        scaling = {name: value for name, value in section.items() if name not in _BESIDE_THE_SCALING}
        older |= {name: section[name] for name in _BESIDE_THE_SCALING if name in section}
        older.pop(key, None)
        if scaling:
            older["rope_scaling"] = None if scaling == {"rope_type": "default"} else scaling
    return older
