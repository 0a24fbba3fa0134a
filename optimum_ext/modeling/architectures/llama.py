"""Llama, and the checkpoints that share its model_type: SmolLM2, TinyLlama, Yi and others."""

from collections.abc import Sequence
from dataclasses import replace

from ..decoder import Decoder, stack
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..layers.block import Block
from ..layers.mlp import ACTIVATIONS, GatedMLP
from ..layers.norm import RMSNorm
from ..rope_scaling import read_rope


def build(config: Hyperparameters) -> Decoder:
    bias = config.switch("attention_bias")
    return build_like_llama(config, qkv_bias=bias, output_bias=bias, mlp_bias=config.switch("mlp_bias"))


def build_like_llama(
    config: Hyperparameters,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    windows: Sequence[int] | None = None,
    default_positions: int = 2048,
) -> Decoder:
    hidden, heads = config.integer("hidden_size"), config.integer("num_attention_heads")
    kv_heads, head_size = config.integer("num_key_value_heads", heads), config.integer("head_dim", hidden // heads)
    if heads % kv_heads:
        config.reject("num_key_value_heads", f"a divisor of num_attention_heads={heads}")
    rope, longest = read_rope(config, head_size, config.integer("max_position_embeddings", default_positions))
    norm = RMSNorm(hidden, config.number("rms_norm_eps", 1e-6))
    attention = Attention(hidden, heads, kv_heads, head_size, rope.size, qkv_bias, output_bias)
    mlp = GatedMLP(
        hidden, config.integer("intermediate_size"), config.choice("hidden_act", ACTIVATIONS, "silu"), mlp_bias
    )
    windows = windows or [0] * config.integer("num_hidden_layers")
    return stack(config, [Block(norm, replace(attention, window=w), mlp) for w in windows], norm, rope, longest)
