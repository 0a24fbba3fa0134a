"""The language model of a multimodal checkpoint, against the whole model in transformers."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from optimum_ext import SamplingParams, errors
from tests.checkpoints import (
    SIZES,
    assert_each_row_as_if_alone,
    assert_same_logits,
    build,
    byte_tokenizer,
    eager,
    edit_json,
    edit_tensors,
    prompt,
)
from tests.multimodal import WRAPPERS, build_wrapper
from tests.published import FORMATS, pack


@pytest.mark.parametrize("is_original", [True, pytest.param(False, marks=pytest.mark.full)])
@pytest.mark.parametrize("model_type", WRAPPERS)
def test_the_language_model_loads_with_no_flag_and_passes_verify(model_type, is_original, tmp_path):
    reference = build_wrapper(tmp_path, model_type, save_original_format=is_original)
    assert_each_row_as_if_alone(model := eager(tmp_path), reference, [prompt(19)], count=2)
    assert model.verify().passed


def test_its_artifact_holds_no_tower_and_keeps_the_eos_of_text_config(tmp_path):
    reference = build_wrapper(tmp_path / "checkpoint", "gemma3")
    (tmp_path / "checkpoint/generation_config.json").unlink()
    eager(tmp_path / "checkpoint").save_pretrained(tmp_path / "artifact")
    assert_each_row_as_if_alone(model := eager(tmp_path / "artifact"), reference, [prompt(9)], count=2)
    assert model.generation_config.eos_token_id == SIZES["eos_token_id"]
    assert not any(b"vision" in path.read_bytes() for path in (tmp_path / "artifact").rglob("*.safetensors"))


@pytest.mark.parametrize("overrides", [{"rms_norm_eps": 0.5}, {"text_config": {"rms_norm_eps": 0.5}}], ids=str)
def test_overrides_reach_the_language_model(overrides, tmp_path):
    build_wrapper(tmp_path, "idefics3")
    config = AutoConfig.from_pretrained(tmp_path)
    config.text_config.rms_norm_eps = 0.5
    reference = AutoModelForImageTextToText.from_pretrained(tmp_path, config=config).requires_grad_(False)
    assert_each_row_as_if_alone(eager(tmp_path, config_overrides=overrides), reference, [prompt(9)], count=2)
    with pytest.raises(errors.ConfigError, match="'rms_nrom_eps'"):
        eager(tmp_path, config_overrides={"text_config": {"rms_nrom_eps": 0.5}})


def test_a_processors_chat_template_is_used_though_it_reads_only_parts(tmp_path):
    build_wrapper(tmp_path, "idefics3")
    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    template = "{% for m in messages %}{% for p in m.content %}{% if p.type == 'text' %}({{ p.text }})"
    template += "{% endif %}{% endfor %}{% endfor %}"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    (output,) = eager(tmp_path).engine.generate([[{"role": "user", "content": "Hi"}]], SamplingParams(max_tokens=1))
    assert output.prompt_token_ids == byte_tokenizer().encode("(Hi)", add_special_tokens=False)


def test_internvls_language_model_is_found_under_its_own_key(tmp_path):
    reference = build(tmp_path, "qwen2")
    inner = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "internvl_chat", "llm_config": inner}))

    def wrap(tensors):
        tensors |= {f"language_model.{name}": tensors.pop(name) for name in list(tensors)} | {
            "mlp1.0.bias": torch.ones(2)
        }

    edit_tensors(tmp_path, wrap)
    assert_same_logits(eager(tmp_path), reference)


def test_an_override_of_one_rope_option_keeps_a_layer_types_others(tmp_path):
    reference = build_wrapper(tmp_path, "gemma4")
    theta = reference.config.text_config.rope_parameters["full_attention"]["rope_theta"]
    overrides = {"rope_parameters": {"full_attention": {"rope_theta": theta}}}
    assert_same_logits(eager(tmp_path, config_overrides=overrides), reference)


@pytest.mark.parametrize("is_original", [True, False])
def test_stacks_of_experts_in_blocks_of_fp8_may_have_their_inputs_first(is_original, tmp_path):
    reference = build_wrapper(tmp_path, "qwen3_vl_moe", save_original_format=False)
    config = FORMATS["fp8-blocks"] | {"fmt": "float8_e4m3fn", "modules_to_not_convert": ["self_attn", "lm_head"]}

    def quantize(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            parts, values = zip(*(pack(each.T if is_original else each, config) for each in tensors[name]), strict=True)
            tensors[name], tensors[f"{name}_scale_inv"] = (
                torch.stack([each[key] for each in parts]) for key in ("weight", "weight_scale_inv")
            )
            reference.get_parameter(name).copy_(torch.stack(values).mT if is_original else torch.stack(values))

    edit_tensors(tmp_path, quantize)
    edit_json(tmp_path / "config.json", quantization_config=config)
    assert_same_logits(eager(tmp_path, torch_dtype="float32"), reference)


def test_a_head_that_differs_is_used_though_the_wrapper_ties_by_default(tmp_path):
    reference = build_wrapper(tmp_path, "mistral3")
    reference.lm_head.weight = torch.nn.Parameter(-reference.lm_head.weight, requires_grad=False)
    reference.config.tie_word_embeddings = False
    reference.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", drop=["tie_word_embeddings"])
    assert_each_row_as_if_alone(eager(tmp_path), reference, [prompt(9)], count=2)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "paligemma", "text_config": {"model_type": "gemma2"}}, "both ways"),
        (
            {"model_type": "aya_vision", "text_config": {"model_type": "cohere2", "sliding_window": 9}},
            "'cohere2'.*a short file.*sliding windows",
        ),
        ({"model_type": "deepseek_v32", "index_topk": 2048, "kv_lora_rank": 512}, "new layers for sparse attention"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "an encoder and cross-attention.*add-a-model.md"),
    ],
    ids=lambda value: "" if isinstance(value, str) else value["model_type"],
)
def test_a_family_that_is_missing_is_told_what_it_would_need(values, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(values))
    with pytest.raises(errors.UnsupportedArchitectureError, match=message):
        eager(tmp_path)
