"""GLM-4.5 to 4.7: DeepSeek-V3's experts beside ordinary attention, with RoPE on half of each head."""

from ..decoder import Decoder
from ..hyperparameters import Hyperparameters
from ..layers.norm import Norm
from ..standard import (
    read_attention,
    read_head_size,
    read_norm,
)
from .deepseek_v3 import build_around, is_sparse_after_first

_DEFAULTS = {
    "vocab_size": 151552,
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "first_k_dense_replace": 1,
}


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**_DEFAULTS)
    norm = read_norm(config, read_head_size(config)) if config.switch("use_qk_norm") else Norm()
    attention = read_attention(config, qkv_bias=config.switch("attention_bias"), query_norm=norm, key_norm=norm)
    return build_around(config, is_sparse_after_first(config), attention)
