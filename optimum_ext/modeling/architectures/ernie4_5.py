"""ERNIE 4.5: Llama whose RoPE pairs neighbouring values, with one switch for all biases."""

from ..decoder import Decoder, stack
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..rope_scaling import read_rope
from ..standard import read_attention, read_blocks, read_head_size, read_mlp

DEFAULTS = {
    "vocab_size": 103424,
    "max_position_embeddings": 131072,
    "rope_theta": 5e5,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
_SIZES = {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 18,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 128,
}


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**DEFAULTS, **_SIZES)
    return stack(
        config, read_blocks(config, interleaved_attention(config), read_mlp(config, config.switch("use_bias")))
    )


def interleaved_attention(config: Hyperparameters) -> Attention:
    rope = read_rope(config, read_head_size(config), interleaved=True)
    return read_attention(config, config.switch("use_bias"), positions=rope)
