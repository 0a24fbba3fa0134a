"""Every family's logits against transformers, at every step."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from optimum_ext import NeuronModelForCausalLM, errors
from optimum_ext.modeling import Hyperparameters
from optimum_ext.modeling.registry import build_decoder
from tests.checkpoints import assert_each_row_as_if_alone, build, edit_json, edit_tensors, prompt
from tests.families import FAMILIES, MIXTURES, build_family

DATA = Path(__file__).parents[1] / "data"
PROMPTS = [prompt(3), prompt(41), prompt(1)]


UNFUSED = {"attn_implementation": "eager"}  # transformers 4's SDPA passes over GPT-2's options


def eager(folder, **settings):
    return NeuronModelForCausalLM.from_pretrained(folder, target="cpu", enforce_eager=True, **settings)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_logits_match_transformers(model_type, load, tmp_path):
    reference = build_family(tmp_path, model_type)
    model = load(tmp_path, batch_size=2, sequence_length=64, pa_block_size=5)
    assert_each_row_as_if_alone(model, reference, PROMPTS)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_an_artifact_computes_what_its_checkpoint_does(model_type, tmp_path):
    reference = build_family(tmp_path / "checkpoint", model_type)
    eager(tmp_path / "checkpoint", sequence_length=64).save_pretrained(tmp_path / "artifact")
    shutil.rmtree(tmp_path / "checkpoint")
    assert_each_row_as_if_alone(eager(tmp_path / "artifact"), reference, [prompt(13)], count=2)


@pytest.mark.full
def test_packed_experts_are_saved_as_they_were(tmp_path):
    reference = build_family(tmp_path / "checkpoint", "granitemoe")
    model = NeuronModelForCausalLM.from_pretrained(tmp_path / "checkpoint", target="cpu", require_compiled=True)
    model.save_pretrained(tmp_path / "artifact", disable_validation=True)
    assert_each_row_as_if_alone(eager(tmp_path / "artifact"), reference, [prompt(13)], count=2)


@pytest.mark.parametrize("lengths", [[31], [32], [33], [31, 32, 33]], ids=str)
@pytest.mark.parametrize("model_type", ["phi3", "phimoe"])
def test_longrope_follows_each_rows_own_length(model_type, lengths, load, tmp_path):
    reference = build_family(tmp_path, model_type)
    model = load(tmp_path, batch_size=3, sequence_length=64)
    assert_each_row_as_if_alone(model, reference, [prompt(length) for length in lengths], count=4)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("mistral", {"sliding_window": None, "head_dim": 16}),
        ("qwen3", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1, "attention_bias": True}),
        ("phi3", {"sliding_window": 9, "rope_scaling": None, "partial_rotary_factor": 0.5}),
        ("granite", {"attention_bias": True, "mlp_bias": True}),
        ("smollm3", {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 9}),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"], "attention_bias": True}),
        ("ernie4_5", {"use_bias": False, "tie_word_embeddings": False}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 50, "activation_function": "relu", **UNFUSED}),
        ("gpt2", {"add_cross_attention": True}),
        ("gemma3_text", {"attn_logit_softcapping": 0.5, **UNFUSED}),
        ("qwen3_moe", {"num_experts": 0}),
        ("llama4_text", {"num_local_experts": 0, "moe_layers": [], "interleave_moe_layer_step": 0}),
        ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False, **UNFUSED}),
        ("mpt", {"attn_config": {"clip_qkv": 1.5, "softmax_scale": 0.2}}),
        ("mpt", {"num_attention_heads": 4}),
        ("mixtral", {"sliding_window": 9, "num_experts_per_tok": 5}),
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 2}),
        ("ernie4_5_moe", {"moe_num_shared_experts": 0, "moe_layer_start_index": 0, "use_bias": False}),
        ("llama4_text", {"use_qk_norm": False, "attn_temperature_tuning": False, "num_experts_per_tok": 2}),
        ("llama4_text", {"moe_layers": None, "interleave_moe_layer_step": 2}),
        ("phimoe", {"sliding_window": 9, "router_jitter_noise": 0.01, "attention_bias": False}),
    ],
    ids=lambda value: value if isinstance(value, str) else next(iter(value)),
)
def test_a_familys_other_options_match_transformers(model_type, options, tmp_path):
    reference = build_family(tmp_path, model_type, **options)
    assert_each_row_as_if_alone(model := eager(tmp_path, sequence_length=64), reference, [prompt(25)], count=3)
    assert model_type != "gpt2" or model.verify(max_length=9).passed


@pytest.mark.parametrize("model_type", MIXTURES)
def test_experts_may_be_stored_as_transformers_holds_them(model_type, tmp_path):
    reference = build_family(tmp_path, model_type, save={"save_original_format": False})
    assert_each_row_as_if_alone(eager(tmp_path, sequence_length=64), reference, [prompt(9)], count=2)


def test_gpt2_may_lack_its_prefix_and_hold_its_masks(tmp_path):
    reference = build_family(tmp_path, "gpt2")

    def as_first_published(tensors):
        tensors.update({name.removeprefix("transformer."): tensors.pop(name) for name in list(tensors)})
        tensors["h.0.attn.bias"] = torch.ones(1, 1, 8, 8).tril()

    edit_tensors(tmp_path, as_first_published)
    model = eager(tmp_path, sequence_length=64)
    assert_each_row_as_if_alone(model, reference, [prompt(9)], count=2)
    assert model.verify().passed


def test_gpt2_stops_at_its_learned_positions(tmp_path):
    build_family(tmp_path, "gpt2")
    with pytest.raises(errors.IncompatibleConfigError, match=r"513.*512 positions"):
        eager(tmp_path, sequence_length=513)


def test_ernies_multi_token_prediction_weights_are_passed_over(tmp_path):
    reference = build_family(tmp_path, "ernie4_5_moe")
    edit_tensors(tmp_path, lambda all_: all_.update({"model.mtp_block.0.mlp.up_proj.weight": torch.ones(3, 3)}))
    assert_each_row_as_if_alone(eager(tmp_path, sequence_length=64), reference, [prompt(9)], count=2)


def test_mpt_may_have_biases_on_its_norms(tmp_path):
    reference = build(tmp_path, "mpt")
    for name, module in reference.named_modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.bias = torch.nn.Parameter(torch.linspace(-1, len(name) / 20, 72), requires_grad=False)
    tensors = {name: tensor for name, tensor in reference.state_dict().items() if name != "lm_head.weight"}
    save_file(tensors, tmp_path / "model.safetensors")
    assert_each_row_as_if_alone(eager(tmp_path, sequence_length=64), reference, [prompt(9)], count=2)


@pytest.mark.parametrize(("name", "billions"), [("phi-3.5-moe", 41.9), ("replit-code", 3.3)])
def test_a_published_config_gives_the_published_size(name, billions):
    decoder = build_decoder(Hyperparameters(json.loads((DATA / name / "config.json").read_text())))
    assert round(sum(math.prod(part.shape) for part in decoder.stored()) / 1e9, 1) == billions


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention=True"),
        ("gemma3_text", {"layer_types": ["linear_attention"] * 2}, "layer_types="),
        ("gpt2", {"activation_function": "prelu"}, "activation_function='prelu'"),
        ("gpt2", {"n_head": "six"}, "n_head='six'"),
        ("mpt", {"attn_config": {"alibi": False}}, "alibi=False"),
        ("mpt", {"attn_config": {"prefix_lm": True}}, "prefix_lm=True"),
        ("mpt", {"attn_config": {"qk_ln": True}}, "qk_ln=True"),
        ("mpt", {"attn_config": {"attn_type": "grouped_query_attention", "kv_n_heads": 4}}, "kv_n_heads=4"),
        ("mpt", {"norm_type": "rmsnorm"}, "norm_type='rmsnorm'"),
        ("mixtral", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok=6"),
        ("phimoe", {"num_experts_per_tok": 3}, "num_experts_per_tok=3"),
        ("mistral", {"is_causal": False}, "is_causal=False"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_option_that_is_not_implemented_is_refused_by_name(model_type, changes, message, tmp_path):
    build_family(tmp_path, model_type)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(errors.CheckpointError, match=message):
        eager(tmp_path)
