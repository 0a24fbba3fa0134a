"""The language model of the encoder-free Gemma 4: Gemma 4 without experts or per-layer embeddings."""

from ..decoder import Decoder
from ..hyperparameters import Hyperparameters
from . import gemma4_text


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(max_position_embeddings=262144, sliding_window=1024)
    return gemma4_text.build(config.with_values(hidden_size_per_layer_input=0, enable_moe_block=False))
