"""SmolLM3: Llama with no RoPE in every fourth layer. Those layers may have a sliding window."""

from dataclasses import replace

from ..decoder import Decoder, stack
from ..hyperparameters import Hyperparameters
from ..layers.positions import NO_POSITIONS
from ..standard import read_attention, read_blocks, read_mlp, read_rope_layers, read_window, sliding_where

_DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "use_sliding_window": False,
    "tie_word_embeddings": True,
}


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**_DEFAULTS)
    attention, rotates = read_attention(config, config.switch("attention_bias")), read_rope_layers(config)
    each = sliding_where(config, attention, read_window(config), [not flag for flag in rotates])
    each = [own if flag else replace(own, positions=NO_POSITIONS) for own, flag in zip(each, rotates, strict=True)]
    return stack(config, read_blocks(config, each, read_mlp(config, config.switch("mlp_bias"))))
