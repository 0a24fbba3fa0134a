"""Llama, and the checkpoints that share its model_type: SmolLM2, TinyLlama, Yi and others."""

from ..decoder import Decoder, stack
from ..hyperparameters import Hyperparameters
from ..standard import LLAMA_SIZES, read_attention, read_blocks, read_mlp


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**LLAMA_SIZES)
    attention = read_attention(config, config.switch("attention_bias"))
    return stack(config, read_blocks(config, attention, read_mlp(config, config.switch("mlp_bias"))))
