"""Each family's programs through AWS's compiler, which needs no device. `make compile-neuron` runs this."""

import json

import pytest

from optimum_ext.backends.neuron.host import Sdk
from optimum_ext.plan.compilation import compile_plan
from optimum_ext.plan.resolve import make_plan
from tests.checkpoints import SIZES
from tests.families import FAMILIES

SETTINGS = {"batch_size": 2, "sequence_length": 256, "prefill_chunk_size": 128, "enable_bucketing": False}


@pytest.fixture(
    params=[pytest.param("sdk", marks=pytest.mark.neuron_compiler), pytest.param("stand-in", marks=pytest.mark.full)]
)
def target(request):
    if request.param == "stand-in":
        request.getfixturevalue("machine").install("xla")
    elif "neuronx-cc" not in (sdk := Sdk.find()).versions or sdk.route is None:
        pytest.skip(sdk.advice())
    return "trn2" if Sdk.find().route == "native" else "inf2"


@pytest.mark.parametrize("family", FAMILIES)
def test_every_program_compiles(target, family, tmp_path, monkeypatch):
    """From a config alone, since the xla route's transformers lacks the newer families."""
    monkeypatch.setenv("OPTIMUM_EXT_CACHE", str(tmp_path / "cache"))
    (tmp_path / "config.json").write_text(json.dumps(SIZES | FAMILIES[family] | {"model_type": family}))
    settings = SETTINGS | {"target": target, "torch_dtype": "bfloat16", "async_mode": True}
    backend = compile_plan(make_plan(tmp_path, settings, reads_weights=False))
    assert backend.built == [f"7 programs for {target}"]
