"""Granite 4: Mamba-2 and attention layers, each beside an MLP that always runs and any experts."""

from dataclasses import replace

from ..decoder import Decoder
from ..hyperparameters import Hyperparameters
from ..layers.experts import RENORMALISED, Router
from ..layers.mlp import ACTIVATIONS
from ..layers.positions import NO_POSITIONS
from ..layout import Layout
from ..standard import (
    FULL,
    LINEAR,
    LLAMA_SIZES,
    by_layer_type,
    read_layers,
    read_mamba2,
    read_mixture,
    read_mlp,
    read_routing,
    with_older_layer_types,
)
from . import granitemoe
from .granite import build_around, scaled_attention

_DEFAULTS = LLAMA_SIZES | {"num_local_experts": 8, "num_experts_per_tok": 2, "mamba_n_groups": 1, "mamba_d_state": 256}
_NAMES = {
    r"\.(mlp|block_sparse_moe\.shared_experts)\.(gate|up)_proj": ".shared_mlp.input_linear",
    r"\.(mlp|block_sparse_moe\.shared_experts)\.down_proj": ".shared_mlp.output_linear",
    r"mamba\.(z|x|b|c|dt)_proj": "mamba.in_proj",
    r"\.[xbc]_conv": ".conv1d",
}


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**_DEFAULTS).with_fallbacks(layer_types="layers_block_type")
    inner, heads = (
        config.integer("mamba_expand", 2) * config.integer("hidden_size"),
        config.integer("mamba_n_heads", 128),
    )
    if inner % heads or config.get("mamba_d_head", "auto") not in ("auto", inner // heads):
        config.reject("mamba_n_heads", f"mamba_expand * hidden_size, which is {inner}, over mamba_d_head")
    activation = config.choice("hidden_act", ACTIVATIONS, "silu")
    mamba = read_mamba2(config, heads, inner // heads, bias=config.switch("mamba_proj_bias"), activation=activation)
    positions = None if config.get("position_embedding_type") == "rope" else NO_POSITIONS
    kinds = with_older_layer_types({FULL: scaled_attention(config, positions=positions), LINEAR: mamba})
    mixers = by_layer_type(config, kinds, [LINEAR for _ in read_layers(config)])
    shared = read_mlp(config, width=config.integer("shared_intermediate_size", 1024))
    if not config.integer("num_local_experts", least=0):
        return build_around(config, shared, mixers, layouts=[Layout(_NAMES, depthwise="conv1d")])
    layouts = [replace(layout.then(_NAMES), depthwise="conv1d") for layout in granitemoe.LAYOUTS]
    mixture = read_mixture(config, Router(*read_routing(config), RENORMALISED), shared=shared)
    return build_around(config, mixture, mixers, layouts=layouts)
