"""How an adapter changes its base's config.json: the embedding and head, new biases, and replicated layers."""

import copy
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ...configs.overrides import LISTS_BY_LAYER
from ...errors import CheckpointError, UnsupportedArchitectureError
from ..tensors import Header
from .changes import Change, Options, canonical_ref, plain_name

EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|embed_in|wte|(backbone|model)\.embeddings)\.weight")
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

_EMBEDDING_OR_HEAD = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|lm_head|embed_out|(?:backbone|model)\.embeddings)\.")


def embedding_overrides(headers: Mapping[str, Header]) -> dict[str, Any]:
    """Untie the embedding and head if the adapter trains either, and follow any tokens that it has added."""
    trained = {plain_name(name): header for name, header in headers.items() if _EMBEDDING_OR_HEAD.search(name)}
    whole = [name for name in trained if canonical_ref(name).tensor == HEAD or EMBEDDING.fullmatch(name)]
    sizes = [trained[name].shape[0] for name in whole]
    if sizes:
        return {"tie_word_embeddings": False, "vocab_size": sizes[0]}
    return {"tie_word_embeddings": False} if trained else {}


def bias_switches(changes: Iterable[Change], config: Mapping[str, Any]) -> list[str]:
    """The switches that are off in the base, and must be on for the biases that lora_bias trained."""
    modules = [change.module for change in changes if change.target.endswith(".bias") and "lora_B" in change.pieces]
    if not modules:
        return []
    defaults = _with_defaults({"model_type": config.get("model_type")})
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
    """The keys of config.json that layer_replication changes: the number of layers, and the lists by layer."""
    if not (sources := layer_sources(options, config, label)):
        return {}
    values = _with_defaults(config)
    lists = {key: [values[key][layer] for layer in sources] for key in LISTS_BY_LAYER if values.get(key)}
    return {"num_hidden_layers": len(sources), **lists}


def _with_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config with everything spelt out that transformers derives or has a default for."""
    import transformers  # late, as it takes seconds

    if config.get("model_type") not in transformers.CONFIG_MAPPING:
        return dict(config)
    try:
        return transformers.AutoConfig.for_model(**copy.deepcopy(dict(config))).to_dict()
    except Exception as cause:  # it rejects a config with any kind of error
        raise CheckpointError(f"transformers can't read the config.json of the adapter's base: {cause}") from cause
