"""How an adapter changes its base's config.json: the embedding and head, new biases, and replicated layers."""

import copy
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ...configs.overrides import LISTS_BY_LAYER
from ...errors import CheckpointError, UnsupportedArchitectureError
from ..tensors import Header
from .changes import Change, plain_name
from .options import Options

TABLE = re.compile(r"(.*\.)?(embed_tokens|wte)\.weight")
HEAD = "lm_head.weight"
# The switches of config.json that give modules a bias, and those modules.
BIAS_SWITCHES = {
    "attention_bias": re.compile(r".*\.self_attn\.[qkvo]_proj"),
    "mlp_bias": re.compile(r".*\.mlp\.(gate|up|down)_proj"),
    "use_bias": re.compile(r".*\.(self_attn\.[qkvo]|mlp\.(shared_experts\.)?(gate|up|down))_proj"),
    "lm_head_bias": re.compile("lm_head"),
}
# Every key of config.json that an adapter can change.
ADAPTED_KEYS = frozenset(("tie_word_embeddings", "vocab_size", "num_hidden_layers", *LISTS_BY_LAYER, *BIAS_SWITCHES))

_END = re.compile(r"(^|\.)(embed_tokens|wte|lm_head)\.")


def changes_to_ends(headers: Mapping[str, Header]) -> dict[str, Any]:
    """An adapter trains a tied embedding and head apart, and may have added tokens to them."""
    ends = {plain_name(name): header for name, header in headers.items() if _END.search(name)}
    sizes = [header.shape[0] for name, header in ends.items() if name == HEAD or TABLE.fullmatch(name)]
    return ({"tie_word_embeddings": False} if ends else {}) | ({"vocab_size": sizes[0]} if sizes else {})


def bias_switches(changes: Iterable[Change], config: Mapping[str, Any]) -> list[str]:
    """The switches that are off in the base, and must be on for the biases that lora_bias trained."""
    modules = [change.module for change in changes if change.target.endswith(".bias") and "lora_B" in change.pieces]
    if not modules:
        return []
    defaults = _in_transformers({"model_type": config.get("model_type")})
    return [
        switch
        for switch, pattern in BIAS_SWITCHES.items()
        if switch in defaults and not config.get(switch) and any(map(pattern.fullmatch, modules))
    ]


def layer_sources(options: Options, config: Mapping[str, Any], label: str) -> list[int]:
    """Under layer_replication, the base's layer that each of the merged model's layers starts from."""
    if not (ranges := options.get("layer_replication")):
        return []
    if type(count := config.get("num_hidden_layers")) is not int:
        raise UnsupportedArchitectureError(
            f"The adapter {label} has layer_replication={ranges!r:.200}, which PEFT doesn't apply to a "
            f"{config.get('model_type')} model."
        )
    try:
        if all(0 <= start < stop <= count for start, stop in ranges):
            return [layer for start, stop in ranges for layer in range(start, stop)]
    except (TypeError, ValueError):
        pass
    raise CheckpointError(
        f"The adapter {label} has layer_replication={ranges!r:.200}, but it must be pairs of a start and a stop "
        f"within its base's {count} layers."
    )


def replicated_layers(options: Options, config: Mapping[str, Any], label: str) -> dict[str, Any]:
    """Each copy of a layer is of that layer's kind."""
    if not (sources := layer_sources(options, config, label)):
        return {}
    values = _in_transformers(config)
    lists = {key: [values[key][layer] for layer in sources] for key in LISTS_BY_LAYER if values.get(key)}
    return {"num_hidden_layers": len(sources), **lists}


def _in_transformers(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config with everything spelt out that transformers derives or has a default for."""
    import transformers  # late, as it takes seconds

    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        return dict(config)
    try:
        return transformers.AutoConfig.for_model(**copy.deepcopy(dict(config))).to_dict()
    except Exception as cause:  # it rejects a config with any kind of error
        raise CheckpointError(f"transformers can't read the config.json of the adapter's base: {cause}") from cause
