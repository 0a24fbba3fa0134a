"""A tiny checkpoint of each multimodal wrapper, with a tower beside its language model."""

import copy

import pytest
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.checkpoints import SIZES, randomize
from tests.families import FAMILIES, GEMMA_4

_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
_QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 72,
    "deepstack_visual_indexes": [0],
}
_MROPE = {"head_dim": 12, "rope_scaling": {"rope_type": "default", "mrope_section": [2, 2, 2]}}
_IMAGE_TOKENS = {"image_token_id": 2, "pad_token_id": None}
# The language model's options, and the tower's.
WRAPPERS = {
    "gemma3": (FAMILIES["gemma3_text"], _TOWER),
    "gemma4": (GEMMA_4, None),
    "gemma4_unified": ({key: value for key, value in GEMMA_4.items() if "per_layer" not in key}, None),
    "llama4": (
        FAMILIES["llama4_text"],
        _TOWER | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
    "mistral3": ({"model_type": "ministral3", **FAMILIES["ministral3"]}, {"model_type": "pixtral", **_TOWER}),
    "idefics3": ({"model_type": "llama", "pad_token_id": None}, _TOWER),
    "llava": ({"model_type": "qwen2"}, {"model_type": "clip_vision_model", **_TOWER}),
    "qwen3_5": (FAMILIES["qwen3_5_text"], _QWEN_TOWER),
    "qwen3_5_moe": (FAMILIES["qwen3_5_moe_text"], _QWEN_TOWER),
    "qwen3_vl": (_MROPE, _QWEN_TOWER),
    "qwen3_vl_moe": (_MROPE | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 28}, _QWEN_TOWER),
    "qwen2_5_vl": ({"rope_scaling": _MROPE["rope_scaling"]}, _QWEN_TOWER),
    "kimi_k25": (FAMILIES["deepseek_v3"], _TOWER),
}


def build_wrapper(folder, model_type, **save):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type} to compare with")
    text, tower = copy.deepcopy(WRAPPERS[model_type])
    config = AutoConfig.for_model(model_type, text_config=SIZES | text, vision_config=tower, **_IMAGE_TOKENS)
    randomize(model := AutoModelForImageTextToText.from_config(config).eval())
    model.save_pretrained(folder, **save)
    return model.requires_grad_(False)
