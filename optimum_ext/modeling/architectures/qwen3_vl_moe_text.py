"""Qwen3-VL-MoE's language model: Qwen3-MoE, whose stacked experts were published with their inputs first."""

from dataclasses import replace

from ..decoder import Decoder
from ..hyperparameters import Hyperparameters
from ..layout import STACKED_EXPERTS, Layout, with_other_prefixes
from . import qwen3_moe
from .qwen3_vl_text import DEFAULTS

_SIZES = {
    "intermediate_size": 5632,
    "moe_intermediate_size": 1408,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
}


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**DEFAULTS, **_SIZES, num_local_experts=60, num_experts_per_tok=4)
    layouts = [STACKED_EXPERTS, replace(STACKED_EXPERTS, transposed=r"\.experts\."), Layout()]
    return replace(qwen3_moe.build(config.with_values(norm_topk_prob=True)), layouts=with_other_prefixes(layouts))
