"""A tiny checkpoint of each family, with what is special about it turned on, and its reference in transformers."""

import copy
import json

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
}
FAMILIES = DENSE | MIXTURES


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
