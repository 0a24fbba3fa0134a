from dataclasses import dataclass, replace

import pytest
import torch

from optimum_ext import errors, ops
from optimum_ext.backends.neuron.attention import Attention
from optimum_ext.backends.neuron.collectives import gathered, scattered, summed
from optimum_ext.backends.neuron.joining import Joiner, aten
from optimum_ext.modeling.layers.mlp import GatedMLP
from optimum_ext.ops.graph import Operand
from optimum_ext.plan.resolve import make_plan
from tests.families import MIXTURES, build_family, every_family
from tests.neuron.outside import splits_for, steps_of

SHAPES = {"target": "trn2", "batch_size": 2, "sequence_length": 64, "prefill_chunk_size": 16, "pa_block_size": 8}


@pytest.mark.parametrize("family", every_family("llama4_text", "qwen3_next"))
def test_every_architectures_programs_keep_the_rules(tmp_path, family):
    build_family(tmp_path, family)
    # No one config has both a sampling head and speculation.
    sampling = {"on_device_sampling": True, "capacity_factor": 1.25 if family in MIXTURES else None}
    steps = steps_of(make_plan(tmp_path, SHAPES | sampling | {"torch_dtype": "bfloat16"}))
    drafting = steps_of(make_plan(tmp_path, SHAPES | {"speculation_length": 3}))
    drafting = replace(
        drafting, programs=tuple(program for program in drafting.programs if program.kind == "speculation")
    )
    steps.check()
    drafting.check()
    graphs = steps.graphs() | drafting.graphs()
    assert {graph.kind for graph in graphs} >= {
        "context_encoding",
        "chunk",
        "token_generation",
        "speculation",
        "scoring",
    }
    for program, graph in graphs.items():
        targets = {node.target for node in graph.graph.nodes if node.op == "call_function"}
        assert {target.namespace for target in targets if hasattr(target, "namespace")} == {"aten"}
        assert (aten.scatter_add.default in targets) == (program.samples and not program.is_greedy)
        assert aten.split_with_sizes.default not in targets
        for node in graph.graph.nodes:
            if getattr(node.meta.get("val"), "dtype", None) == torch.int64:  # only topk gives those, and none indexes
                assert {user.target for user in node.users} == {aten._to_copy.default}, node.format_node()
            if node.target is aten.index_put_.default:  # nothing is read after the first write
                assert node.next.target in (aten.index_put_.default, "output")


@pytest.mark.parametrize("family", every_family("mixtral"))
def test_every_architectures_programs_for_several_ranks_keep_the_rules(tmp_path, family):
    build_family(tmp_path, family, **{"num_kv_shared_layers": 0} if family == "gemma4_text" else {})  # or one stage
    degrees = {"tp_degree": 2, "ep_degree": 2, "capacity_factor": 1.25} if family in MIXTURES else {"tp_degree": 4}
    settings = (
        SHAPES
        | splits_for(family)
        | degrees
        | {"pp_degree": 2, "torch_dtype": "bfloat16", "rpl_reduce_dtype": "bfloat16"}
    )
    plan = make_plan(tmp_path, settings | {"on_device_sampling": True})
    first, last = (steps_of(replace(plan, rank=rank)) for rank in (0, 4))
    assert [repr(steps_of(replace(plan, rank=rank))) for rank in range(8)] == [repr(first)] * 4 + [repr(last)] * 4
    drafting = steps_of(replace(make_plan(tmp_path, settings | {"speculation_length": 3}), rank=4))
    replace(drafting, programs=tuple(program for program in drafting.programs if program.kind == "speculation")).check()
    first.check()
    last.check()
    for program, graph in first.graphs().items():
        targets = {node.target for node in graph.graph.nodes if getattr(node.target, "namespace", "aten") != "aten"}
        assert targets - {gathered} == ({summed} if program.generates else {summed, scattered})


