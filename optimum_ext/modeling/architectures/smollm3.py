"""SmolLM3: Llama with no RoPE in every fourth layer. Those layers may have a sliding window."""

from dataclasses import replace

from ..decoder import Decoder, stack
from ..hyperparameters import Hyperparameters
from ..layers.positions import NO_POSITIONS
from ..standard import read_attention, read_blocks, read_mlp, read_rope_layers, sliding_where

_DEFAULTS = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**_DEFAULTS)
    attention, rotates = read_attention(config, config.switch("attention_bias")), read_rope_layers(config)
    slides = [config.switch("use_sliding_window") and not flag for flag in rotates]
    each = sliding_where(config, attention, config.integer("sliding_window", 0, least=0), slides)
    for layer, has_rope in enumerate(rotates):
        if not has_rope:
            each[layer] = replace(each[layer], positions=NO_POSITIONS)
    return stack(config, read_blocks(config, each, read_mlp(config, config.switch("mlp_bias"))))
