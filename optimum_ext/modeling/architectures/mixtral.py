"""Mixtral: Mistral with experts, whose gates are renormalised."""

from ..decoder import Decoder, stack
from ..hyperparameters import Hyperparameters
from ..layers.experts import RENORMALISED, Router
from ..layout import STACKED_EXPERTS, Layout
from ..standard import LLAMA_SIZES, read_attention, read_blocks, read_mixture, read_routing

DEFAULTS = LLAMA_SIZES | {
    "intermediate_size": 14336,
    "num_local_experts": 8,
    "num_key_value_heads": 8,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-5,
}
LAYOUT = Layout({r"\.mlp\.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"})


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**DEFAULTS)
    attention = read_attention(config, window=config.integer("sliding_window", 0, least=0))
    mixture = read_mixture(config, Router(*read_routing(config), RENORMALISED))
    return stack(config, read_blocks(config, attention, mixture), layouts=[LAYOUT, STACKED_EXPERTS])