@dataclass(frozen=True)
class Planted(GatedMLP):
    """An MLP that also does something else with its input, [tokens, 72]."""

    fault: object = None

    def __call__(self, weights, x):
        return super().__call__(weights, x) + self.fault(x).sum()


def plant(llama, fault):
    plan = make_plan(llama, SHAPES)
    first, second = plan.decoder.blocks
    mlp = Planted(**vars(second.layer.mlp), fault=fault)
    blocks = (first, replace(second, layer=replace(second.layer, mlp=mlp)))
    return replace(plan, decoder=replace(plan.decoder, blocks=blocks))


def columns(x):
    return torch.arange(x.shape[1], device=x.device)


def grouped(x):
    ends = torch.ones(1, dtype=torch.int32)
    return torch._grouped_mm(x.bfloat16(), x.new_ones(1, 72, 8).bfloat16(), ends)


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (lambda x: x * x[0, 0].item(), "_local_scalar_dense.*reads a value on the host"),
        (lambda x: x if x.sum() > 0 else -x, "_local_scalar_dense.*`if` on a tensor"),
        (lambda x: x.nonzero(), "nonzero.*shape that depends on data"),
        (lambda x: x[x > 0], r"index\.Tensor.*booleans"),
        (lambda x: x.masked_select(x > 0), "masked_select.*shape that depends on data"),
        (grouped, "grouped_mm"),
        (lambda x: x.double(), "_to_copy.*float64"),
        (lambda x: x.sort().values, "sort.*Use topk"),
        (lambda x: x.argsort(dim=1, stable=True), "sort.*Use topk"),
        (lambda x: x.int().topk(2).values, "topk.*floats only"),
        (lambda x: x.repeat(1, 100).topk(5000).values, "topk.*k=5,000"),
        (lambda x: x.cumsum(1), "cumsum.*triangular"),
        (lambda x: x.argmax(1), "argmax.*topk"),
        (lambda x: x.max(1).indices, r"max\.dim"),
        (lambda x: torch.rand_like(x), "rand_like.*random"),
        (lambda x: x.softmax(1).multinomial(1), "multinomial.*random"),
        (lambda x: x.int().scatter_add(1, columns(x)[None], x.int()), "scatter_add.*floats only"),
        (lambda x: x.int()[0].index_put((columns(x),), x.int()[0], accumulate=True), "index_put.*floats only"),
        (lambda x: x.masked_fill(x > 0, -torch.inf), "masked_fill.*isn't finite"),
        (lambda x: torch.where(x > 0, x, -torch.inf), "isn't finite"),
        (lambda x: x[:, :1] + torch.tensor([0.0, -torch.inf]), "constant.*isn't finite"),
        (lambda x: torch.where(columns(x) < 71, x[:, columns(x) + 1], 0.0), r"index\.Tensor reaches index 72 of 72"),
        (lambda x: x.index_select(1, columns(x) - 1), "index_select.*reaches index -1 of 72"),
        (lambda x: torch.where(columns(x) > 72, x, -1e30).softmax(-1), "softmax.*all masked"),
        (lambda x: x.masked_fill(columns(x) >= 0, -1e30).softmax(-1), "softmax.*all masked"),
        (lambda x: (x + (columns(x) >= 0) * -1e9).softmax(-1), "softmax.*all masked"),
        (lambda x: (((columns(x) >= 0) * -1e9 + x).bfloat16() * 0.5).softmax(-1), "softmax.*all masked"),
        (lambda x: x + torch.full((1,), -1e30).half(), "_to_copy.*isn't finite in torch.float16"),
        (lambda x: x[0].take(columns(x) + 1), "take.*reaches index 72 of 72"),
        (lambda x: x.index_fill(1, columns(x) + 1, 0), "index_fill.*reaches index 72 of 72"),
        (lambda x: torch.addmm(x.int()[:, :1], x.int(), x.int().T), "addmm.*floats only"),
        (lambda x: ops.all_reduce(x.int(), columns(x), 2), "summed.*floats only"),
        (lambda x: x.kthvalue(2).values, "kthvalue.*core set"),
        (lambda x: x.cumprod(1), "cumprod.*core set"),
        (lambda x: torch.linalg.svdvals(x), "svd.*core set"),
    ],
)
def test_a_planted_violation_is_named_with_its_op_and_its_layer(llama, fault, named):
    with pytest.raises(
        errors.CompilationError, match=f"can't take layer 1, in context_encoding_1x16_over_16: .*{named}"
    ):
        steps_of(plant(llama, fault)).check()


