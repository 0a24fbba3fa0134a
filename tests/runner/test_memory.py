"""embedding_on_disk, and close()."""

from pathlib import Path

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from optimum_ext import NeuronModelForCausalLM
from tests.checkpoints import assert_each_row_as_if_alone, prompt
from tests.families import build_family

from_pretrained = NeuronModelForCausalLM.from_pretrained
EAGER = {"target": "cpu", "enforce_eager": True, "sequence_length": 64}


def test_the_table_stays_in_its_file(load, artifact, reference, tmp_path):
    held, model = load(artifact), load(artifact, embedding_on_disk=True)
    assert_each_row_as_if_alone(model, reference, [prompt(3), prompt(9)])
    assert (
        held.loaded_model().weights.nbytes - model.loaded_model().weights.nbytes
        >= reference.model.embed_tokens.weight.nbytes
    )
    assert str(artifact / "weights/embedding.0.safetensors") in Path("/proc/self/maps").read_text()
    model.save_pretrained(tmp_path / "again")
    assert from_pretrained(tmp_path / "again").loaded_model().weights.digest == held.loaded_model().weights.digest


@pytest.mark.filterwarnings("ignore:embedding_on_disk saves no memory")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {}),
        ("gemma3_text", {"async_mode": True}),
        ("llama", {"torch_dtype": "bfloat16"}),
        ("llama", {"quantization": "int4"}),
        pytest.param("llama", {"tp_degree": 2, "pp_degree": 2, "vocab_parallel": True}, marks=pytest.mark.full),
    ],
)
def test_it_changes_no_result(family, settings, tmp_path):
    build_family(tmp_path / "source", family)
    with from_pretrained(tmp_path / "source", **EAGER, **settings) as held:
        expected = held(prompt(9)).logits, held.generate(prompt(9), max_new_tokens=4)
        held.save_pretrained(tmp_path / "artifact", disable_validation=True)
    for folder in ("source", "artifact"):
        with from_pretrained(tmp_path / folder, embedding_on_disk=True, **EAGER, **settings) as model:
            actual = model(prompt(9)).logits, model.generate(prompt(9), max_new_tokens=4)
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_on_neuron_the_programs_take_hidden_states(machine, llama, reference):
    machine.install("xla").plug_in("trn2")
    model = NeuronModelForCausalLM.export(llama, sequence_length=16, embedding_on_disk=True)
    assert_each_row_as_if_alone(model, reference, [prompt(5)])
    steps = model.loaded_model().backend.steps
    assert "tokens" not in steps.inputs(steps.programs[0])


def test_close_frees_the_weights_and_the_pool(load, llama, draft):
    model = load(llama, draft_model=draft)
    model.generate(prompt(5), max_new_tokens=4)
    model.engine.add_request("unfinished")
    tensors = [
        *model.loaded_model().weights._placed.values(),
        *model.engine.core.executor.graph_runner.cache.values(),
        *model._drafting.default.core.executor.graph_runner.cache.values(),
    ]
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]
    del tensors
    model.close()
    assert all(storage.expired() for storage in storages)
