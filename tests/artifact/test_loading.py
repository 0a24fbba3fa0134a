import json
import shutil
from functools import partial

import pytest
import torch
import xxhash
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, WatermarkingConfig

from optimum_ext import NeuronModelForCausalLM, errors
from tests.checkpoints import TOLERANCE, assert_each_row_as_if_alone, build, edit_json, prompt

from_pretrained = NeuronModelForCausalLM.from_pretrained
load_eager = partial(from_pretrained, enforce_eager=True, sequence_length=32)


def test_the_manifest_lists_every_file_with_its_size_and_digest(artifact):
    manifest = json.loads((artifact / "manifest.json").read_text())
    files = {str(path.relative_to(artifact)): path.read_bytes() for path in artifact.rglob("*") if path.is_file()}
    del files["manifest.json"]
    assert manifest["format_version"] == 1
    assert manifest["files"] == {
        name: {"size": len(data), "xxh3_128": xxhash.xxh3_128_hexdigest(data)} for name, data in files.items()
    }
    assert {path.name.split("-")[0] for path in artifact.glob("graphs/cpu/*/*")} == {
        "kernels",
        "embedding",
        "block",
        "head",
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_saved_weights_are_the_checkpoints_even_once_it_is_gone(dtype, load, checkpoint, reference, tmp_path):
    model = load(checkpoint, torch_dtype=dtype)
    shutil.rmtree(checkpoint)
    with pytest.warns(UserWarning, match="not validated.*checkpoint can't be had"):
        model.save_pretrained(tmp_path / "saved")
    saved = {name: t for path in (tmp_path / "saved/weights").iterdir() for name, t in load_file(path).items()}
    torch.testing.assert_close(saved, {name: t.to(dtype) for name, t in reference.state_dict().items()}, atol=0, rtol=0)


def test_a_moved_artifact_runs_with_no_checkpoint_and_no_network(checkpoint, reference, model, tmp_path, python):
    from_pretrained(checkpoint).save_pretrained(tmp_path / "first")
    shutil.rmtree(checkpoint)
    (tmp_path / "first").rename(tmp_path / "moved [1]")
    code = """
import sys
def forbid(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo"), "the network is off"
sys.addaudithook(forbid)
from optimum_ext import NeuronModelForCausalLM
model = NeuronModelForCausalLM.from_pretrained("moved [1]/")
print(model.generate(**model.tokenizer("Hello", return_tensors="pt"), max_new_tokens=5).tolist())
"""
    done = python("-c", code, cwd=tmp_path, HF_HOME=str(tmp_path / "empty"))
    expected = reference.generate(model.tokenizer("Hello", return_tensors="pt").input_ids, max_new_tokens=5)
    assert (done.stdout, done.stderr) == (f"{expected.tolist()}\n", "")


def test_settings_are_kept_and_can_be_overridden(artifact, model, reference):
    assert from_pretrained(artifact).neuron_config == model.neuron_config
    longer = from_pretrained(artifact, batch_size=1, sequence_length=300)
    assert (longer.neuron_config.max_context_length, longer.neuron_config.continuous_batching) == (300, False)
    assert_each_row_as_if_alone(longer, reference, [prompt(290)], count=2)


def test_a_changed_generation_config_is_saved(llama, tmp_path):
    model = from_pretrained(llama)
    model.generation_config.max_new_tokens = 3
    model.save_pretrained(tmp_path / "saved")
    assert from_pretrained(tmp_path / "saved").generate(prompt(4)).shape == (1, 7)


def test_generation_options_of_any_type_are_saved(llama, reference, tmp_path):
    model, watermark = load_eager(llama), WatermarkingConfig(bias=5.0)
    options = {"max_new_tokens": 6, "watermarking_config": watermark, "sequence_bias": {(7,): 3.0}}
    vars(model.generation_config).update(options, eos_token_id=torch.tensor([1, 2]))
    model.save_pretrained(tmp_path / "saved", disable_validation=True)
    expected = reference.generate(prompt(4), **options, eos_token_id=[1, 2])
    assert torch.equal(from_pretrained(tmp_path / "saved").generate(prompt(4)), expected)


@pytest.mark.parametrize(
    "keywords",
    [
        {"device_map": "auto", "low_cpu_mem_usage": True, "attn_implementation": "sdpa", "use_safetensors": True},
        {"device_map": {"": "cpu"}, "use_cache": False, "quantization_config": None, "force_download": False},
        {"device_map": torch.device("cpu"), "rms_norm_eps": 0.5, "attention_dropout": 0.1},
        {"code_revision": None, "adapter_kwargs": {}},
        {"generation_config": GenerationConfig(repetition_penalty=3.0, eos_token_id=1)},
    ],
    ids="-".join,
)
def test_transformers_keywords_load_the_model_that_transformers_does(keywords, llama):
    ours, theirs = load_eager(llama, **keywords), AutoModelForCausalLM.from_pretrained(llama, **keywords)
    torch.testing.assert_close(ours(prompt(6)).logits, theirs(prompt(6)).logits, atol=TOLERANCE, rtol=0)
    assert torch.equal(ours.generate(prompt(6), max_new_tokens=20), theirs.generate(prompt(6), max_new_tokens=20))


def test_a_changed_config_takes_effect(llama):
    config = AutoConfig.from_pretrained(llama, rms_norm_eps=0.5, attention_dropout=0.1)
    ours, theirs = load_eager(llama, config=config), AutoModelForCausalLM.from_pretrained(llama, config=config)
    torch.testing.assert_close(ours(prompt(6)).logits, theirs(prompt(6)).logits, atol=TOLERANCE, rtol=0)


def test_a_config_may_be_given_as_its_path(llama, tmp_path):
    with pytest.raises(errors.ConfigError, match=r"config=.* can't be read"):
        load_eager(llama, config=tmp_path)
    (config := AutoConfig.from_pretrained(llama, rms_norm_eps=0.5)).save_pretrained(tmp_path)
    ours, theirs = load_eager(llama, config=str(tmp_path)), AutoModelForCausalLM.from_pretrained(llama, config=config)
    torch.testing.assert_close(ours(prompt(6)).logits, theirs(prompt(6)).logits, atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("dtype", ["auto", torch.float16])
def test_a_configs_dtype_is_used_unless_a_keyword_names_another(dtype, llama):
    config = AutoConfig.from_pretrained(llama)
    config.dtype = torch.bfloat16
    ours = load_eager(llama, config=config, dtype=dtype)
    assert ours.dtype == AutoModelForCausalLM.from_pretrained(llama, config=config, dtype=dtype).dtype


@pytest.mark.filterwarnings("ignore:Passing over")
def test_fewer_layers_keep_their_layer_types(tmp_path):
    build(tmp_path, "qwen3", head_dim=20, use_sliding_window=True, sliding_window=3, max_window_layers=1)
    ours, theirs = (load(tmp_path, num_hidden_layers=1) for load in (load_eager, AutoModelForCausalLM.from_pretrained))
    torch.testing.assert_close(ours(prompt(6)).logits, theirs(prompt(6)).logits, atol=TOLERANCE, rtol=0)


def test_restating_a_tie_that_the_weights_do_not_have_changes_nothing(tmp_path):
    expected = build(checkpoint := tmp_path / "checkpoint")(prompt(6)).logits
    edit_json(checkpoint / "config.json", tie_word_embeddings=True)
    model = load_eager(checkpoint, tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "artifact", disable_validation=True)
    for each in (model, load_eager(tmp_path / "artifact", config=AutoConfig.from_pretrained(checkpoint))):
        torch.testing.assert_close(each(prompt(6)).logits, expected, atol=TOLERANCE, rtol=0)


def test_an_export_without_weights_refuses_a_draft_model_that_does_not_exist(llama, tmp_path):
    with pytest.raises(errors.CheckpointError, match="absent"):
        NeuronModelForCausalLM.export(llama, enforce_eager=True, load_weights=False, draft_model=tmp_path / "absent")


def test_token_ids_and_generation_values_given_when_loading_become_the_defaults(llama, reference):
    options = {"pad_token_id": 2, "eos_token_id": list(range(50, 110)), "max_new_tokens": 9, "repetition_penalty": 2.0}
    ids = torch.cat([prompt(4, seed) for seed in range(3)])
    assert torch.equal(load_eager(llama, **options).generate(ids), reference.generate(ids, **options))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"device_map": {"model": 0, "lm_head": "cpu"}}, "device_map.*tp_degree"),
        ({"device_map": "cuda", "target": "cpu"}, "device_map and target disagree"),
        ({"load_in_4bit": True}, "load_in_4bit.*quantization='int4'"),
        ({"gguf_file": "model.gguf"}, "GGUF isn't read"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"config": {"hidden_size": 8}}, "config must be"),
        ({"adapter_kwargs": {"revision": "v1"}}, "adapter_kwargs"),
        ({"batchsize": 2}, "'batchsize'.*'batch_size'"),
    ],
)
def test_a_keyword_that_cannot_be_honoured_is_refused_by_name(keywords, message, llama):
    with pytest.raises(errors.ConfigError, match=message):
        from_pretrained(llama, **keywords)


