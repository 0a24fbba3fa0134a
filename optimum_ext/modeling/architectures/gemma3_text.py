"""Gemma 3: sliding and full layers with a RoPE each, norms before and after every layer, and weights stored less 1."""

from dataclasses import replace

from ..decoder import Decoder, stack
from ..encoder import bidirectional
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..layers.mlp import ACTIVATIONS
from ..rope_scaling import rope_by_layer_type
from ..standard import (
    FULL,
    SLIDING,
    by_layer_type,
    read_attention,
    read_blocks,
    read_head_size,
    read_layers,
    read_mlp,
    read_norm,
)
from .gemma2 import LAYOUT

_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}


def build(config: Hyperparameters) -> Decoder:
    activation = config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
    config = config.with_defaults(**_DEFAULTS).with_values(hidden_act=activation)
    full, local = rope_by_layer_type(config).values()
    kinds = {FULL: _attention(full, 0), SLIDING: _attention(local, config.integer("sliding_window", 4096))}
    period = config.integer("sliding_window_pattern", 6)
    attention = by_layer_type(config, kinds, [SLIDING if (i + 1) % period else FULL for i in read_layers(config)])
    norm = replace(read_norm(config), offset=1.0)
    decoder = stack(
        config,
        read_blocks(config, attention, read_mlp(config), norm=norm, output_norm=norm),
        embedding_scale=norm.size**0.5,
        logit_softcap=config.number("final_logit_softcapping") if "final_logit_softcapping" in config else None,
        layouts=[LAYOUT],
    )
    is_encoder = config.switch("use_bidirectional_attention")  # as EmbeddingGemma is
    return bidirectional(decoder, lambda window: window // 2 + 1) if is_encoder else decoder


def _attention(config: Hyperparameters, window: int) -> Attention:
    norm = replace(read_norm(config, read_head_size(config)), offset=1.0)
    bias, scale = config.switch("attention_bias"), config.number("query_pre_attn_scalar", 256) ** -0.5
    return read_attention(config, bias, scale=scale, window=window, query_norm=norm, key_norm=norm)
