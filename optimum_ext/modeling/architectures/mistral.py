"""Mistral: Llama with a sliding window, in every layer or in those that `layer_types` names."""

from typing import Any

from ..decoder import Decoder, ReferenceAdapter, stack
from ..hyperparameters import Hyperparameters
from ..standard import LLAMA_SIZES, read_attention, read_blocks, read_layers, sliding_where

_DEFAULTS = LLAMA_SIZES | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**_DEFAULTS)
    window = config.integer("sliding_window", 0, least=0)
    attention = sliding_where(config, read_attention(config), window, [True for _ in read_layers(config)])
    return stack(config, read_blocks(config, attention), reference_adapter=ReferenceAdapter(config=_for_transformers))


def _for_transformers(values: dict[str, Any], length: int) -> dict[str, Any]:
    """Adapt the config for transformers, whose Mistral has the window everywhere, unlike its Ministral."""
    if not values.get("layer_types"):
        return values
    head_size = values.get("head_dim") or values["hidden_size"] // values["num_attention_heads"]
    return values | {"model_type": "ministral", "head_dim": head_size}
