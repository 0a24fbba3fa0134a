"""optimum-neuron's exports, flags and calls."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from optimum_ext import NeuronConfig, NeuronModelForCausalLM, errors
from tests.checkpoints import SMOL, TOLERANCE, assert_each_row_as_if_alone, edit_json, prompt
from tests.families import build_family

OLD = Path(__file__).parents[1] / "data/optimum-neuron"
load = NeuronModelForCausalLM.from_pretrained
pytestmark = pytest.mark.filterwarnings("ignore:Dropped optimum", "ignore:.*was made for", "ignore:sequence_length")


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.2.2", "0.4.5"])
def test_an_export_of_any_release_is_exported_again_from_its_checkpoint(release, hub, llama, reference, cli, tmp_path):
    commit, export = hub.put(SMOL, llama), shutil.copytree(OLD / release, tmp_path / "export")
    (export / "model.pt").write_bytes(b"compiled, and of no use")
    (export / "generation_config.json").write_text('{"max_new_tokens": 3}')
    hub.put("ada/export", export)
    config = NeuronModelForCausalLM.get_neuron_config("ada/export")
    assert (config.batch_size, config.sequence_length, config.tp_degree) == (4, 1024, 2)
    assert (config.checkpoint_id, config.checkpoint_revision) == (SMOL, commit)
    hub.put(SMOL, llama)
    pinned = NeuronModelForCausalLM.get_neuron_config(export, checkpoint_revision=commit, batch_size=None)
    assert (pinned.checkpoint_revision, pinned.batch_size) == (commit, 4)
    assert config.torch_dtype == (torch.float16 if release == "0.1.0" else torch.bfloat16)
    flags = "--num_cores=1", "--auto_cast_type=fp32", "--enforce_eager", "--sequence_length=32"
    code, _, error = cli("export", "-m", export, *flags, tmp_path / "new")
    assert code == 0, error
    model = load(tmp_path / "new")
    assert model.generate(prompt(4)).shape == (1, 7)
    torch.testing.assert_close(model(prompt(9)).logits, reference(prompt(9)).logits, atol=TOLERANCE, rtol=0)


@pytest.mark.full
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.2.2", "0.4.5"])
def test_the_samples_run_as_they_are_on_their_real_checkpoint(release):
    with load(OLD / release) as model:
        assert (model.neuron_config.tp_degree, model.verify(max_length=64).passed) == (2, True)


def test_what_cant_be_honoured_is_dropped_and_a_moved_checkpoint_can_be_named(tmp_path):
    reference, export = build_family(tmp_path / "moved", "qwen3"), shutil.copytree(OLD / "0.2.2", tmp_path / "export")
    edit_json(export / "neuron_config.json", checkpoint_id=None, mlp_kernel_enabled=True, torch_dtype="float32")
    with pytest.warns(UserWarning, match="can't be honoured: mlp_kernel_enabled"):
        assert not NeuronConfig.from_pretrained(export).mlp_kernel_enabled
    with pytest.raises(errors.CheckpointError, match="with checkpoint_id"):
        load(export)
    settings = {"enforce_eager": True, "on_device_sampling": False, "rpl_reduce_dtype": None, "sequence_length": 32}
    with load(export, checkpoint_id=str(tmp_path / "moved"), **settings) as model:
        assert_each_row_as_if_alone(model, reference, [prompt(5)])
    (tmp_path / "moved").rename(export / "checkpoint")
    assert_each_row_as_if_alone(load(export, tp_degree=1, **settings), reference, [prompt(5)])


def test_an_export_without_weights_is_saved_and_checked_as_any_other(llama, reference, tmp_path, monkeypatch):
    config = NeuronModelForCausalLM.get_neuron_config(llama, batch_size=2, sequence_length=32, enforce_eager=True)
    with monkeypatch.context() as patch:
        patch.setattr("optimum_ext.backends.backend.host_memory", lambda: 1000)  # too little for the weights
        model = NeuronModelForCausalLM.export(
            llama, neuron_config=config, config=AutoConfig.from_pretrained(llama), load_weights=False
        )
    model.generation_config.max_new_tokens = 3
    model.save_pretrained(tmp_path / "saved")
    assert json.loads((tmp_path / "saved/manifest.json").read_text())["validation"]["against_checkpoint"]
    expected = reference.generate(prompt(4), max_new_tokens=3)
    assert torch.equal(load(tmp_path / "saved").generate(prompt(4)), expected)
    assert torch.equal(model.generate(prompt(4)), expected)


def test_an_export_without_weights_can_be_closed(llama):
    with NeuronModelForCausalLM.export(llama, enforce_eager=True, load_weights=False) as model:
        pass
    for use in (lambda: model.generate(prompt(4)), lambda: model.engine):
        with pytest.raises(errors.InputError, match="closed"):
            use()


def test_its_flags_for_the_check_do_what_they_say(llama, cli, tmp_path):
    export = "export", "-m", llama, "--task=text-generation", "--enforce_eager", "--disable_neuron_cache", "--json"
    code, _, error = cli(*export, "--auto_cast_type=bf16", "--atol=1e-4", tmp_path / "a")
    assert (code, "where atol=0.0001" in error, (tmp_path / "a").exists()) == (8, True, False)
    code, out, _ = cli(*export, "--atol=1e-3", "--trust-remote-code", tmp_path / "a")
    assert (code, json.loads(out)["validation"]["atol"]) == (0, 1e-3)
    assert cli("verify", "-m", tmp_path / "a", "--atol=0", "--max_length=9")[0] == 8
    assert cli(*export, "--atol=1", "--disable-validation", tmp_path / "b")[0] == 2
