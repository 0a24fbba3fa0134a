"""Qwen2 and Qwen2.5: Llama with a bias on QKV, and optionally a sliding window in the later layers."""

from ..decoder import Decoder, stack
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..standard import LLAMA_SIZES, read_attention, read_blocks, read_layers, read_window, sliding_where

DEFAULTS = LLAMA_SIZES | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**DEFAULTS)
    return stack(config, read_blocks(config, sliding_late(config, read_attention(config, qkv_bias=True))))


def sliding_late(config: Hyperparameters, attention: Attention) -> list[Attention]:
    first = config.integer("max_window_layers", 28, least=0)
    return sliding_where(config, attention, read_window(config), [layer >= first for layer in read_layers(config)])
