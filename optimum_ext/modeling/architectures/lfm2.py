"""LFM2: gated short convolutions, with a few attention layers among them."""

import math

from ..decoder import Decoder, stack
from ..hyperparameters import Hyperparameters
from ..layers.recurrent import ShortConvolution
from ..layout import Layout
from ..standard import (
    FULL,
    by_layer_type,
    read_attention,
    read_blocks,
    read_head_size,
    read_layers,
    read_mlp,
    read_norm,
)

_DEFAULTS = {
    "vocab_size": 65536,
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "block_ffn_dim_multiplier": 1,
}
_LAYOUT = Layout(
    {
        r"model\.norm": "model.embedding_norm",
        "input_layernorm": "operator_norm",
        "post_attention_layernorm": "ffn_norm",
        r"\.([qk])_norm": r".\1_layernorm",
        r"\.o_proj": ".out_proj",
        r"conv\.[bcx]_proj": "conv.in_proj",
        r"\.x_conv": ".conv",
        r"\.mlp\.": ".feed_forward.",
        "gate_proj": "w1",
        "down_proj": "w2",
        "up_proj": "w3",
    },
    depthwise=r"conv\.conv\.",
)


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**_DEFAULTS).with_aliases(rms_norm_eps="norm_eps", intermediate_size="block_ff_dim")
    is_tied = config.switch("tie_word_embeddings", True) and config.switch("tie_embedding", True)
    config = config.with_values(hidden_act="silu", tie_word_embeddings=is_tied)
    hidden, norm, layers = config.integer("hidden_size"), read_norm(config, read_head_size(config)), read_layers(config)
    run, bias = math.gcd(hidden, 64), config.switch("conv_bias")  # ranks split its channels in such runs
    taps = config.integer("conv_L_cache", 3, least=2)
    convolution = ShortConvolution(
        hidden, hidden // run, hidden // run, run, taps=taps, bias=bias, convolution_bias=bias
    )
    kinds = {FULL: read_attention(config, query_norm=norm, key_norm=norm), "conv": convolution}
    attending = config.integers("full_attn_idxs", list(layers))
    mixers = by_layer_type(config, kinds, [FULL if layer in attending else "conv" for layer in layers])
    return stack(config, read_blocks(config, mixers, read_mlp(config, width=_width(config))), layouts=[_LAYOUT])


def _width(config: Hyperparameters) -> int:
    width = config.integer("intermediate_size")
    if not config.switch("block_auto_adjust_ff_dim", True):
        return width
    if "block_ffn_dim_multiplier" not in config:
        return 2 * width // 3
    width = int(config.number("block_ffn_dim_multiplier") * (2 * width // 3))
    return width + -width % config.integer("block_multiple_of", 256)
