"""MiniMax-M2: experts under a sigmoid router with a correction bias, norms over all heads, and a partial rotation."""

from ..decoder import Decoder, stack
from ..hyperparameters import Hyperparameters
from ..layers.experts import RENORMALISED, GroupedRouter
from ..layout import STACKED_EXPERTS
from ..standard import (
    norms_across_heads,
    read_blocks,
    read_head_size,
    read_mixture,
    read_routing,
)
from .mixtral import LAYOUT

_DEFAULTS = {
    "vocab_size": 200064,
    "hidden_size": 3072,
    "intermediate_size": 1536,
    "num_hidden_layers": 62,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 196608,
    "rope_theta": 5e6,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
}
_CORRECTION = {r"gate\.e_score": "e_score"}


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**_DEFAULTS)
    config.only(scoring_func="sigmoid", shared_intermediate_size=0)
    if "rotary_dim" in config:
        config = config.with_defaults(partial_rotary_factor=config.integer("rotary_dim") / read_head_size(config))
    mixture = read_mixture(config, GroupedRouter(*read_routing(config), RENORMALISED))
    layouts = [layout.then(_CORRECTION) for layout in (LAYOUT, STACKED_EXPERTS)]
    return stack(config, read_blocks(config, norms_across_heads(config), mixture), layouts=layouts, unused=["*mtp*"])
