"""Adapters that PEFT saved, against PEFT's own forward pass."""

import importlib.util
import json
import re
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from optimum_ext import NeuronModelForCausalLM, errors
from optimum_ext.cli.main import main
from tests.checkpoints import (
    IS_TRANSFORMERS_4,
    TOLERANCE,
    VOCABULARY,
    assert_each_row_as_if_alone,
    build,
    edit_json,
    edit_tensors,
    prompt,
)
from tests.families import FAMILIES, MIXTURES, every_family
from tests.multimodal import build_wrapper
from tests.published import DEQUANTIZED, FORMATS, publish

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
stacks_experts = pytest.mark.skipif(IS_TRANSFORMERS_4, reason="transformers 4 keeps experts singly")
STACKS = ["experts.gate_up_proj", "experts.down_proj"]


def eager(folder, **settings):
    return NeuronModelForCausalLM.from_pretrained(folder, enforce_eager=True, sequence_length=64, **settings)


def adapt(folder, model, save=None, config=None, **options):
    """The base is in `folder`/base, and the adapter goes beside it. Without a `config`, the options are LoRA's."""
    model.name_or_path = str(folder / "base")
    config = config or peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=6, **options)
    tuned = peft.get_peft_model(model, config).eval()
    generator = torch.Generator().manual_seed(0)
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data.copy_(0.2 * torch.randn(parameter.shape, generator=generator) + (parameter.dim() == 1))
    tuned.save_pretrained(folder / "adapter", **(save or {}))
    return tuned.requires_grad_(False)


def build_mixture(folder, family, **options):
    return build(folder, family, **json.loads(json.dumps(FAMILIES[family])) | options)


def assert_same_logits(model, tuned):
    ids = prompt(19)
    torch.testing.assert_close(model(ids).logits, tuned(ids, use_cache=False).logits, atol=TOLERANCE, rtol=0)


def edit_adapter(folder, edit):
    path = folder / "adapter/adapter_model.safetensors"
    save_file({name: tensor.contiguous().clone() for name, tensor in edit(load_file(path)).items()}, path)


@pytest.fixture
def tuned(tmp_path):
    return adapt(tmp_path, build(tmp_path / "base", tokenizer=True), target_modules=["q_proj", "down_proj"])


