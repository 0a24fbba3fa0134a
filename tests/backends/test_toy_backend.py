"""A back end needs no edit outside its own file: this one runs on a device that keeps every weight transposed."""

import pytest
import torch

from optimum_ext import NeuronModelForCausalLM, errors, ops
from optimum_ext.backends import registry
from optimum_ext.backends.backend import Backend, Diagnosis
from optimum_ext.backends.runner import GraphRunner
from optimum_ext.ops.library import substituting
from tests.checkpoints import assert_each_row_as_if_alone, prompt

KERNELS = {
    ops.embed: lambda tokens, table, *_: table.T[tokens],
    ops.linear: lambda x, weight, bias, _: x @ weight + (0 if bias is None else bias),
    ops.swiglu: lambda x, gate, up, _: torch.nn.functional.silu(x @ gate) * (x @ up),
}


class ToyRunner(GraphRunner):
    def bind(self, graph, weights):
        return lambda *inputs: substituting(KERNELS, graph.function, weights, *inputs)


class ToyBackend(Backend):
    name, targets = "toy", ("cpu",)

    @classmethod
    def diagnose(cls):
        return Diagnosis({"toys": 1}, [("Toys", "one")])

    @classmethod
    def check_settings(cls, plan, defer_compile):
        if plan.config.target in cls.targets and plan.config.quantization:
            raise errors.UnsupportedSettingError("The toy back end has no quantized kernels.")

    def compile(self, plan, defer_compile=False):
        self.built += [graph.name for graph in plan.graphs()]

    def place(self, pieces, operand):
        (weight,) = pieces
        return weight.T.contiguous() if operand.packed else weight.clone()

    def restore(self, placed, operand, rows):
        return (placed.T if operand.packed else placed)[rows.start : rows.stop].contiguous()

    def make_runner(self, setup):
        return ToyRunner(self.device, setup)


@pytest.fixture(autouse=True)
def _registered():
    registry.register_backend(ToyBackend)
    yield
    registry.BACKENDS.remove(ToyBackend)


def test_it_runs_a_model_with_the_engines_features_and_passes_verify(llama, reference):
    settings = {"batch_size": 2, "sequence_length": 64, "prefill_chunk_size": 8, "is_prefix_caching": True}
    model = NeuronModelForCausalLM.from_pretrained(llama, target="cpu", **settings)
    assert (model.backend, model.loaded_model().backend.built) == ("toy", ["embedding", "block", "head"])
    assert_each_row_as_if_alone(model, reference, [prompt(3), prompt(21)])
    assert model.verify().passed


def test_what_it_exports_loads_on_another_back_end(llama, reference, tmp_path):
    NeuronModelForCausalLM.export(llama, target="cpu", sequence_length=32).save_pretrained(tmp_path / "artifact")
    model = NeuronModelForCausalLM.from_pretrained(tmp_path / "artifact", enforce_eager=True)
    assert model.backend == "eager"
    assert_each_row_as_if_alone(model, reference, [prompt(9)])


def test_it_refuses_a_setting_and_appears_in_doctor(llama, cli):
    with pytest.raises(errors.UnsupportedSettingError, match="no quantized kernels"):
        NeuronModelForCausalLM.from_pretrained(llama, target="cpu", quantization="int8")
    status, output, _ = cli("doctor")
    assert status == 0
    assert "Toys      one" in output
    assert "back end  toy, for the target cpu" in output
