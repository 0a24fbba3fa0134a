"""ERNIE 4.5: Llama whose RoPE pairs neighbouring values, with one switch for all biases."""

from ..decoder import Decoder, stack
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..rope_scaling import read_rope
from ..standard import read_attention, read_blocks, read_head_size, read_mlp

DEFAULTS = {"max_position_embeddings": 131072, "rope_theta": 5e5, "rms_norm_eps": 1e-5, "tie_word_embeddings": True}


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**DEFAULTS, num_key_value_heads=2, head_dim=128)
    return stack(
        config, read_blocks(config, interleaved_attention(config), read_mlp(config, config.switch("use_bias")))
    )


def interleaved_attention(config: Hyperparameters) -> Attention:
    rope = read_rope(config, read_head_size(config), interleaved=True)
    return read_attention(config, config.switch("use_bias"), positions=rope)
