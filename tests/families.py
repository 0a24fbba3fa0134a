"""A tiny checkpoint of each family, with what is special about it turned on, and its reference in transformers."""

import copy
import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.checkpoints import IS_TRANSFORMERS_4, build, edit_json, edit_tensors

ORIGINAL = "original_max_position_embeddings"
LONGROPE = {
    "rope_type": "longrope",
    ORIGINAL: 32,
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 13.0],
}
_AS_PHI3_HAS_IT = {"type": "longrope"} | {name: LONGROPE[name] for name in ("short_factor", "long_factor")}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 2.0}
_BIASED = {"use_bias": not IS_TRANSFORMERS_4}  # it would give the routed experts biases, which we refuse
_NO_PAD = {"pad_token_id": None}
_YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 16}
_SLIDING_THEN_FULL = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA_NET = {
    "head_dim": 24,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 14,
}
_SHARED_GATE = {
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 28,
    "shared_expert_intermediate_size": 20,
}
_GROUPED = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
    "moe_intermediate_size": 28,
}
_LATENT = {
    "num_key_value_heads": 6,
    "kv_lora_rank": 22,
    "qk_rope_head_dim": 6,
    "qk_nope_head_dim": 10,
    "v_head_dim": 14,
}
GEMMA_4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "sliding_window": 9,
    "head_dim": 20,
    "global_head_dim": 24,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": 259,
    "hidden_size_per_layer_input": 10,
    "final_logit_softcapping": 5.0,
}

DENSE = {
    "llama": {},
    "qwen2": {},
    "mistral": {"sliding_window": 9},
    "qwen3": {"head_dim": 20},
    "phi3": {"rope_scaling": _AS_PHI3_HAS_IT, ORIGINAL: 32, "rms_norm_eps": 1e-6, **_NO_PAD},
    "granite": _GRANITE,
    "smollm3": {"no_rope_layer_interval": 2, **_NO_PAD},
    "gemma3_text": {
        "head_dim": 20,
        "sliding_window": 9,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 90,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
        "rope_theta": 5000.0,
        "rope_local_base_freq": 50.0,
        "final_logit_softcapping": 5.0,
    },
    "ernie4_5": {"head_dim": 20, "use_bias": True},
    "gpt2": {},
    "mpt": {},
    "gemma2": {
        "head_dim": 20,
        "sliding_window": 9,
        "query_pre_attn_scalar": 90,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 5.0,
        "attn_implementation": "eager",
    },
    "gpt_neox": {"rotary_pct": 0.5, "rotary_emb_base": 300},
    "olmo3": {**_SLIDING_THEN_FULL, "rope_scaling": _YARN, **_NO_PAD},
    "ministral3": {
        "head_dim": 20,
        "rope_parameters": _YARN | {"rope_theta": 500.0, "llama_4_scaling_beta": 0.4},
        **_NO_PAD,
    },
    "qwen3_5_text": _DELTA_NET,
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 11, "conv_bias": True, **_NO_PAD},
}
MIXTURES = {
    "mixtral": {"num_local_experts": 5},
    "qwen3_moe": {
        "head_dim": 20,
        "num_experts": 11,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 28,
        "mlp_only_layers": [0],
    },
    "granitemoe": {"num_local_experts": 11, "num_experts_per_tok": 4, "tie_word_embeddings": True, **_GRANITE},
    "ernie4_5_moe": {"moe_num_experts": 7, "moe_k": 3, "moe_intermediate_size": 28, **_BIASED},
    "llama4_text": {
        "head_dim": 20,
        "num_local_experts": 5,
        "intermediate_size": 28,
        "intermediate_size_mlp": 100,
        "moe_layers": [0],
        "no_rope_layer_interval": 2,
        "attention_chunk_size": 11,
        "floor_scale": 4,
        "attn_scale": 0.5,
    },
    "phimoe": {
        "num_local_experts": 7,
        "router_jitter_noise": 0.15,
        "attention_bias": True,
        "lm_head_bias": True,
        "rope_scaling": LONGROPE | {"short_mscale": 1.1, "long_mscale": 1.3},
        ORIGINAL: 32,
    },
    "glm4_moe": {"head_dim": 20, "use_qk_norm": True, "attention_bias": True, **_GROUPED},
    "minimax_m2": {"head_dim": 20, "rotary_dim": 8, "num_local_experts": 7, "num_experts_per_tok": 3},
    "deepseek_v3": {
        **_LATENT,
        **_GROUPED,
        "q_lora_rank": 26,
        "first_k_dense_replace": 1,
        "rope_scaling": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.3},
    },
    "glm4_moe_lite": {**_LATENT, **_GROUPED, "q_lora_rank": None, "rope_interleave": False},
    "gpt_oss": {
        "head_dim": 20,
        "sliding_window": 9,
        "num_local_experts": 7,
        "num_experts_per_tok": 3,
        "intermediate_size": 28,
        "swiglu_limit": 7.0 if IS_TRANSFORMERS_4 else 1.5,  # which it never reads
    },
    "gemma4_text": {
        **GEMMA_4,
        "enable_moe_block": True,
        "num_experts": 7,
        "top_k_experts": 3,
        "moe_intermediate_size": 28,
        **_NO_PAD,
    },
    "qwen3_5_moe_text": _DELTA_NET | _SHARED_GATE,
    "qwen3_next": _DELTA_NET | _SHARED_GATE | {"mlp_only_layers": [1]},
    "granitemoehybrid": {
        **_GRANITE,
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 6,
        "mamba_n_groups": 2,
        "mamba_d_state": 10,
        "mamba_chunk_size": 16,
        "time_step_limit": (0.2, 1.5),
        "num_local_experts": 7,
        "intermediate_size": 28,
        "shared_intermediate_size": 20,
    },
    "nemotron_h": {
        **_GROUPED,
        **_NO_PAD,
        "hybrid_override_pattern": "ME*-",
        "head_dim": 20,
        "mamba_num_heads": 6,
        "mamba_head_dim": 14,
        "n_groups": 2,
        "ssm_state_size": 10,
        "chunk_size": 16,
        "moe_shared_expert_intermediate_size": 20,
        "moe_latent_size": 36,
    },
}
FAMILIES = DENSE | MIXTURES
# Between them, these have nearly every kind of layer.
VARIED = ["llama", "gpt2", "llama4_text", "deepseek_v3", "gemma4_text", "gpt_oss", "nemotron_h", "qwen3_next"]
HYBRIDS = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "lfm2", "granitemoehybrid", "nemotron_h"]


