"""Every family's logits against transformers, at every step."""

import math
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from optimum_ext import NeuronModelForCausalLM, errors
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
        ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True}),
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None, "attention_bias": True}),
        ("gemma4_text", {"enable_moe_block": False, "tie_word_embeddings": False, "attention_k_eq_v": False}),
        ("gemma4_text", {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "attention_bias": True}),
        ("deepseek_v3", {"attention_bias": True, "norm_topk_prob": False, "n_shared_experts": 2, "rope_scaling": None}),
        ("glm4_moe", {"use_qk_norm": False, "n_group": 1, "topk_group": 1}),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 2, "linear_conv_kernel_dim": 2}),
        ("qwen3_next", {"norm_topk_prob": False, "attention_bias": True, "linear_num_key_heads": 2}),
        ("lfm2", {"block_auto_adjust_ff_dim": False, "conv_bias": False, "conv_L_cache": 4}),
        ("granitemoehybrid", {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_proj_bias": True}),
        ("granitemoehybrid", {"time_step_limit": (0.0, math.inf), "mamba_conv_bias": False, "mamba_n_groups": 1}),
        ("nemotron_h", {"moe_latent_size": None, "hybrid_override_pattern": "E-M", "use_bias": True}),
        ("nemotron_h", {"mlp_bias": True, "hybrid_override_pattern": "*ME"}),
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


@pytest.mark.parametrize(
    ("model_type", "extra"),
    [
        ("qwen3_5_text", "mtp.layers.0.mlp.up_proj.weight"),
        ("deepseek_v3", "model.layers.2.eh_proj.weight"),
        ("glm4_moe", "model.layers.2.self_attn.q_proj.weight"),
        ("gemma4_text", "model.layers.3.self_attn.k_proj.weight"),
        ("gpt_neox", "gpt_neox.layers.0.attention.masked_bias"),
    ],
)
def test_tensors_that_a_family_is_published_with_but_does_not_use_are_passed_over(model_type, extra, tmp_path):
    reference = build_family(tmp_path, model_type)
    edit_tensors(tmp_path, lambda all_: all_.update({extra: torch.ones(3, 3)}))
    assert_each_row_as_if_alone(model := eager(tmp_path, sequence_length=32), reference, [prompt(9)], count=2)
    assert model.verify().passed


# What published files say, in place of what transformers 5 writes.
@pytest.mark.parametrize(
    ("model_type", "drop", "changes"),
    [
        ("deepseek_v3", [], {"model_type": "kimi_k2", "scoring_func": "sigmoid", "topk_method": "noaux_tc"}),
        ("minimax_m2", ["rope_parameters", "partial_rotary_factor"], {"rotary_dim": 8}),
        ("gpt_neox", ["rope_parameters"], {"rotary_pct": 0.5, "rotary_emb_base": 300}),
        ("olmo3", ["rope_parameters"], {"rope_theta": 5e5, "rope_scaling": FAMILIES["olmo3"]["rope_scaling"]}),
        ("gemma4_text", ["per_layer_config"], {"global_head_dim": 24, "num_global_key_value_heads": 1}),
        ("granitemoehybrid", [], {"layer_types": ["mamba", "attention"]}),
        ("nemotron_h", ["layers_block_type"], {"hybrid_override_pattern": "ME*-", "time_step_limit": [0.0, math.inf]}),
        ("lfm2", ["layer_types", "intermediate_size"], {"full_attn_idxs": [1], "block_ff_dim": 100}),
        ("qwen3_5_text", ["layer_types"], {"full_attention_interval": 2}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_may_be_spelt_as_it_was_published(model_type, drop, changes, tmp_path):
    reference = build_family(tmp_path, model_type)
    edit_json(tmp_path / "config.json", drop, **changes)
    assert_each_row_as_if_alone(model := eager(tmp_path, sequence_length=32), reference, [prompt(25)], count=2)
    assert model.verify().passed


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
def test_a_hybrid_may_have_transformers_own_names(family, tmp_path):
    reference = build_family(tmp_path, family)
    save_file({name: tensor.clone() for name, tensor in reference.state_dict().items()}, tmp_path / "model.safetensors")
    assert_each_row_as_if_alone(eager(tmp_path, sequence_length=32), reference, [prompt(9)], count=2)


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "can't do text-generation"),
        ("gemma3_text", {"layer_types": ["linear_attention"] * 2}, "layer_types="),
        ("gpt2", {"activation_function": "prelu"}, "activation_function='prelu'"),
        ("gpt2", {"n_head": "six"}, "n_head='six'"),
        ("mpt", {"attn_config": {"alibi": False}}, "alibi=False"),
        ("mpt", {"attn_config": {"prefix_lm": True}}, "prefix_lm=True"),
        ("mpt", {"attn_config": {"qk_ln": True}}, "qk_ln=True"),
        ("mpt", {"attn_config": {"attn_type": "grouped_query_attention", "kv_n_heads": 4}}, "kv_n_heads=4"),
        ("mpt", {"norm_type": "rmsnorm"}, "norm_type='rmsnorm'"),
        ("mixtral", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func='softmax'"),
        ("deepseek_v3", {"n_group": 5}, "n_group=5"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention='all'"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "num_kv_shared_layers=3"),
        ("granitemoehybrid", {"time_step_limit": [2, 1]}, "time_step_limit="),
        ("llama", {"per_layer_config": {"1": {"head_dim": 4}}}, "per_layer_config="),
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