def test_a_violation_is_traced_to_its_line(llama):
    with pytest.raises(errors.CompilationError, match=rf"test_portability.py:{grouped.__code__.co_firstlineno + 2}\)"):
        steps_of(plant(llama, grouped)).check()


def test_what_lies_just_within_the_rules_passes(llama):
    def allowed(x):
        masked = torch.where(columns(x) > 70, x, -1e30).softmax(-1)
        return masked + x.topk(72).values + x[:, (columns(x) + 1).clamp(max=71)] + x * torch.tensor([2.0])

    steps = steps_of(plant(llama, allowed))
    graph = replace(steps, programs=steps.programs[:1]).graphs()[steps.programs[0]]
    assert {aten.topk.default, aten._softmax.default} <= {node.target for node in graph.graph.nodes}
    assert [buffer.tolist() for buffer in graph.buffers()] == [[2.0]]


def test_a_layer_that_changes_its_own_tensors_in_place_is_joined_as_it_was_traced():
    def function(x):
        first, second = torch.zeros_like(x), torch.zeros_like(x)
        return [first.add_(x) + 2 * second]

    joiner = Joiner()
    graph = joiner.finish(joiner.apply(function, joiner.input("x", Operand((2,), torch.float32))))
    assert graph(torch.tensor([1.0, 2.0]))[0].tolist() == [1, 2]


@pytest.mark.parametrize("role", ["input", "output"])
def test_an_input_or_output_of_64_bits_is_refused(llama, role):
    steps = steps_of(make_plan(llama, SHAPES))
    embedding, *blocks = steps.stage.layers[False, False, False]
    graph, inputs = embedding.graph, embedding.inputs
    if role == "input":
        inputs = inputs | {"tokens": replace(inputs["tokens"], dtype=torch.int64)}
    else:
        graph = replace(graph, function=lambda weights, tokens, positions: tokens.long())
    layers = dict.fromkeys(steps.stage.layers, (replace(embedding, graph=graph, inputs=inputs), *blocks))
    with pytest.raises(errors.CompilationError, match=f"the embedding.*{role} 0 is torch.int64"):
        replace(steps, stage=replace(steps.stage, layers=layers)).check()


def test_an_index_that_is_out_of_range_only_on_the_last_rank_is_found(llama, monkeypatch):
    monkeypatch.setattr("optimum_ext.modeling.layers.block._select", lambda x, keep: x.index_select(0, keep))
    plan = make_plan(llama, SHAPES | {"tp_degree": 3, "sequence_parallel_enabled": True})
    with pytest.raises(errors.CompilationError, match=r"parallelism's ScatterTokens.*reaches index 16 of 16"):
        steps_of(plan).check()


def test_an_index_that_only_padding_puts_out_of_range_is_found(llama, monkeypatch):
    """A row of one token at the last position, whose padding runs past its page table."""
    portable = Attention.paged

    def careless(self, queries, keys, values, offset, length, start, page_table, *others):
        pages = (start[:, None] + torch.arange(len(queries) // len(start))) // keys.shape[2]
        attended = portable(self, queries, keys, values, offset, length, start, page_table, *others)
        return attended + 0 * page_table.gather(1, pages).sum()

    monkeypatch.setattr(Attention, "paged", careless)
    with pytest.raises(errors.CompilationError, match=r"layer 0.*gather.default reaches index 8 of 8"):
        steps_of(make_plan(llama, SHAPES)).check()
