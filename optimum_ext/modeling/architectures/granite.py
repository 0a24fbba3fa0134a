"""Granite: Llama with multipliers on the embedding, the scores, each block's outputs and the logits."""

from typing import Any

from ..decoder import Decoder, stack
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..layers.experts import Mixture
from ..layers.mlp import MLP
from ..standard import LLAMA_SIZES, read_attention, read_blocks, read_mlp


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**LLAMA_SIZES)
    return build_around(config, read_mlp(config, config.switch("mlp_bias")))


def scaled_attention(config: Hyperparameters, **fields: Any) -> Attention:
    scale = config.number("attention_multiplier", 1)
    return read_attention(config, config.switch("attention_bias"), scale=scale, **fields)


def build_around(config: Hyperparameters, mlp: MLP | Mixture, mixers: Any = None, **options: Any) -> Decoder:
    mixers = mixers or scaled_attention(config)
    return stack(
        config,
        read_blocks(config, mixers, mlp, residual_scale=config.number("residual_multiplier", 1)),
        embedding_scale=config.number("embedding_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
        **options,
    )
