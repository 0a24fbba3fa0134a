"""LoRA adapters that PEFT saved, against PEFT's own forward pass."""

import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from optimum_ext import NeuronModelForCausalLM, errors
from optimum_ext.cli.main import main
from tests.checkpoints import VOCABULARY, assert_each_row_as_if_alone, build, edit_json, prompt

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def eager(folder, **settings):
    return NeuronModelForCausalLM.from_pretrained(folder, enforce_eager=True, sequence_length=64, **settings)


def adapt(folder, model, save=None, **options):
    """The base is in `folder`/base, and the adapter goes beside it."""
    model.name_or_path = str(folder / "base")
    tuned = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=6, **options)).eval()
    generator = torch.Generator().manual_seed(0)
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data.copy_(0.2 * torch.randn(parameter.shape, generator=generator) + (parameter.dim() == 1))
    tuned.save_pretrained(folder / "adapter", **(save or {}))
    return tuned.requires_grad_(False)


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
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_a_merged_adapter_computes_what_peft_does(model_type, base, options, tmp_path):
    tuned = adapt(tmp_path, build(tmp_path / "base", model_type, **base), **options)
    model = eager(tmp_path / "adapter")
    assert_each_row_as_if_alone(model, tuned, [prompt(9)], count=2)
    assert (model(prompt(9)).logits - eager(tmp_path / "base")(prompt(9)).logits).abs().max() > 0.1
    assert model.verify().passed


def test_tokens_that_an_adapter_added_are_kept(tmp_path):
    model = build(tmp_path / "base")
    model.resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
    tuned = adapt(tmp_path, model, modules_to_save=["embed_tokens", "lm_head"])
    assert_each_row_as_if_alone(eager(tmp_path / "adapter"), tuned, [prompt(9).fill_(VOCABULARY + 2)], count=2)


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
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 2]]},
        {"alora_invocation_tokens": [5]},
        {"yet_to_be_invented": True},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_merging_would_get_wrong_is_refused(option, tmp_path):
    edit_json(tmp_path / "adapter/adapter_config.json", **option)
    with pytest.raises(errors.UnsupportedArchitectureError, match=f"{next(iter(option))}="):
        eager(tmp_path / "adapter")
