"""Weights as pickles, and a model put together from files in several places."""

import json
import os
import pickle
import shutil

import pytest
import torch
from transformers import AutoTokenizer

from optimum_ext import NeuronModelForCausalLM, errors
from tests.checkpoints import SMOL, assert_each_row_as_if_alone, build, byte_tokenizer, edit_json, prompt
from tests.families import build_family

load = NeuronModelForCausalLM.from_pretrained


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "before-torch-1.6"])
def test_pytorch_model_bin_is_read_if_torch_can_do_so_safely(is_zip, tmp_path):
    reference = build(tmp_path, tie_word_embeddings=True)
    (tmp_path / "model.safetensors").unlink()
    torch.save(reference.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    try:
        torch.load(tmp_path / "pytorch_model.bin", weights_only=True)
    except pickle.UnpicklingError:  # the newest versions have given up the old format
        with pytest.raises(errors.CheckpointError, match=r"before torch 1\.6.*safetensors"):
            load(tmp_path)
        return
    model = load(tmp_path)
    assert_each_row_as_if_alone(model, reference, [prompt(5)])
    assert model.verify().passed


def test_sharded_pickles_are_read(checkpoint, reference):
    (checkpoint / "model.safetensors").unlink()
    tensors = reference.state_dict()
    files = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in tensors if files[name] == file}, checkpoint / file)
    (checkpoint / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert_each_row_as_if_alone(load(checkpoint), reference, [prompt(5)])


def test_a_pickle_that_holds_code_is_refused_and_not_run(checkpoint, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (checkpoint / "model.safetensors").unlink()
    torch.save({"weight": MakesAFolder()}, checkpoint / "pytorch_model.bin")
    with pytest.raises(errors.CheckpointError, match=r"pytorch_model\.bin.*more than tensors"):
        load(checkpoint)
    assert not (tmp_path / "ran").exists()


def test_a_cut_pickle_is_named(checkpoint, reference):
    (checkpoint / "model.safetensors").unlink()
    torch.save(reference.state_dict(), path := checkpoint / "pytorch_model.bin")
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(errors.CheckpointError, match=r"pytorch_model\.bin.*damaged"):
        load(checkpoint)


def test_a_bare_weight_file_and_tokenizer_make_a_whole_artifact(tmp_path):
    reference = build_family(tmp_path / "config", "mpt")
    weights = (tmp_path / "config/model.safetensors").rename(tmp_path / "model.safetensors")
    byte_tokenizer().backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(errors.CheckpointError, match="weight_file"):
        load(tmp_path / "config")
    edit_json(tmp_path / "config/config.json", drop=["eos_token_id"])
    (tmp_path / "config/generation_config.json").unlink()
    with pytest.warns(UserWarning, match="names no EOS"):
        model = load(
            tmp_path / "config", weight_file=weights, tokenizer=tmp_path / "tokenizer.json", enforce_eager=True
        )
    model.save_pretrained(tmp_path / "artifact")
    model = load(tmp_path / "artifact")
    assert_each_row_as_if_alone(model, reference, [prompt(5)])
    assert model.tokenizer("héllo").input_ids == byte_tokenizer()("héllo").input_ids
    assert "transformers" in model.verify().reference


def test_another_tokenizer_replaces_the_whole_of_the_checkpoints(llama):
    with pytest.warns(UserWarning, match="has 49,152 tokens, but the model has 259"):
        ours, theirs = load(llama, tokenizer=SMOL).tokenizer, AutoTokenizer.from_pretrained(SMOL)
    assert (ours("héllo").input_ids, ours.chat_template) == (theirs("héllo").input_ids, theirs.chat_template)


@pytest.mark.parametrize("form", ["mapping", "text", "file"])
def test_config_overrides_change_the_model_and_its_artifact(form, checkpoint, tmp_path):
    overrides = {"rope_theta": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}
    reference = build(tmp_path / "other", rope_theta=50.0, rope_scaling={"rope_type": "linear", "factor": 4.0})
    (tmp_path / "overrides.json").write_text(json.dumps(overrides), "utf-8-sig")
    given = {"mapping": overrides, "text": json.dumps(overrides), "file": tmp_path / "overrides.json"}[form]
    load(checkpoint, config_overrides=given).save_pretrained(tmp_path / "artifact")
    model = load(tmp_path / "artifact")
    assert_each_row_as_if_alone(model, reference, [prompt(30)], count=2)
    assert "transformers" in model.verify().reference


def test_an_artifact_that_overrides_change_no_longer_trusts_its_kept_logits(checkpoint, tmp_path):
    load(checkpoint).save_pretrained(tmp_path / "artifact")
    shutil.rmtree(checkpoint)
    with pytest.raises(errors.CheckpointError, match="keeps no reference logits for these settings"):
        load(tmp_path / "artifact", config_overrides={"rope_theta": 50.0}).verify()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"config_overrides": {"rope_thetta": 5}}, errors.ConfigError, "rope_thetta.*rope_theta"),
        ({"config_overrides": "{broken"}, errors.ConfigError, "config_overrides"),
        ({"config_overrides": {"hidden_size": 36}}, errors.CheckpointError, "36"),
        ({"config_overrides": {"rope_scaling": {"factor": 4}}}, errors.CheckpointError, "config_overrides.*rope_type"),
        ({"config_overrides": {"rope_scaling": {"type": "yarn", "factr": 4}}}, errors.CheckpointError, "factr=4"),
        ({"variant": "fp16"}, errors.CheckpointError, r"variant='fp16'.*model\.fp16\.safetensors"),
        ({"weight_file": "absent.safetensors"}, errors.CheckpointError, "weight_file='absent.safetensors'"),
        ({"tokenizer": "absent.json"}, errors.CheckpointError, "tokenizer='absent.json'"),
        ({"base_model": "gpt2"}, errors.IncompatibleConfigError, "base_model='gpt2'.*adapter"),
    ],
)
def test_a_wrong_option_is_named(options, error, message, llama):
    with pytest.raises(error, match=message):
        load(llama, **options)


