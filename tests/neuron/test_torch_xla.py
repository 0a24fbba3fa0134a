"""The module that ModelBuilder gets, on the real torch-xla that it traces with, and on XLA's CPU device."""

import importlib
import math
import re
from collections import Counter

import pytest
import torch

from optimum_ext.backends.neuron.session import Session
from optimum_ext.plan.resolve import make_plan
from tests.families import FAMILIES, build_family
from tests.neuron.outside import BLOCKWISE, SHAPES, SPLITS, assert_generates_as_transformers, load_with, steps_of

pytestmark = pytest.mark.torch_xla


class OnXla(Session):
    def __init__(self, steps, weights):
        import torch_xla

        super().__init__(steps)
        route = importlib.import_module("optimum_ext.backends.neuron.xla")
        module = route.Module(steps)
        for parameter, weight in zip(module.parameters(), weights, strict=True):
            parameter.copy_(weight)
        for pool in module.buffers():
            pool.fill_(torch.nan)
        self._device, self.texts = torch_xla.device(), {}
        self._steps = {program: route.for_torch_xla(graph, 1, 1) for program, graph in steps.graphs().items()}
        self._module = module.to(self._device)

    def _run(self, program, integers, floats):
        import torch_xla

        self._module.step = self._steps[program]
        results = self._module(integers.to(self._device), floats.to(self._device))
        self.texts[program] = torch_xla._XLAC._get_xla_tensors_hlo([*results, *self._module.buffers()])
        torch_xla.sync()
        return results

    def _read_pool(self, layer):
        return self._module.get_buffer(f"kv{layer}").cpu()

    def _write_pool(self, layer, pool):
        setattr(self._module, f"kv{layer}", pool.to(self._device))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in FAMILIES),
        ("llama", {"on_device_sampling": True, "output_logits": True}),
        ("llama", {"async_mode": True}),
        ("qwen3_moe", BLOCKWISE),
        ("mixtral", {"capacity_factor": 2.4}),  # too large to drop anything here, but its buffers are used
    ],
)
def test_torch_xla_traces_each_step_whole_and_its_generation_matches_transformers(machine, tmp_path, family, settings):
    from torch_xla.debug import metrics

    machine.install("xla").plug_in("trn2")  # the SDK asks for the platform when it is imported
    reference = build_family(tmp_path, family)
    metrics.clear_all()
    loaded = load_with(OnXla, tmp_path, **settings)
    assert_generates_as_transformers(loaded, reference)
    assert metrics.executed_fallback_ops() == []
    compiles = metrics.metric_data("CompileTime") or [0]  # none if an earlier family had the same graphs
    assert compiles[0] <= len(loaded.weights.loaded.texts) <= 4
    pool = math.prod(loaded.backend.steps.pools[0].sizes)
    for text in loaded.weights.loaded.texts.values():
        assert not re.findall(r"(?:f64|s64)\[\d[^\]]*\]\S* parameter", text)
        assert not re.findall(r"f64\[\d.*", text)
        for sizes, order in re.findall(r"\[([\d,]+)\]\S* transpose\(.*dimensions=\{([\d,]+)\}", text):
            assert math.prod(map(int, sizes.split(","))) != pool or "0,1,2,3".startswith(order), "the pool is copied"


@pytest.mark.parametrize(
    ("family", "degrees"), [("llama", {"tp_degree": 4}), ("mixtral", {"tp_degree": 2, "ep_degree": 2})]
)
def test_the_collectives_reach_the_hlo_with_their_groups_and_dtypes(machine, tmp_path, monkeypatch, family, degrees):
    import torch_xla

    machine.install("xla").plug_in("trn2")
    monkeypatch.setattr("torch_xla.runtime.world_size", lambda: 4)  # as NxDParallelState does
    build_family(tmp_path, family)
    settings = SHAPES | SPLITS | degrees | {"on_device_sampling": True, "rpl_reduce_dtype": "bfloat16"}
    steps, route = steps_of(make_plan(tmp_path, settings)), importlib.import_module("optimum_ext.backends.neuron.xla")
    stage, teams = "{0,1,2,3}", "{0,1},{2,3}"
    for program, graph in steps.graphs().items():
        # The token that orders collectives would bring the last trace's along.
        torch_xla._XLAC._set_all_reduce_token(torch_xla._XLAC._xla_get_default_device(), None)
        module = route.Module(steps).to(torch_xla.device())
        module.step = route.for_torch_xla(graph, 1, 4)
        results = module(*(each.to(torch_xla.device()) for each in steps.idle_inputs(program)))
        text = torch_xla._XLAC._get_xla_tensors_hlo([*results, *module.buffers()])
        found = re.findall(r"= \(?(\w+)\[.* (all-\w+|reduce-scatter)\(.*replica_groups=\{([\d,{}]+)\},", text)
        prompt = 0 if program.generates else 2  # the first block's two halves are split by position
        assert Counter(found) == Counter(
            {
                ("f32", "all-reduce", stage): 1,  # the embedding
                ("bf16", "all-reduce", stage): 4 - prompt,
                ("bf16", "reduce-scatter", stage): prompt,
                ("f32", "all-gather", stage): prompt + bool(prompt) + 1,
                ("f32", "all-gather", teams): 4,
            }
        )
        assert not re.findall(r"f64\[\d.*", text)
