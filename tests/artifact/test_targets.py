"""Graphs for several targets in one artifact."""

import json
import re
import subprocess

import pytest

from optimum_ext import NeuronModelForCausalLM, errors
from optimum_ext.backends.cpu import toolchain
from optimum_ext.backends.cpu.kernels import Kernels
from tests.checkpoints import assert_each_row_as_if_alone, prompt

load = NeuronModelForCausalLM.from_pretrained


def flavours(cli, folder):
    return sorted(json.loads(cli("inspect", "-m", folder, "--check", "--json")[1])["graphs"])


def test_an_export_from_an_artifact_keeps_the_graphs_that_it_can_vouch_for(artifact, machine, cli, tmp_path):
    (cpu,), again = flavours(cli, artifact), ("export", "-m", artifact, "--overwrite", "--disable_validation")
    machine.install("xla")
    small = "--sequence_length=128", "--no-enable_bucketing"
    assert "since enable_bucketing has changed" in cli(*again, "--target=trn2", *small, tmp_path / "out")[2]
    assert "weren't built here" in cli(*again, "--target=trn2", tmp_path / "out")[2]
    assert flavours(cli, tmp_path / "out") == ["neuron/trn2"]
    assert cli(*again, "--target=trn2", "--trust_remote_code", artifact)[0] == 0
    assert flavours(cli, artifact) == [cpu, "neuron/trn2"]
    assert load(artifact, trust_remote_code=True, require_compiled=True).backend == "cpu"
    with pytest.raises(errors.DeviceError, match="require_compiled forbids running on cpu"):
        load(tmp_path / "out", require_compiled=True)
    machine.plug_in("trn2")
    assert load(artifact).backend == "neuron"


def test_code_that_this_cpu_cant_run_is_never_loaded(artifact, cli, tmp_path, monkeypatch):
    (cpu,) = flavours(cli, artifact)
    monkeypatch.setattr(toolchain, "cpu_features", frozenset)
    monkeypatch.setattr(Kernels, "__init__", lambda *_: pytest.fail("loaded"))
    monkeypatch.setenv("OPTIMUM_EXT_CACHE", str(tmp_path / "empty"))
    monkeypatch.setenv("CXX", "absent")
    monkeypatch.setattr(
        "optimum_ext.backends.cpu.library.best_instruction_set", toolchain.best_instruction_set.__wrapped__
    )
    with pytest.warns(UserWarning, match=f"it has them for {cpu}, and this is cpu/generic"):
        assert load(artifact, trust_remote_code=True).backend == "eager"
    with pytest.raises(errors.DeviceError, match="this CPU runs only generic"):
        load(artifact, trust_remote_code=True, cpu_isa=cpu.removeprefix("cpu/"))


def test_an_export_for_another_architecture_is_refused_before_compiling(llama, cli, tmp_path):
    code, _, error = cli("export", "-m", llama, "--target=cpu", "--cpu_isa=avx2,neon_i8mm", tmp_path / "a")
    assert (code != 0, "builds only" in error) == (True, True)


@pytest.mark.full
def test_an_export_for_other_cpus_holds_only_their_instructions(llama, reference, cli, tmp_path, monkeypatch):
    code, out, error = cli("export", "-m", llama, "--target=cpu", "--cpu_isa=generic,avx2,avx2_vnni", tmp_path / "a")
    assert (code, flavours(cli, tmp_path / "a")) == (0, ["cpu/avx2", "cpu/avx2_vnni", "cpu/generic"]), error
    assert "didn't run the graphs for cpu/generic" in out
    for name, registers in {"generic": {"x"}, "avx2": {"x", "y"}, "avx2_vnni": {"x", "y"}}.items():
        for path in (tmp_path / "a/graphs/cpu" / name).glob("*.so"):
            code = subprocess.run(["objdump", "-d", path], capture_output=True, text=True, check=True).stdout
            assert set(re.findall(r"%([xyz])mm", code)) <= registers
            assert not re.search(r"%k\d|%[xy]mm(1[6-9]|[23]\d)", code)
    monkeypatch.setenv("OPTIMUM_EXT_CACHE", str(tmp_path / "empty"))
    for named in (None, "generic"):
        model = load(tmp_path / "a", trust_remote_code=True, cpu_isa=named)
        assert model.loaded_model().backend.built == []
        assert_each_row_as_if_alone(model, reference, [prompt(20)])
