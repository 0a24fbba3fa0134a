import json
import shutil

import pytest
import torch
import xxhash
from safetensors.torch import load_file

from optimum_ext import NeuronModelForCausalLM, errors
from tests.checkpoints import assert_each_row_as_if_alone, edit_json, prompt

from_pretrained = NeuronModelForCausalLM.from_pretrained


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
