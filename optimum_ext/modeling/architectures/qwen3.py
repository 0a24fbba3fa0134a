"""Qwen3: Qwen2 without the bias, and with a norm on each head of the queries and keys."""

from ..decoder import Decoder, stack
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..standard import read_attention, read_blocks, read_head_size, read_norm
from .qwen2 import DEFAULTS, sliding_late


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**DEFAULTS, head_dim=128)
    return stack(config, read_blocks(config, sliding_late(config, normed_attention(config))))


def normed_attention(config: Hyperparameters, window: int = 0) -> Attention:
    norm = read_norm(config, read_head_size(config))
    return read_attention(config, config.switch("attention_bias"), query_norm=norm, key_norm=norm, window=window)
