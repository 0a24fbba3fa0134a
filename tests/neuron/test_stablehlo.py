"""The programs as StableHLO, which is what the native route hands the Neuron compiler, run by XLA on the CPU."""

import re

import numpy as np
import pytest
import torch

from optimum_ext.backends.neuron.session import Session
from tests.families import FAMILIES, build_family
from tests.neuron.outside import assert_generates_as_transformers, load_with


class Functional(torch.nn.Module):
    """Returns the pools, since StableHLO writes nothing in place."""

    def __init__(self, graph, pools):
        super().__init__()
        self.graph, self.pools = graph, pools

    def forward(self, *operands):
        weights, pools = operands[: -2 - self.pools], [pool.clone() for pool in operands[-2 - self.pools : -2]]
        return *self.graph(*weights, *pools, *operands[-2:]), *pools


class ThroughText(Session):
    """XLA gets the text and the arrays, and nothing else of torch's."""

    def __init__(self, steps, weights):
        super().__init__(steps)
        self._graphs, self._weights, self.texts, self._executables = steps.graphs(), weights, {}, {}
        self._pools = [torch.full(pool.sizes, torch.nan) for pool in steps.pools]

    def _run(self, program, integers, floats):
        import jax
        from jax.extend.backend import get_backend
        from torch_mlir.fx import export_and_import

        operands, client = [*self._weights, *self._pools, integers, floats], get_backend("cpu")
        if program not in self.texts:
            module = Functional(self._graphs[program], len(self._pools))
            self.texts[program] = str(export_and_import(module, *operands, output_type="stablehlo"))
            self._executables[program] = client.compile_and_load(self.texts[program], client.devices()[:1])
        arrays = self._executables[program].execute([jax.device_put(own.numpy()) for own in operands])
        results = [torch.from_numpy(np.array(array)) for array in arrays]
        self._pools = results[-len(self._pools) :]
        return results[: -len(self._pools)]

    def _read_pool(self, layer):
        return self._pools[layer].clone()

    def _write_pool(self, layer, pool):
        self._pools[layer] = pool


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"on_device_sampling": True, "output_logits": True}),
        ("mixtral", {}),
        *(pytest.param(name, {}, marks=pytest.mark.full) for name in FAMILIES if name != "mixtral"),
    ],
)
def test_a_whole_generation_through_stablehlo_matches_transformers(tmp_path, family, settings):
    reference = build_family(tmp_path, family)
    loaded = load_with(ThroughText, tmp_path, **settings)
    assert_generates_as_transformers(loaded, reference)
    texts = loaded.session.texts
    assert {program.kind for program in texts} == {"context_encoding", "chunk", "token_generation"}
    for text in texts.values():
        signature = re.search(r"func\.func @main.*", text)[0]
        assert set(re.findall(r"[if]\d\d(?=>)", signature)) == {"f32", "i32"}
        assert not re.search(r"tensor<[^>]*\?|stablehlo\.(rng|while|if)\b", text)
        assert set(re.findall(r"tensor<([\dx]+)xf64>", text)) <= {"1"}  # as torch-mlir writes a Python float