def every_family(*quick, among=FAMILIES):
    """Parameters for a sweep of the families, of which `make test` runs only those that are named."""
    return [pytest.param(name, marks=[pytest.mark.full] * (name not in quick)) for name in among]


def build_family(folder, model_type, **changes):
    """Saves the checkpoint, and returns what to call as one calls a model of transformers."""
    reference = build(folder, model_type, **copy.deepcopy(FAMILIES[model_type] | changes))
    if model_type == "mpt":
        _group_kv_heads(folder, reference)
    return _by_length(reference) if model_type == "phimoe" else reference


def _group_kv_heads(folder, reference, kv_heads=2):
    """As replit-code has them. transformers has no such thing, so its model gets each of them several times."""
    heads, size = reference.config.n_heads, reference.config.d_model // reference.config.n_heads

    def group(tensors):
        for name in [name for name in tensors if "Wqkv" in name]:
            q, k, v = tensors[name].view(3, heads, size, -1)
            k, v = k[:kv_heads], v[:kv_heads]
            tensors[name] = torch.cat((q, k, v)).flatten(0, 1)
            repeated = [half[head * kv_heads // heads] for half in (k, v) for head in range(heads)]
            reference.get_parameter(name).copy_(torch.cat((*q, *repeated)))

    edit_tensors(folder, group)
    options = json.loads((folder / "config.json").read_text())["attn_config"]
    options |= {"attn_type": "grouped_query_attention", "kv_n_heads": kv_heads}
    edit_json(folder / "config.json", drop=["num_key_value_heads"], attn_config=options)


def _by_length(short):
    """transformers' Phimoe keeps the short factors past the threshold, so there they are set to the long ones."""
    values = short.config.to_dict()
    rope = values.get("rope_parameters") or values["rope_scaling"]
    rope["short_factor"] = rope["long_factor"]
    long = AutoModelForCausalLM.from_config(AutoConfig.for_model(**values)).eval().requires_grad_(False)
    long.load_state_dict(short.state_dict())
    return lambda ids, **options: (long if ids.shape[1] > 32 else short)(ids, **options)
