"""Architectures from other packages, and the tutorial in modeling/."""

import json
import runpy
from pathlib import Path

import pytest

from optimum_ext import NeuronModelForCausalLM, errors, modeling, register_architecture
from optimum_ext.modeling import registry
from optimum_ext.plan.resolve import make_plan
from tests.checkpoints import assert_each_row_as_if_alone, build, edit_json, prompt

TUTORIAL = Path(__file__).parents[2] / "modeling"
OWN_LAYERS = """
from dataclasses import dataclass
from optimum_ext import modeling

@dataclass(frozen=True)
class Best(modeling.Router):
    def choose(self, weights, logits):
        return self.best(logits, self.top_k), (logits * {temperature}).softmax(-1)

def build(config):
    router = Best(*modeling.read_routing(config), least_total=1e-9)
    blocks = modeling.read_blocks(config, mlp=modeling.read_mixture(config, router))
    names = {{"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3", "mlp": "block_sparse_moe"}}
    return modeling.stack(config, blocks, layouts=[modeling.Layout(names)])
"""


@pytest.fixture(autouse=True)
def _empty_registry(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTERED", {})


def offer(folder, model_type, target):
    (folder / "plugin-1.dist-info").mkdir(parents=True)
    (folder / "plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    (folder / "plugin-1.dist-info/entry_points.txt").write_text(f"[optimum_ext.architectures]\n{model_type}={target}\n")


def test_the_tutorial_matches_transformers(load, tmp_path):
    reference = build(tmp_path, "olmo2")
    with pytest.raises(errors.UnsupportedArchitectureError, match="model_type='olmo2'"):
        load(tmp_path)
    runpy.run_path(TUTORIAL / "optimum_ext_olmo2.py")
    assert_each_row_as_if_alone(load(tmp_path, batch_size=2), reference, [prompt(3), prompt(41)])


@pytest.mark.full
def test_the_tutorial_once_installed_serves_the_command_line(tmp_path, python):
    build(tmp_path / "checkpoint", "olmo2")
    installed = python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "-t", tmp_path / "site", TUTORIAL)
    assert installed.returncode == 0, installed.stderr
    command = ("-m", "optimum_ext", "verify", "-m", "checkpoint", "--enforce_eager", "--json")
    done = python(*command, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert json.loads(done.stdout)["passed"], done.stderr


def test_a_registered_function_wins_over_a_built_in_family(llama):
    @register_architecture("llama")
    def doubled(config):
        return modeling.stack(config, modeling.read_blocks(config), logit_scale=2.0)

    with pytest.raises(errors.ValidationError, match="the head"):
        NeuronModelForCausalLM.export(llama, enforce_eager=True)


def test_a_router_of_ones_own_runs_and_editing_it_changes_the_graph(load, tmp_path, monkeypatch, python):
    reference = build(tmp_path, "mixtral")
    offer(tmp_path / "site", "mixtral", "own_layers:build")
    monkeypatch.syspath_prepend(tmp_path / "site")
    (tmp_path / "site/own_layers.py").write_text(OWN_LAYERS.format(temperature="1"))
    model = load(tmp_path)
    assert_each_row_as_if_alone(model, reference, [prompt(9)], count=2)

    plan = make_plan(tmp_path, {}, None)
    graph = repr(plan.graphs()[1])
    show = "from optimum_ext.plan.resolve import *; p = make_plan('.', {}, None); print(p.graphs()[1])"
    assert python("-c", show, cwd=tmp_path, PYTHONPATH="site").stdout.strip() == graph
    (tmp_path / "site/own_layers.py").write_text(OWN_LAYERS.format(temperature="0.5"))
    assert python("-c", show, cwd=tmp_path, PYTHONPATH="site").stdout.strip() not in (graph, "")


def test_a_broken_package_is_named_and_harms_no_other_family(checkpoint, tmp_path, monkeypatch):
    offer(tmp_path / "site", "novel", "no_such_module:build")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert NeuronModelForCausalLM.get_neuron_config(checkpoint).glu_mlp
    edit_json(checkpoint / "config.json", model_type="novel")
    with pytest.raises(errors.UnsupportedArchitectureError, match=r"no_such_module:build.*can't be loaded"):
        NeuronModelForCausalLM.from_pretrained(checkpoint)


def test_a_family_that_transformers_lacks_exports_with_a_warning(checkpoint, reference):
    register_architecture("novel")(lambda config: modeling.stack(config, modeling.read_blocks(config)))
    edit_json(checkpoint / "config.json", model_type="novel")
    with pytest.warns(UserWarning, match="not validated.*has no novel model"):
        model = NeuronModelForCausalLM.export(checkpoint)
    assert_each_row_as_if_alone(model, reference, [prompt(5)])


def test_the_decorator_needs_its_model_type():
    with pytest.raises(TypeError, match="takes a model_type"):
        register_architecture(lambda config: None)
