import gc
import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import settings

os.environ.setdefault("TRITON_INTERPRET", str(int(not torch.cuda.is_available())))  # before Triton is imported

from optimum_ext import NeuronModelForCausalLM
from optimum_ext.cli.main import main
from optimum_ext.engine.draft_policy import DraftPolicy
from tests import checkpoints
from tests.hub import Hub
from tests.neuron.machine import Machine

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it, and tests send it
gc.set_threshold(100_000)  # tracing makes many objects and little garbage


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("full_if_eager") and item.callspec.params["load"] == "eager":
            item.add_marker(pytest.mark.full)


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    """Closing a model and checking one collect garbage, which would search all that torch and transformers define."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory):
    """One for the whole run. It starts empty, unless OPTIMUM_EXT_TEST_CACHE names one to keep between runs."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    folder = os.environ.get("OPTIMUM_EXT_TEST_CACHE") or shared / "compile-cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPTIMUM_EXT_CACHE", str(folder))
        patch.setenv("CUSTOM_CACHE_REPO", "")
        yield Path(folder)


@pytest.fixture(autouse=True)
def _always_drafting(request, monkeypatch):
    """The policy goes by measured times, which would make the counts of draft tokens differ from run to run."""
    if "with_draft_policy" not in request.fixturenames:
        monkeypatch.setattr(DraftPolicy, "choose", lambda self, most, rows: dict(most))


@pytest.fixture
def with_draft_policy():
    """Leaves the engine to decide how many tokens to draft."""


@pytest.fixture(scope="session")
def _llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, checkpoints.build(folder, tokenizer=True)


@pytest.fixture(scope="session")
def llama(_llama):
    """A tiny checkpoint's folder. Don't change it: that is what `checkpoint` is for."""
    return _llama[0]


@pytest.fixture(scope="session")
def reference(_llama):
    """The same model in transformers."""
    return _llama[1]


@pytest.fixture(scope="session")
def draft(llama, tmp_path_factory):
    """A checkpoint that often agrees with `llama`, and often doesn't."""
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("draft") / "checkpoint")
    checkpoints.edit_tensors(folder, lambda all_: all_["model.layers.1.mlp.up_proj.weight"].mul_(0.6))
    return folder


@pytest.fixture
def checkpoint(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "checkpoint")


@pytest.fixture(scope="session")
def model(llama):
    return NeuronModelForCausalLM.from_pretrained(llama, target="cpu", batch_size=4, sequence_length=128)


@pytest.fixture
def artifact(model, tmp_path):
    model.save_pretrained(tmp_path / "artifact")
    return tmp_path / "artifact"


@pytest.fixture(params=["eager", "cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def load(request):
    """`from_pretrained` on each back end."""
    how = {"enforce_eager": True} if request.param == "eager" else {"require_compiled": True}
    return partial(NeuronModelForCausalLM.from_pretrained, target="cuda" if request.param == "cuda" else "cpu", **how)


@pytest.fixture
def python():
    """Run a new interpreter, with changes to its environment."""

    def run(*arguments, cwd=None, **environment):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | environment)

    return run


@pytest.fixture
def machine(tmp_path_factory, monkeypatch):
    """With no Neuron device or SDK until the test adds them, and with empty caches."""
    stand_in = Machine(tmp_path_factory.mktemp("machine"), monkeypatch)
    yield stand_in
    stand_in.close()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the Hub, which the real client in this process and in new ones is pointed at."""
    with Hub(tmp_path / "hf-home", monkeypatch) as stand_in:
        yield stand_in


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run
