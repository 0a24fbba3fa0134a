"""`plan` counts the parameters that each model's makers publish, from a config.json of its shape."""

import json
from pathlib import Path

import pytest

from optimum_ext.plan.resolve import make_plan

DATA = Path(__file__).parents[1] / "data"
_GEMMA_4 = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
# Keys that are left out have transformers' defaults. Multimodal models are counted without their towers.
SHAPES = {
    "Qwen3.5-35B-A3B": (34.7, {"model_type": "qwen3_5_moe_text"}),
    "Qwen3-Next-80B-A3B": (79.7, {"model_type": "qwen3_next"}),
    "gpt-oss-120b": (116.8, {"model_type": "gpt_oss"}),
    "DeepSeek-V3": (671.0, {"model_type": "deepseek_v3"}),
    "Kimi-K2": (
        1026.4,
        {
            "model_type": "kimi_k2",
            "n_routed_experts": 384,
            "num_attention_heads": 64,
            "vocab_size": 163840,
            "first_k_dense_replace": 1,
            "n_group": 1,
            "topk_group": 1,
        },
    ),
    "GLM-4.7-Flash": (29.9, {"model_type": "glm4_moe_lite"}),
    "GLM-4.5-Air": (106.9, {"model_type": "glm4_moe", "head_dim": 128, "attention_bias": True}),
    "MiniMax-M2": (228.7, {"model_type": "minimax_m2"}),
    "Ministral-3-8B": (8.5, {"model_type": "ministral3"}),
    "Olmo-3-7B": (7.3, {"model_type": "olmo3", "vocab_size": 100278}),
    "gemma-2-2b": (2.6, {"model_type": "gemma2"}),
    "gpt-neox-20b": (20.6, {"model_type": "gpt_neox"}),
    "gemma-4-31B": (
        30.7,
        _GEMMA_4
        | {
            "hidden_size": 5376,
            "intermediate_size": 21504,
            "num_hidden_layers": 60,
            "num_attention_heads": 32,
            "num_key_value_heads": 16,
            "num_global_key_value_heads": 4,
        },
    ),
    "gemma-4-26B-A4B": (
        25.2,
        _GEMMA_4
        | {
            "hidden_size": 2816,
            "intermediate_size": 2112,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "num_global_key_value_heads": 2,
            "enable_moe_block": True,
            "num_experts": 128,
            "top_k_experts": 8,
            "moe_intermediate_size": 704,
        },
    ),
    "LFM2-1.2B": (
        1.2,
        {"model_type": "lfm2", "hidden_size": 2048, "num_hidden_layers": 16, "full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    ),
    "granite-4.0-h-tiny": (
        6.9,
        {
            "model_type": "granitemoehybrid",
            "hidden_size": 1536,
            "intermediate_size": 512,
            "num_hidden_layers": 40,
            "num_attention_heads": 12,
            "num_key_value_heads": 4,
            "num_local_experts": 64,
            "num_experts_per_tok": 6,
            "mamba_n_heads": 48,
            "mamba_d_state": 128,
            "vocab_size": 100352,
            "tie_word_embeddings": True,
            "layer_types": ["attention" if layer % 10 == 5 else "mamba" for layer in range(40)],
        },
    ),
    "Nemotron-3-Nano-30B-A3B": (
        31.6,
        {
            "model_type": "nemotron_h",
            "hidden_size": 2688,
            "num_key_value_heads": 2,
            "mamba_num_heads": 64,
            "n_routed_experts": 128,
            "num_experts_per_tok": 6,
            "moe_intermediate_size": 1856,
            "moe_shared_expert_intermediate_size": 3712,
            "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        },
    ),
}
SHAPES |= {
    name: (billions, json.loads((DATA / name / "config.json").read_text()))
    for name, billions in {"phi-3.5-moe": 41.9, "replit-code": 3.3, "qwen3.5-9b": 9.0, "gpt-oss-20b": 20.9}.items()
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.full] * (size > 32)) for name, (size, _) in SHAPES.items()]
)
def test_a_published_shape_gives_the_published_size(name, tmp_path):
    billions, values = SHAPES[name]
    (tmp_path / "config.json").write_text(json.dumps(values))
    plan = make_plan(tmp_path, {"torch_dtype": "bfloat16"}, reads_weights=False)
    assert round(plan.parameters / 1e9, 1) == billions
