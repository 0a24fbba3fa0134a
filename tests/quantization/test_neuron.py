"""Quantized weights and KV in Neuron's programs."""

from dataclasses import replace

import pytest
import torch

from optimum_ext import NeuronModelForCausalLM
from optimum_ext.plan.resolve import make_plan
from tests.checkpoints import prompt
from tests.families import build_family
from tests.neuron.outside import SHAPES, assert_generates_as_transformers, load_with, steps_of
from tests.neuron.test_stablehlo import ThroughText
from tests.quantization.stored import FORMATS, MIXED, export, in_transformers, mean_kl

full = pytest.mark.full


def test_all_ranks_have_one_program_that_keeps_the_rules_and_takes_bytes(tmp_path):
    build_family(tmp_path, "mixtral")
    settings = {"quantization": "fp8", "expert_quantization": "int4", "kv_cache_dtype": "int8", "capacity_factor": 1.25}
    plan = make_plan(tmp_path, SHAPES | settings | {"tp_degree": 2, "ep_degree": 2, "vocab_parallel": True})
    first, *others = (steps_of(replace(plan, rank=rank)) for rank in range(4))
    assert set(map(repr, others)) == {repr(first)}
    first.check()
    assert sum(weight.nbytes for weight in first.weights) < make_plan(tmp_path, SHAPES).weight_bytes / 4 / 2
    assert {pool.dtype for pool in first.pools} == {torch.int8}


@pytest.mark.parametrize("settings", [pytest.param(each, marks=full) for each in (MIXED, FORMATS["fp8"])], ids=str)
def test_a_generation_through_stablehlo_matches_transformers(tmp_path, settings):
    build_family(tmp_path / "in", "qwen3_moe")
    reference = in_transformers(export(tmp_path / "in", tmp_path / "out", **settings))
    assert_generates_as_transformers(load_with(ThroughText, tmp_path / "in", **settings), reference)


@pytest.mark.parametrize("route", ["xla", "native"])
@full
def test_an_export_loads_on_the_stand_in_and_passes_its_checks(machine, llama, tmp_path, route):
    machine.install(route)
    settings = {"target": "trn2", "sequence_length": 32, "quantization": "int4", "kv_cache_dtype": "int8"}
    NeuronModelForCausalLM.export(llama, **settings).save_pretrained(tmp_path / "out")
    machine.plug_in("trn2")
    with NeuronModelForCausalLM.from_pretrained(tmp_path / "out") as model:
        assert model.backend == "neuron"
        assert mean_kl(in_transformers(tmp_path / "out")(prompt(20)).logits, model(prompt(20)).logits) < 0.003
