"""Qwen3-Next: Qwen3.5-MoE, but DeltaNet's input projections are fused key head by key head."""

from functools import partial

from ..decoder import Decoder
from ..hyperparameters import Hyperparameters
from ..standard import read_layers, read_mlp
from .qwen3_5_moe_text import DEFAULTS, with_gated_shared_expert
from .qwen3_5_text import build_around

_DEFAULTS = DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_local_experts": 512,
    "num_experts_per_tok": 10,
}
_PROJECTIONS = {
    r"linear_attn\.[qkvz]_proj": "linear_attn.in_proj_qkvz",
    r"linear_attn\.[ba]_proj": "linear_attn.in_proj_ba",
}


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**_DEFAULTS)
    layers, step = read_layers(config), config.integer("decoder_sparse_step", 1)
    dense = config.integers("mlp_only_layers", []) if config.integer("num_experts", 1, least=0) else layers
    mixture = partial(with_gated_shared_expert, config, config.switch("norm_topk_prob", True))
    mlps = [read_mlp(config) if layer in dense or (layer + 1) % step else mixture() for layer in layers]
    return build_around(config, mlps, _PROJECTIONS)
