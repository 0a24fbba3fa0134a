"""LoRA adapters in Neuron programs: through the stand-in, and as StableHLO."""

import pytest

from optimum_ext import NeuronModelForCausalLM, SamplingParams
from optimum_ext.runner.adapters import read_adapter
from tests.adapters import PROMPTS, SLOTS, assert_each_row_has_its_adapter, build_adapters, with_adapters
from tests.checkpoints import reference_steps
from tests.neuron.outside import load_with
from tests.neuron.test_stablehlo import ThroughText


@pytest.mark.parametrize("route", ["xla", pytest.param("native", marks=pytest.mark.full)])
def test_loading_an_adapter_compiles_nothing(machine, tmp_path, route):
    machine.install(route).plug_in("trn2")
    references, shapes = build_adapters(tmp_path), {"batch_size": 2, "sequence_length": 32, "enable_bucketing": False}
    NeuronModelForCausalLM.export(tmp_path / "base", **shapes, **SLOTS | {"max_loras": 2}).save_pretrained(
        tmp_path / "out"
    )
    model = NeuronModelForCausalLM.from_pretrained(tmp_path / "out")
    assert machine.take("compile")
    assert_each_row_has_its_adapter(with_adapters(model, tmp_path), references)
    assert not machine.take("compile")


@pytest.mark.full
def test_adapters_through_stablehlo_match_peft(tmp_path):
    references = build_adapters(tmp_path)
    loaded = load_with(ThroughText, tmp_path / "base", **SLOTS)
    core, params = loaded.new_core(), SamplingParams(temperature=0, max_tokens=3)
    for name in ("wide", "uneven"):
        request = core.create(
            PROMPTS[0][0].tolist(), params, adapter=read_adapter(loaded.plan, tmp_path / name, None, None)
        )
        with core.owning([request]):
            core.run([request])
        assert request.new_tokens == reference_steps(references[name], PROMPTS[0], 3)[0]
