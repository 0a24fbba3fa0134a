"""DeepSeek-V3, R1 and Kimi K2: latent attention, and after the first layers experts under a grouped router."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..decoder import Decoder, PredictionLayer, ReferenceAdapter, stack
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..layers.latent_attention import LatentAttention
from ..layout import STACKED_EXPERTS, Layout
from ..rope_scaling import (
    read_rope,
    rope_section,
    rope_type,
)
from ..standard import (
    read_blocks,
    read_grouped_router,
    read_layers,
    read_mixture,
    read_mlp,
)

_DEFAULTS = {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
    "first_k_dense_replace": 3,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**_DEFAULTS)
    return build_around(config, is_sparse_after_first(config))


def is_sparse_after_first(config: Hyperparameters) -> list[bool]:
    config.only(moe_layer_freq=1)
    return [layer >= config.integer("first_k_dense_replace", least=0) for layer in read_layers(config)]


def build_around(config: Hyperparameters, is_sparse: Sequence[bool], attention: Attention | None = None) -> Decoder:
    """Put DeepSeek's MLPs beside an attention, by default its own."""
    attention, width = attention or _attention(config), config.integer("moe_intermediate_size")
    shared = config.integer("n_shared_experts", 1, least=0)
    shared_mlp = read_mlp(config, width=shared * width) if shared else None
    mixture = read_mixture(config, read_grouped_router(config), width, shared=shared_mlp)
    expansion = {r"[kv]_b_proj": "kv_b_proj"}
    layouts = [
        replace(layout.then(expansion), interleaved={"kv_b_proj": attention.heads}, flipped=r"\.k_b_proj")
        for layout in (Layout(), STACKED_EXPERTS)
    ]
    predictors = range(len(is_sparse), len(is_sparse) + config.integer("num_nextn_predict_layers", 1, least=0))
    blocks = read_blocks(config, attention, [mixture if flag else read_mlp(config) for flag in is_sparse])
    after_last = f"model.layers.{len(blocks)}."
    renames = {r"^draft\.norm": f"{after_last}shared_head.norm", r"^draft\.(layers\.0\.)?": after_last}
    return stack(
        config,
        blocks,
        prediction=PredictionLayer((replace(blocks[-1], mlp=mixture),), renames),
        layouts=[*layouts, layouts[0].then({r"\.layers\.": ".blocks."})],  # as transformers saves Kimi K2.5
        unused=[f"*layers.{layer}.*" for layer in predictors],
        reference_adapter=ReferenceAdapter(config=_for_transformers),
    )


def _attention(config: Hyperparameters) -> LatentAttention:
    rotated, rank = config.integer("qk_rope_head_dim", 64), config.integer("kv_lora_rank", 512)
    key_size, bias, options = config.integer("qk_nope_head_dim"), config.switch("attention_bias"), rope_section(config)
    scale = (key_size + rotated) ** -0.5
    if rope_type(options) != "default" and options.get("mscale_all_dim"):  # YaRN's gain, on queries and keys alike
        strength, factor = (Hyperparameters(options).number(key) for key in ("mscale_all_dim", "factor"))
        scale *= (1 + 0.1 * strength * math.log(max(factor, 1))) ** 2
    return LatentAttention(
        *(config.integer("hidden_size"), config.integer("num_attention_heads"), 1, rotated + rank),
        positions=read_rope(config, rotated, config.switch("rope_interleave", True)),
        qkv_bias=bias,
        output_bias=bias,
        scale=scale,
        query_rank=config.integer("q_lora_rank", 0, least=0),
        latent_rank=rank,
        key_size=key_size,
        value_size=config.integer("v_head_dim"),
    )


def _for_transformers(values: dict[str, Any], length: int) -> dict[str, Any]:
    return values | {"model_type": "deepseek_v3"} if values["model_type"] == "kimi_k2" else values
