"""Qwen3-MoE: Qwen3 with experts in some layers or all. Its window, if any, is in every layer."""

from ..decoder import Decoder, stack
from ..hyperparameters import Hyperparameters
from ..layers.experts import RENORMALISED, Mixture, Router
from ..standard import read_blocks, read_layers, read_mixture, read_mlp, read_routing, read_window
from .qwen2 import DEFAULTS
from .qwen3 import normed_attention

_DEFAULTS = DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 8,
}


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**_DEFAULTS, num_experts=config.get("num_local_experts", 128))
    layers, step = read_layers(config), config.integer("decoder_sparse_step", 1)
    dense = config.integers("mlp_only_layers", []) if config.integer("num_experts", least=0) else layers
    mlps = [read_mlp(config) if layer in dense or (layer + 1) % step else _mixture(config) for layer in layers]
    return stack(config, read_blocks(config, normed_attention(config, read_window(config)), mlps))


def _mixture(config: Hyperparameters) -> Mixture:
    router = Router(*read_routing(config), RENORMALISED if config.switch("norm_topk_prob") else None)
    return read_mixture(config, router, config.integer("moe_intermediate_size"))