@pytest.mark.parametrize(
    ("model_type", "base", "options"),
    [
        ("llama", {}, {"target_modules": "all-linear"}),
        ("llama", {}, {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.self_attn.q_proj": 1}}),
        ("llama", {}, {"use_dora": True, "target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]}),
        ("llama", {}, {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["norm"]}),
        ("llama", {}, {"save": {"safe_serialization": False}}),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["lm_head"]}),
        ("llama", {"tie_word_embeddings": True}, {"modules_to_save": ["embed_tokens"]}),
        ("llama", {"tie_word_embeddings": True}, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {}, {"target_modules": r".*\.0\..*_proj", "exclude_modules": ["k_proj"]}),
        ("qwen2", {}, {"bias": "all"}),
        ("qwen2", {}, {"lora_bias": True}),
        ("phi3", {"pad_token_id": None}, {"target_modules": ["qkv_proj", "gate_up_proj"]}),
        ("gpt2", {}, {"target_modules": "all-linear", "use_dora": True}),
        ("mixtral", {}, {"target_modules": ["q_proj", "o_proj"]}),
        ("llama", {}, {"lora_bias": True, "target_modules": ["v_proj", "up_proj"]}),
        ("llama", {}, {"target_parameters": ["q_proj.weight"], "target_modules": [], "alpha_pattern": {"weight": 1}}),
        ("llama", {}, {"layer_replication": [[0, 2], [1, 2], [0, 1]]}),
        ("llama", {}, {"init_lora_weights": "pissa"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_a_merged_adapter_computes_what_peft_does(model_type, base, options, tmp_path):
    tuned = adapt(tmp_path, build(tmp_path / "base", model_type, **base), **options)
    model = eager(tmp_path / "adapter")
    assert_each_row_as_if_alone(model, tuned, [prompt(9)], count=2)
    assert (model(prompt(9)).logits - eager(tmp_path / "base")(prompt(9)).logits).abs().max() > 0.1
    assert model.verify().passed


def linear_layers(model):
    """Those that PEFT takes: transformers reads the weight of a Mamba layer's `out_proj` without calling it."""
    names = [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]
    return [name for name in names if not re.search("lm_head|embed_out|router|(mixer|mamba).out_proj", name)]


@pytest.mark.parametrize(
    "family", every_family("gpt_neox", "nemotron_h", "qwen3_next", among=sorted(FAMILIES.keys() - {"gpt2"}))
)
def test_every_linear_layer_and_both_ends_may_be_adapted(family, tmp_path):
    model = build_mixture(tmp_path / "base", family)
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    saved = [name for name, module in model.named_modules() if module in ends]
    tuned = adapt(tmp_path, model, target_modules=linear_layers(model), modules_to_save=saved)
    assert_same_logits(eager(tmp_path / "adapter"), tuned)


@pytest.mark.parametrize("saved", [None, ["lm_head"]], ids=str)
@pytest.mark.parametrize(
    "model_type", every_family("gemma3", among=["gemma3", "llava", "idefics3", "qwen3_5", "llama4"])
)
def test_an_adapter_on_a_multimodal_model_changes_its_language_model(model_type, saved, tmp_path):
    model = build_wrapper(tmp_path / "base", model_type)
    config = peft.LoraConfig(r=4, target_modules=linear_layers(model), modules_to_save=saved)
    tuned = adapt(tmp_path, model, config=config)
    assert_same_logits(merged := eager(tmp_path / "adapter"), tuned)
    assert merged.verify().passed


def test_tokens_that_an_adapter_added_are_kept(tmp_path):
    model = build(tmp_path / "base")
    model.resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
    tuned = adapt(tmp_path, model, modules_to_save=["embed_tokens", "lm_head"])
    assert_each_row_as_if_alone(eager(tmp_path / "adapter"), tuned, [prompt(9).fill_(VOCABULARY + 2)], count=2)


@pytest.mark.parametrize(
    ("is_tied", "added", "tokens"),
    [
        (False, 0, [7, 5]),
        (True, 0, [7, 5]),
        (True, 3, [VOCABULARY + 2, 5]),
        (True, 0, {"embed_tokens": [7, 5], "lm_head": [9]}),
        (False, 0, {"lm_head": [9, 4]}),
    ],
    ids=str,
)
def test_trained_tokens_replace_their_rows(is_tied, added, tokens, tmp_path):
    model = build(tmp_path / "base", tie_word_embeddings=is_tied)
    model.resize_token_embeddings(VOCABULARY + added, mean_resizing=False)
    tuned, ids = adapt(tmp_path, model, trainable_token_indices=tokens), torch.tensor([[5, 7, VOCABULARY + added - 1]])
    torch.testing.assert_close(eager(tmp_path / "adapter")(ids).logits, tuned(ids).logits, atol=TOLERANCE, rtol=0)


def test_a_replicated_layer_keeps_its_kind(tmp_path):
    model = build(tmp_path / "base", "gemma3_text", **json.loads(json.dumps(FAMILIES["gemma3_text"])))
    tuned = adapt(tmp_path, model, layer_replication=[[1, 2], [0, 2]])
    model.config.layer_types = ["full_attention", "sliding_attention", "full_attention"]  # PEFT leaves it too short
    assert_same_logits(eager(tmp_path / "adapter"), tuned)


@pytest.mark.parametrize("is_stacked", [False, pytest.param(True, marks=stacks_experts)])
@pytest.mark.parametrize("family", every_family("granitemoe", "llama4_text", "gpt_oss", "nemotron_h", among=MIXTURES))
def test_an_adapter_on_the_router_and_the_experts_computes_what_peft_does(family, is_stacked, tmp_path):
    model = build_mixture(tmp_path / "base", family, save={"save_original_format": False} if is_stacked else None)
    names = [name for name, _ in model.named_parameters()]
    routers = [name for name in names if re.search(r"\.(gate|router(\.layer|\.proj)?)\.weight$", name)]
    experts = [name for name in names if (".experts." in name or "put_linear" in name) and "bias" not in name]
    assert routers
    assert experts
    tuned = adapt(tmp_path, model, target_modules=["q_proj"], target_parameters=routers + experts)
    assert_same_logits(eager(tmp_path / "adapter"), tuned)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {"target_modules": ["gate"]}),
        ("mixtral", {"target_modules": ["w1", "w2", "w3"], "use_rslora": True}),
        ("qwen3_moe", {"target_modules": "all-linear"}),
        pytest.param("gpt_oss", {"target_parameters": STACKS[1:], "target_modules": []}, marks=stacks_experts),
        ("ernie4_5_moe", {"target_modules": ["q_proj"], "modules_to_save": ["gate"]}),
        pytest.param("mixtral", {"target_parameters": STACKS[:1]}, marks=stacks_experts),
        pytest.param("mixtral", {"target_parameters": STACKS[1:]}, marks=stacks_experts),
        pytest.param("mixtral", {"target_parameters": STACKS, "rank_pattern": {"down_proj": 2}}, marks=stacks_experts),
        pytest.param("mixtral", {"target_modules": ["q_proj"], "modules_to_save": ["experts"]}, marks=stacks_experts),
    ],
    ids=str,
)
def test_a_mixture_may_be_adapted_in_part_and_by_any_name(family, options, tmp_path):
    width = 72 if family == "gpt_oss" else 36  # so that the stack that is changed is square
    model = build_mixture(tmp_path / "base", family, intermediate_size=width)
    tuned = adapt(tmp_path, model, **options)
    assert_same_logits(eager(tmp_path / "adapter"), tuned)


@stacks_experts
@pytest.mark.parametrize("is_stacked", [False, True])
def test_an_adapter_on_single_experts_from_transformers_4_computes_what_peft_does(is_stacked, tmp_path):
    model = build_mixture(tmp_path / "base", "mixtral", save={"save_original_format": not is_stacked})
    shapes = {f"experts.{n}.w{kind}": (72, 100) if kind == 2 else (100, 72) for n in range(5) for kind in (1, 2, 3)}
    generator, tensors = torch.Generator().manual_seed(0), {}
    for layer in range(2):
        for module, (outputs, inputs) in (shapes | {"gate": (5, 72)}).items():
            name = f"base_model.model.model.layers.{layer}.block_sparse_moe.{module}"
            tensors[f"{name}.lora_A.weight"] = 0.2 * torch.randn(4, inputs, generator=generator)
            tensors[f"{name}.lora_B.weight"] = 0.2 * torch.randn(outputs, 4, generator=generator)
    peft.LoraConfig(r=4, target_modules=["w1", "w2", "w3", "gate"]).save_pretrained(tmp_path / "adapter")
    save_file(tensors, tmp_path / "adapter/adapter_model.safetensors")
    tuned = peft.PeftModel.from_pretrained(model, tmp_path / "adapter")
    assert_same_logits(eager(tmp_path / "adapter", base_model=tmp_path / "base"), tuned)


@stacks_experts
def test_factors_of_stacks_that_early_peft_saved_the_other_way_round_are_read(tmp_path):
    tuned = adapt(tmp_path, build_mixture(tmp_path / "base", "mixtral", intermediate_size=36), target_parameters=STACKS)

    def swap(tensors):
        swapped = {}
        for name in filter(lambda name: "lora_A" in name, tensors):
            other = name.replace("lora_A", "lora_B")
            swapped[name] = tensors[other].view(-1, 4, 5).permute(2, 1, 0).flatten(0, 1)
            swapped[other] = tensors[name].view(5, 4, -1).permute(2, 1, 0).flatten(1)
        return swapped

    edit_adapter(tmp_path, swap)
    assert_same_logits(eager(tmp_path / "adapter"), tuned)


@stacks_experts
def test_an_adapter_on_experts_must_be_whole_and_of_this_base(tmp_path):
    adapt(tmp_path, build_mixture(tmp_path / "base", "mixtral"), target_parameters=STACKS)
    build_mixture(tmp_path / "other", "mixtral", num_local_experts=4)
    with pytest.raises(errors.CheckpointError, match=r"experts.*another base"):
        eager(tmp_path / "adapter", base_model=tmp_path / "other")
    edit_adapter(tmp_path, lambda tensors: {name: each for name, each in tensors.items() if ".1." not in name})
    with pytest.raises(errors.CheckpointError, match=r"holds nothing for model.layers.1.mlp.experts"):
        eager(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("config", "options", "targets", "lora_options"),
    [
        (FORMATS["gptq"], {}, ["q_proj", "up_proj"], {}),
        (FORMATS["gptq"], {"quantization": "int8"}, "all-linear", {}),
        (DEQUANTIZED["bnb-4bit"], {}, ["q_proj"], {}),
        (FORMATS["gptq"], {}, ["q_proj"], {"init_lora_weights": "olora"}),
    ],
    ids=["in part", "quantized again", "qlora", "by peft"],
)
def test_an_adapter_on_a_quantized_base_is_merged_into_its_dequantized_weights(
    config, options, targets, lora_options, tmp_path, recwarn
):
    build(tmp_path / "base", intermediate_size=104)
    tuned = adapt(tmp_path, publish(tmp_path / "base", config), target_modules=targets, **lora_options)
    model = eager(tmp_path / "adapter", **options)
    assert any("an adapter's changes" in str(warning.message) for warning in recwarn) == (not options)
    assert model.verify(max_length=20).passed
    if options:
        tuned.merge_and_unload().save_pretrained(tmp_path / "merged")
        tuned = eager(tmp_path / "merged", **options)
    assert_same_logits(model, tuned)
    model.save_pretrained(tmp_path / "artifact", disable_validation=True)
    assert_same_logits(eager(tmp_path / "artifact"), tuned)
    assert model.neuron_config.quantization == ("int4" if "up_proj" in targets else options.get("quantization"))


LINEAR = {"target_modules": ["q_proj", "down_proj"]}


@pytest.mark.parametrize(
    ("family", "base", "config"),
    [
        ("llama", {}, lambda: peft.IA3Config()),
        ("gpt2", {}, lambda: peft.IA3Config(fan_in_fan_out=True)),
        ("mixtral", {}, lambda: peft.LoHaConfig(r=4, target_modules=["q_proj"])),
        ("llama", {}, lambda: peft.LoKrConfig(r=4, **LINEAR)),
        ("llama", {"tie_word_embeddings": True}, lambda: peft.LoKrConfig(r=4, target_modules=["lm_head"])),
        ("llama", {}, lambda: peft.AdaLoraConfig(init_r=4, total_step=9, **LINEAR)),
        ("llama", {}, lambda: peft.OFTConfig(oft_block_size=4, **LINEAR)),
        ("llama", {}, lambda: peft.VeraConfig(r=4, modules_to_save=["lm_head"], **LINEAR)),
        ("llama", {}, lambda: peft.LNTuningConfig()),
        ("llama", {}, lambda: peft.LoraConfig(r=4, init_lora_weights="olora", **LINEAR)),
    ],
    ids=["ia3", "ia3-gpt2", "loha-mixtral", "lokr", "lokr-tied", "adalora", "oft", "vera", "norms", "olora"],
)
def test_another_kind_of_adapter_is_merged_by_peft(family, base, config, tmp_path):
    tuned = adapt(tmp_path, build(tmp_path / "base", family, **base), config=config())
    weights, state = (tmp_path / "base/model.safetensors").read_bytes(), torch.get_rng_state()
    model = eager(tmp_path / "adapter")
    assert torch.equal(torch.get_rng_state(), state)
    assert_same_logits(model, tuned)
    model.save_pretrained(tmp_path / "artifact", disable_validation=True)
    assert_same_logits(eager(tmp_path / "artifact"), tuned)
    assert (tmp_path / "base/model.safetensors").read_bytes() == weights


def test_an_incomplete_adapter_of_another_kind_is_an_error(tmp_path):
    adapt(tmp_path, build(tmp_path / "base"), config=peft.IA3Config())
    edit_adapter(tmp_path, lambda tensors: {name: each for name, each in tensors.items() if ".1." not in name})
    with pytest.raises(errors.CheckpointError, match=r"lacks base_model.model.model.layers.1"):
        eager(tmp_path / "adapter")


def test_an_adapter_whose_merge_differs_from_its_forward_pass_is_refused(tmp_path, monkeypatch):
    adapt(tmp_path, build(tmp_path / "base"), config=peft.IA3Config())
    monkeypatch.setattr(peft.tuners.ia3.Linear, "merge", lambda *_, **__: None)
    with pytest.raises(errors.UnsupportedArchitectureError, match=r"peft_type='IA3'.*logits that differ"):
        eager(tmp_path / "adapter")


def test_without_peft_only_lora_is_merged(tuned, tmp_path, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "peft" else find(name, *rest))
    assert_same_logits(eager(tmp_path / "adapter"), tuned)
    edit_json(tmp_path / "adapter/adapter_config.json", init_lora_weights="pissa")
    with pytest.raises(errors.UnsupportedArchitectureError, match=r"init_lora_weights='pissa'.*pip install peft"):
        eager(tmp_path / "adapter")


@pytest.mark.parametrize("init", [True, "olora"])
def test_an_unknown_option_is_passed_over_and_no_module_is_imported_for_an_adapter(init, tmp_path):
    tuned = adapt(tmp_path, build(tmp_path / "base"), init_lora_weights=init)
    megatron = {"megatron_config": {"a": 1}, "megatron_core": "no_such_module"}
    edit_json(tmp_path / "adapter/adapter_config.json", yet_to_be_invented=True, **megatron)
    with pytest.warns(UserWarning, match="passed over as PEFT does: yet_to_be_invented"):
        assert_same_logits(eager(tmp_path / "adapter"), tuned)


def test_a_trained_bias_that_the_architecture_has_no_place_for_is_refused(tmp_path):
    adapt(tmp_path, build(tmp_path / "base", "mistral"), lora_bias=True)
    with pytest.raises(errors.UnsupportedArchitectureError, match=r"lora_bias=True.*q_proj has no bias"):
        eager(tmp_path / "adapter")


@pytest.mark.full
@pytest.mark.parametrize(
    "options", [{"target_modules": "all-linear"}, {"target_modules": ["q_proj"], "init_lora_weights": "pissa"}], ids=str
)
def test_an_adapted_mixture_is_exported_with_validation_and_runs_over_ranks(options, tmp_path):
    tuned = adapt(tmp_path, build_mixture(tmp_path / "base", "mixtral"), **options)
    with eager(tmp_path / "adapter", tp_degree=2, export=True) as model:
        assert_same_logits(model, tuned)
        model.save_pretrained(tmp_path / "artifact")
    assert_same_logits(eager(tmp_path / "artifact", tp_degree=1), tuned)


def test_the_artifact_needs_neither_the_adapter_nor_its_base(tuned, tmp_path):
    NeuronModelForCausalLM.export(tmp_path / "adapter").save_pretrained(tmp_path / "artifact")
    assert "transformers" in NeuronModelForCausalLM.from_pretrained(tmp_path / "artifact").verify().reference
    for name in ("base", "adapter"):
        (tmp_path / name).rename(tmp_path / f"{name}.gone")
    model = NeuronModelForCausalLM.from_pretrained(tmp_path / "artifact")
    assert_each_row_as_if_alone(model, tuned, [prompt(9)], count=2)
    assert model.tokenizer("Hi").input_ids[0] == 0


def test_a_base_that_has_moved_is_named_with_base_model(tuned, tmp_path):
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(errors.CheckpointError, match=r"base of the adapter.*base_model"):
        eager(tmp_path / "adapter")
    assert_each_row_as_if_alone(eager(tmp_path / "adapter", base_model=moved), tuned, [prompt(9)], count=2)


@pytest.mark.usefixtures("tuned")
def test_weights_from_elsewhere_do_not_leave_the_adapter_out(tmp_path):
    shutil.copy(tmp_path / "base/config.json", tmp_path / "adapter")
    with pytest.raises(errors.IncompatibleConfigError, match="would leave out the adapter"):
        eager(tmp_path / "adapter", weight_file=tmp_path / "base/model.safetensors")


@pytest.mark.usefixtures("tuned")
def test_an_adapter_is_not_its_own_base(tmp_path):
    with pytest.raises(errors.CheckpointError, match="is an adapter too"):
        eager(tmp_path / "adapter", base_model=tmp_path / "adapter")


@pytest.mark.usefixtures("tuned")
@pytest.mark.parametrize(
    ("options", "left_out", "message"),
    [
        ({}, "lora", "holds no tensors"),
        ({}, "layers.1", "holds nothing for model.layers.1"),
        ({"modules_to_save": ["lm_head"]}, "none", "modules_to_save has 'lm_head'"),
        ({"target_modules": ["q_proj"]}, "none", "down_proj, which target_modules"),
        ({"target_modules": "("}, "none", "bad list or pattern"),
        ({"r": 8}, "none", "rank 4, not r=8"),
        ({"use_dora": True}, "none", "magnitude vector"),
        ({"trainable_token_indices": [3]}, "none", "holds no rows"),
        ({"layer_replication": [[0, 3]]}, "none", "within its base's 2 layers"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "none", "holds nothing for model.layers.2"),
    ],
)
def test_tensors_that_disagree_with_the_adapters_config_are_refused(options, left_out, message, tmp_path):
    edit_json(tmp_path / "adapter/adapter_config.json", **options)
    path = tmp_path / "adapter/adapter_model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(path).items() if left_out not in name}, path)
    with pytest.raises(errors.CheckpointError, match=message):
        eager(tmp_path / "adapter")


@pytest.mark.usefixtures("tuned")
def test_verify_is_told_where_an_artifacts_base_has_moved(tmp_path, capsys):
    eager(tmp_path / "adapter").save_pretrained(tmp_path / "artifact")
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    assert main(["verify", "-m", str(tmp_path / "artifact"), "--base_model", str(moved)]) == 0
    assert "match transformers" in capsys.readouterr().out


def test_verify_compares_with_the_commit_of_the_base_that_was_merged(tuned, tmp_path):
    repository, options = (
        tmp_path / "hub/models--someone--base",
        {"cache_dir": tmp_path / "hub", "local_files_only": True},
    )
    shutil.copytree(tmp_path / "base", repository / "snapshots" / ("a" * 40))
    build(repository / "snapshots" / ("b" * 40), seed=1)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("b" * 40)
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="someone/base", revision="a" * 40)
    eager(tmp_path / "adapter", **options).save_pretrained(tmp_path / "artifact")
    model = eager(tmp_path / "artifact", **options)
    assert_each_row_as_if_alone(model, tuned, [prompt(9)], count=2)
    assert "transformers" in model.verify().reference


@pytest.mark.usefixtures("tuned")
@pytest.mark.parametrize(
    ("sizes", "message"), [({"intermediate_size": 50}, "down_proj.*another base"), ({"num_hidden_layers": 1}, "has no")]
)
def test_another_base_is_refused(sizes, message, tmp_path):
    build(tmp_path / "other", **sizes)
    with pytest.raises(errors.CheckpointError, match=message):
        eager(tmp_path / "adapter", base_model=tmp_path / "other")


@pytest.mark.usefixtures("tuned")
@pytest.mark.parametrize(
    "option",
    [
        {"peft_type": "PROMPT_TUNING"},
        {"peft_type": "PREFIX_TUNING"},
        {"peft_type": "XLORA"},
        {"peft_type": "YET_TO_BE_INVENTED"},
        {"init_lora_weights": "corda"},
        {"alora_invocation_tokens": [5]},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_merging_would_get_wrong_is_refused(option, tmp_path):
    edit_json(tmp_path / "adapter/adapter_config.json", **option)
    with pytest.raises(errors.UnsupportedArchitectureError, match=f"{next(iter(option))}="):
        eager(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("options", "vocabulary"),
    [
        ({"target_modules": ["q_proj"], "layer_replication": [(0, 2), (1, 2)]}, VOCABULARY),
        ({"target_modules": ["q_proj", "lm_head"]}, VOCABULARY),
        ({"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}, VOCABULARY + 5),
    ],
    ids=["replicated", "head", "added-tokens"],
)
def test_the_bases_config_leaves_the_adapters_changes_in_place(options, vocabulary, tmp_path):
    base = build(tmp_path / "base", tie_word_embeddings=True)
    base.resize_token_embeddings(vocabulary, mean_resizing=False)
    tuned, config = adapt(tmp_path, base, **options), AutoConfig.from_pretrained(tmp_path / "base")
    assert_same_logits(model := eager(tmp_path / "adapter", config=config), tuned)
    assert_same_logits(eager(tmp_path / "adapter", config=model.config), tuned)
    model.save_pretrained(tmp_path / "artifact", disable_validation=True)
    assert_same_logits(eager(tmp_path / "artifact", config=config), tuned)


def test_a_change_to_what_the_adapter_changes_too_is_refused(tmp_path):
    adapt(tmp_path, build(tmp_path / "base"), layer_replication=[(0, 2), (1, 2)])
    with pytest.raises(errors.ConfigError, match=r"num_hidden_layers=1 .* from 2 to 3"):
        eager(tmp_path / "adapter", num_hidden_layers=1)


@pytest.mark.parametrize(
    ("family", "table", "target"),
    [("llama", "model.embed_tokens", "embed_tokens"), ("gpt2", "transformer.wte", "lm_head")],
)
def test_a_tied_base_may_store_only_its_head(family, table, target, tmp_path):
    tuned = adapt(tmp_path, build(tmp_path / "base", family, tie_word_embeddings=True), target_modules=[target])
    edit_tensors(tmp_path / "base", lambda tensors: tensors.update({"lm_head.weight": tensors.pop(f"{table}.weight")}))
    assert_same_logits(eager(tmp_path / "adapter"), tuned)


@pytest.mark.filterwarnings("error:Using the logits that")
def test_a_variant_names_the_weights_of_the_base(tmp_path):
    build(tmp_path / "base")
    tuned = adapt(tmp_path, build(tmp_path / "base", seed=1, save={"variant": "fp16"}))
    assert_same_logits(model := eager(tmp_path / "adapter", variant="fp16"), tuned)
    model.save_pretrained(tmp_path / "artifact", disable_validation=True)
    assert eager(tmp_path / "artifact").verify(max_length=9).passed
