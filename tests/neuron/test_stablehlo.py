"""The programs as StableHLO, which is what the native route hands the Neuron compiler, run by XLA on the CPU."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from optimum_ext.backends.neuron.collectives import gathered, replica_groups, scattered, summed
from optimum_ext.backends.neuron.session import Session
from optimum_ext.backends.neuron.steps import pack
from optimum_ext.backends.neuron.tracing import substitute
from optimum_ext.backends.stage import group_name
from optimum_ext.modeling.layers.positions import Alibi
from optimum_ext.plan.tensors import CheckedTensors
from optimum_ext.runner.weights import PlacedWeights
from tests.families import FAMILIES, MIXTURES, build_family
from tests.neuron.outside import BLOCKWISE, assert_generates_as_transformers, load_with, splits_for


def needed(module):
    return pytest.importorskip(module, reason="jax and torch-mlir are installed from Python 3.11 on")


@cache
def cpu_client():
    jax = needed("jax")
    from jax.extend.backend import get_backend

    jax.config.update("jax_num_cpu_devices", 4)
    return get_backend("cpu")


def as_array(tensor):
    import ml_dtypes

    is_bfloat16 = tensor.dtype == torch.bfloat16
    return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if is_bfloat16 else tensor.numpy()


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
        jax, export_and_import = needed("jax"), needed("torch_mlir.fx").export_and_import

        operands, client = [*self._weights, *self._pools, integers, floats], cpu_client()
        if program not in self.texts:
            module = Functional(self._graphs[program], len(self._pools))
            self.texts[program] = str(export_and_import(module, *operands, output_type="stablehlo"))
            self._executables[program] = client.compile_and_load(self.texts[program], client.devices()[:1])
        arrays = self._executables[program].execute([jax.device_put(as_array(operand)) for operand in operands])
        results = [torch.from_numpy(np.array(array)) for array in arrays]
        self._pools = results[(given := len(results) - len(self._pools)) :]
        return results[:given]

    def _read_pool(self, layer):
        return self._pools[layer].clone()

    def _write_pool(self, layer, pool):
        self._pools[layer] = pool


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"on_device_sampling": True, "output_logits": True}),
        pytest.param("llama", {"async_mode": True}, marks=pytest.mark.full),
        pytest.param("qwen3_moe", BLOCKWISE, marks=pytest.mark.full),
        *(pytest.param(name, {}, marks=pytest.mark.full) for name in FAMILIES),
    ],
)
def test_a_whole_generation_through_stablehlo_matches_transformers(tmp_path, family, settings):
    reference = build_family(tmp_path, family)
    loaded = load_with(ThroughText, tmp_path, **settings)
    assert_generates_as_transformers(loaded, reference)
    texts = loaded.weights.loaded.texts
    assert {program.kind for program in texts} == {"context_encoding", "chunk", "token_generation"} - (
        {"context_encoding"} if settings is BLOCKWISE else set()
    )
    for text in texts.values():
        signature = re.search(r"func\.func @main.*", text)[0]
        assert set(re.findall(r"[if]\d\d(?=>)", signature)) == {"f32", "i32"}
        assert not re.search(r"tensor<[^>]*\?|stablehlo\.(rng|while|if)\b", text)
        assert set(re.findall(r"tensor<([\dx]+)xf64>", text)) <= {"1"}  # as torch-mlir writes a Python float


# torch-mlir can't lower a collective. So an op that no model has goes through in its place, and the text is edited.
MARKS = {
    "sine": ("all_reduce", 4),
    "cosine": ("reduce_scatter", 4),
    "floor": ("all_gather", 4),
    "ceil": ("all_gather", 2),
}
MARKING = {
    summed: lambda x, ranks: x.sin(),
    scattered: lambda x, ranks: x.cos()[: len(x) // ranks],
    gathered: lambda x, ranks: {4: torch.floor, 2: torch.ceil}[ranks](torch.cat([x] * ranks)),
}
ADD = (
    "({ ^bb0(%left: tensor<f32>, %right: tensor<f32>): %sum = stablehlo.add %left, %right : tensor<f32> "
    "stablehlo.return %sum : tensor<f32> })"
)


def with_collectives(text):
    def collective(found):
        result, (kind, ranks), x, rows, width = found[1], MARKS[found[2]], found[3], int(found[4]), found[5]
        whole, part = (f"tensor<{size}x{width}xf32>" for size in (rows, rows // ranks))
        groups = f"replica_groups = dense<{replica_groups(4, ranks)}> : tensor<{4 // ranks}x{ranks}xi64>"
        op, name = f'"stablehlo.{kind}"', f"%own{result[1:]}"
        if kind == "all_reduce":
            return f"{result} = {op}({x}) {ADD} {{{groups}}} : ({whole}) -> {whole}"
        if kind == "all_gather":
            return (
                f"{name} = stablehlo.slice {x} [0:{rows // ranks}, 0:{width}] : ({whole}) -> {part}\n"
                f"{result} = {op}({name}) {{all_gather_dim = 0 : i64, {groups}}} : ({part}) -> {whole}"
            )
        return (
            f"{name} = {op}({x}) {ADD} {{scatter_dimension = 0 : i64, {groups}}} : ({whole}) -> {part}\n"
            f"{result} = stablehlo.concatenate {f'{name}, ' * ranks}dim = 0 : ({', '.join([part] * ranks)}) -> {whole}"
        )

    return re.sub(rf"(%\w+) = stablehlo\.({'|'.join(MARKS)}) (%\w+) : tensor<(\d+)x(\d+)xf32>", collective, text)


class OnFourDevices:
    """A session that runs one text as four replicas, each with its rank's weights, KV and groups."""

    passes_hidden = False

    def __init__(self, loaded):
        self.steps, self._plans = loaded.backend.steps, [replace(loaded.plan, rank=rank) for rank in range(4)]
        tensors = CheckedTensors(loaded.plan)
        self._weights = [
            tree_leaves([*map(PlacedWeights(plan, loaded.backend, tensors)._placed.get, plan.weights)])
            for plan in self._plans
        ]
        self._pools = [[torch.full(pool.sizes, torch.nan) for pool in self.steps.pools]] * 4
        self._graphs, self.texts, self._executables = self.steps.graphs(), {}, {}

    def run(self, program, tensors):
        jax = needed("jax")

        operands = [self._operands(program, tensors, rank) for rank in range(4)]
        if program not in self.texts:
            self._compile(program, operands[0])
        sharding = jax.NamedSharding(jax.sharding.Mesh(cpu_client().devices(), "ranks"), jax.P("ranks"))
        arrays = [jax.device_put(torch.cat(each).numpy(), sharding) for each in zip(*operands, strict=True)]
        arrays = self._executables[program].execute_sharded(arrays).disassemble_into_single_device_arrays()
        logits, *others = ([torch.from_numpy(np.array(item)) for item in each] for each in arrays)
        self._pools = list(zip(*others[-len(self.steps.pools) :], strict=True))
        results = (
            torch.cat(logits, 1)[:, : self._plans[0].decoder.head.layer.vocabulary],
            *(other[-1] for other in others),
        )
        return dict(zip(self.steps.outputs(program), results, strict=False))

    def _operands(self, program, tensors, rank):
        named = {
            group_name(size): torch.full((8,), rank % size, dtype=torch.int32) for size in self.steps.stage.group_sizes
        }
        for index, scheme in enumerate(self._plans[rank].shard.position_encodings):
            if isinstance(scheme, Alibi):  # its table holds the slopes of the rank's heads
                named[f"position_table.{index}"] = scheme.table(tensors["positions"], tensors["positions"] * 0)
        return [*self._weights[rank], *self._pools[rank], *pack(self.steps.inputs(program), tensors | named)]

    def _compile(self, program, operands):
        from jax.extend.backend import get_compile_options

        export_and_import = needed("torch_mlir.fx").export_and_import

        module, client = Functional(substitute(self._graphs[program], MARKING), len(self.steps.pools)), cpu_client()
        self.texts[program] = text = with_collectives(
            str(export_and_import(module, *operands, output_type="stablehlo"))
        )
        options = get_compile_options(num_replicas=4, num_partitions=1)
        self._executables[program] = client.compile_and_load(text, client.devices(), options)


@pytest.mark.full
@pytest.mark.parametrize("family", FAMILIES)
def test_a_generation_through_stablehlo_on_four_devices_matches_transformers(tmp_path, family):
    reference = build_family(tmp_path, family)
    degrees = {"tp_degree": 2, "ep_degree": 2} if family in MIXTURES else {"tp_degree": 4}
    sampling = {"on_device_sampling": True, "output_logits": True}
    loaded = load_with(lambda *_: None, tmp_path, **degrees, **splits_for(family), **sampling)
    loaded.weights.loaded = session = OnFourDevices(loaded)
    assert_generates_as_transformers(loaded, reference)
    for program, text in session.texts.items():
        kinds = set(re.findall(r'"stablehlo\.(all_\w+|reduce_scatter)"', text))
        assert kinds == {"all_reduce", "all_gather", *["reduce_scatter"] * (not program.generates)}
        assert set(re.findall(r"tensor<([\dx]+)xf64>", text)) <= {"1"}