def test_the_attributes_that_scripts_read_are_transformers(model, llama):
    def attributes(each):
        assert each.eval().to("cpu", torch.float32).to(torch.float32).cpu().float().requires_grad_(False) is each
        weights = sorted(weight.abs().max().item() for weight in each.parameters())
        counts = each.num_parameters(), each.num_parameters(exclude_embeddings=True)
        return each.name_or_path, each.main_input_name, each.training, next(each.parameters()).device, weights, counts

    theirs = AutoModelForCausalLM.from_pretrained(llama)
    assert attributes(model) == attributes(theirs)
    assert model.get_memory_footprint() == theirs.get_memory_footprint(return_buffers=False)


@pytest.mark.parametrize("method", ["half", "bfloat16", "cuda", "train"])
def test_a_loaded_model_refuses_to_be_converted_moved_or_trained(method, model):
    with pytest.raises(errors.UnsupportedSettingError, match="can't be"):
        getattr(model, method)()


def test_a_text_file_edited_by_hand_is_used_with_a_warning(artifact):
    edit_json(artifact / "neuron_config.json", batch_size=2)
    with pytest.warns(UserWarning, match=r"neuron_config.json.*changed"):
        assert from_pretrained(artifact).neuron_config.max_batch_size == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"format_version": 2}, "Upgrade"), ({"files": {"weights/../../x": {"size": 1, "xxh3_128": ""}}}, "outside")],
)
def test_a_newer_format_or_a_path_that_leaves_is_refused(changes, message, artifact):
    edit_json(artifact / "manifest.json", **changes)
    with pytest.raises(errors.ArtifactError, match=message):
        from_pretrained(artifact)


def test_a_config_with_fewer_layers_doesnt_cut_an_artifact_unasked(artifact):
    with pytest.raises(errors.IncompatibleConfigError, match=r"num_hidden_layers.*config_overrides"):
        NeuronModelForCausalLM.get_neuron_config(artifact, num_hidden_layers=1)
