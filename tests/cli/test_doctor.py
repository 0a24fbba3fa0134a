import json

import pytest
import torch

from optimum_ext import NeuronModelForCausalLM
from tests.neuron.machine import VERSIONS


def test_it_names_the_back_end_that_a_model_gets(cli, model):
    code, output, _ = cli("doctor", "--json")
    report = json.loads(output)
    assert (code, report["backend"], report["versions"]["torch"]) == (0, model.backend, torch.__version__)
    assert ("avx2" in report["cpu"]["features"]) == (torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"))
    assert report["cpu"]["compiler"] in cli("doctor")[1]


def test_without_a_compiler_it_says_so(cli, machine, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "eager, for the target cpu" in (output := cli("doctor")[1])
    assert "No C++ compiler" in output


@pytest.mark.parametrize(
    ("route", "versions", "family", "target", "why"),
    [
        ("xla", {}, "trn1n", "trn1", "has trn1 devices, and the SDK's xla route"),
        ("xla", {"neuronx_cc": None}, "inf2", "inf2", "only programs that are already compiled can run"),
        ("native", {}, "trn2", "trn2", "native route"),
        ("native", {}, "inf2", "cpu", "needs the SDK's xla route"),
        ("xla", {"torch_neuronx": "1.0"}, "inf2", "cpu", "placeholders"),
        ("xla", {}, "inf1", "cpu", "'inf1', and not one of"),
    ],
)
@pytest.mark.filterwarnings("ignore:This machine")
def test_it_tells_whether_the_neuron_devices_would_be_used_and_why(
    cli, machine, llama, route, versions, family, target, why
):
    machine.install(route, **versions).plug_in(family, count=6)
    report = json.loads(cli("doctor", "--json")[1])
    assert (report["target"], report["neuron"]["devices"], why in report["reason"]) == (target, 6, True)
    assert report["neuron"]["packages"]["torch-neuronx"] == versions.get(
        "torch_neuronx", VERSIONS[route]["torch-neuronx"]
    )
    assert NeuronModelForCausalLM.get_neuron_config(llama).target == target
