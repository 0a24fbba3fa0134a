"""Qwen3-MoE: Qwen3 with experts in some layers or all. Its window, if any, is in every layer."""

from ..decoder import Decoder, stack
from ..hyperparameters import Hyperparameters
from ..layers.experts import RENORMALISED, Router
from ..standard import read_blocks, read_layers, read_mixture, read_mlp, read_routing, read_window
from .qwen2 import DEFAULTS
from .qwen3 import normed_attention


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**DEFAULTS, num_key_value_heads=4, num_experts_per_tok=8)
    router = Router(*read_routing(config), RENORMALISED if config.switch("norm_topk_prob") else None)
    mixture = read_mixture(config, router, config.integer("moe_intermediate_size"))
    dense, step = config.integers("mlp_only_layers", []), config.integer("decoder_sparse_step", 1)
    mlps = [read_mlp(config) if layer in dense or (layer + 1) % step else mixture for layer in read_layers(config)]
    return stack(config, read_blocks(config, normed_attention(config, read_window(config)), mlps))
