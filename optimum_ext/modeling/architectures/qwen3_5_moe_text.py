"""Qwen3.5-MoE: Qwen3.5 with experts, and a shared one that has a sigmoid gate of its own."""

from ..decoder import Decoder
from ..hyperparameters import Hyperparameters
from ..layers.experts import RENORMALISED, Mixture, Router
from ..standard import read_mixture, read_mlp, read_routing
from . import qwen3_5_text

DEFAULTS = qwen3_5_text.DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
}


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**DEFAULTS)
    return qwen3_5_text.build_around(config, with_gated_shared_expert(config, renormalises=True))


def with_gated_shared_expert(config: Hyperparameters, renormalises: bool) -> Mixture:
    router = Router(*read_routing(config), RENORMALISED if renormalises else None)
    shared = read_mlp(config, width=config.integer("shared_expert_intermediate_size", 512))
    return read_mixture(config, router, config.integer("moe_intermediate_size", 512), shared=shared, gates_shared=True)
