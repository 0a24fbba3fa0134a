"""Draft heads as Neuron programs, through the stand-in."""

import pytest

from optimum_ext import NeuronModelForCausalLM
from tests.checkpoints import build
from tests.draft_heads import assert_drafts_as_reference, build_eagle, build_with_mtp

SHAPES = {"batch_size": 3, "sequence_length": 32, "enable_bucketing": False}
FULL = pytest.mark.full


def build_with(folder, kind):
    if kind == "mtp":
        return "mtp", *build_with_mtp(folder / "model", "qwen3_5_text")
    model = build(folder / "model", num_hidden_layers=4)
    return folder / "head", model, build_eagle(folder / "head", model)


@pytest.mark.parametrize(("route", "kind"), [("xla", "eagle"), pytest.param("native", "mtp", marks=FULL)])
def test_an_artifact_brings_its_heads_programs(machine, tmp_path, route, kind):
    machine.install(route).plug_in("trn2")
    head, *references = build_with(tmp_path, kind)
    NeuronModelForCausalLM.export(tmp_path / "model", draft_model=head, **SHAPES).save_pretrained(tmp_path / "out")
    assert machine.take("compile")
    model = NeuronModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True, disable_neuron_cache=True)
    assert model.loaded_model().draft.backend.name == "neuron"
    assert_drafts_as_reference(model, *references)
    assert route == "native" or not machine.take("compile")


@FULL
@pytest.mark.parametrize("degree", ["tp_degree", "pp_degree"])
@pytest.mark.parametrize("route", ["xla", "native"])
def test_beside_several_ranks_the_head_runs_on_the_host(machine, tmp_path, degree, route):
    machine.install(route).plug_in("trn2")
    head, *references = build_with(tmp_path, "eagle")
    with NeuronModelForCausalLM.from_pretrained(tmp_path / "model", draft_model=head, **{degree: 2}, **SHAPES) as model:
        assert (model.backend, model.loaded_model().draft.backend.name) == ("neuron", "cpu")
        assert_drafts_as_reference(model, *references)
