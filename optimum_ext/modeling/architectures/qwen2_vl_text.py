"""The language model of Qwen2-VL and Qwen2.5-VL, which on text is Qwen2 with other defaults."""

from ..decoder import Decoder
from ..hyperparameters import Hyperparameters
from . import qwen2

_DEFAULTS = {
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "max_window_layers": 80,
}


def build(config: Hyperparameters) -> Decoder:
    return qwen2.build(config.with_defaults(**_DEFAULTS))
