"""Qwen3-VL's language model, which on text is Qwen3 with other defaults."""

from ..decoder import Decoder
from ..hyperparameters import Hyperparameters
from . import qwen3

DEFAULTS = {"max_position_embeddings": 128000, "rope_theta": 5e5}


def build(config: Hyperparameters) -> Decoder:
    return qwen3.build(config.with_defaults(**DEFAULTS))