@pytest.mark.parametrize(
    ("model_type", "overrides", "name"),
    [
        ("mpt", {"attn_config": {"clip_kqv": 3}}, "attn_config.clip_kqv"),
        ("mpt", {"kv_n_heads": 1}, "kv_n_heads"),
        ("gpt2", {"head_dim": 8}, "head_dim"),
    ],
)
def test_an_override_that_would_change_nothing_is_refused(model_type, overrides, name, tmp_path):
    build_family(tmp_path, model_type)
    with pytest.raises(errors.ConfigError, match=f"'{name}', which this {model_type} model makes no use of"):
        load(tmp_path, config_overrides=overrides)


def test_overrides_of_eos_and_dtype_are_not_shadowed(llama, reference):
    ending = reference.generate(prompt(5), max_new_tokens=1)[0, -1].item()
    model = load(llama, config_overrides={"eos_token_id": ending})
    assert model.generate(prompt(5), max_new_tokens=9)[0, 5:].tolist() == [ending]
    config = NeuronModelForCausalLM.get_neuron_config(llama, config_overrides={"torch_dtype": "bfloat16"})
    assert config.torch_dtype == torch.bfloat16


def test_a_weight_file_that_could_be_either_of_two_is_refused(llama, checkpoint, monkeypatch):
    monkeypatch.chdir(checkpoint)
    with pytest.raises(errors.CheckpointError, match="both here and in"):
        load(llama, weight_file="model.safetensors")


def test_a_git_lfs_pointer_is_named(checkpoint):
    (checkpoint / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\nsize 5\n")
    with pytest.raises(errors.CheckpointError, match="Git LFS pointer"):
        load(checkpoint)


def test_an_artifact_refuses_other_weights(artifact, llama):
    with pytest.raises(errors.IncompatibleConfigError, match=r"weight_file=.*is an artifact"):
        load(artifact, weight_file=llama / "model.safetensors")
