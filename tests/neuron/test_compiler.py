"""Each family's programs through AWS's compiler, which needs no device. `make compile-neuron` runs this."""

import json
import warnings

import pytest

from optimum_ext.backends.neuron.host import Sdk
from optimum_ext.plan.compilation import compile_plan
from optimum_ext.plan.resolve import make_plan
from tests.checkpoints import SIZES
from tests.families import FAMILIES

SETTINGS = {"batch_size": 2, "sequence_length": 256, "prefill_chunk_size": 128, "enable_bucketing": False}
LLAMA_CASES = {
    "kernels": {},
    "two ranks": {"tp_degree": 2, "vocab_parallel": True},
    "int8": {"quantization": "int8", "kv_cache_dtype": "int8"},
}
CASES = [
    *(pytest.param(family, {}, {}, id=family) for family in FAMILIES),
    *(pytest.param("llama", {"hidden_size": 256, "head_dim": 64}, each, id=name) for name, each in LLAMA_CASES.items()),
    pytest.param("qwen3_moe", {"hidden_size": 256, "num_experts": 32}, {}, id="experts in blocks and in the kernel"),
]


def compile_programs(family, changes, settings, folder):
    """From a config alone, since the xla route's transformers lacks the newer families. A fallback is a failure."""
    (folder / "config.json").write_text(json.dumps(SIZES | FAMILIES[family] | changes | {"model_type": family}))
    target = "trn2" if Sdk.find().route == "native" else "inf2"
    settings = SETTINGS | {"target": target, "torch_dtype": "bfloat16", "async_mode": True} | settings
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*the SDK's")
        assert compile_plan(make_plan(folder, settings, reads_weights=False)).built == [f"7 programs for {target}"]


@pytest.mark.neuron_compiler
@pytest.mark.parametrize(("family", "changes", "settings"), CASES)
def test_aws_compiler_takes_every_program(family, changes, settings, tmp_path, monkeypatch):
    if "neuronx-cc" not in (sdk := Sdk.find()).versions or sdk.route is None:
        pytest.skip(sdk.advice())
    monkeypatch.setenv("OPTIMUM_EXT_CACHE", str(tmp_path / "cache"))
    compile_programs(family, changes, settings, tmp_path)


@pytest.mark.full
@pytest.mark.parametrize(("family", "changes", "settings"), CASES[-4:])
def test_the_stand_in_takes_those_cases(family, changes, settings, tmp_path, machine):
    machine.install("xla")
    compile_programs(family, changes, settings, tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_those_configs_are_enough_for_a_plan(family, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | FAMILIES[family] | {"model_type": family}))
    plan = make_plan(tmp_path, SETTINGS | {"target": "inf2", "torch_dtype": "bfloat16"}, reads_weights=False)
    assert plan.vocabulary == SIZES["vocab_size"]
