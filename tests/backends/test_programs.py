"""Programs as data: what the built-in families' hold, and files that are damaged or hostile."""

import copy
import json
import random
import shutil
from functools import partial
from types import SimpleNamespace

import pytest
from torch.utils._pytree import tree_leaves

from optimum_ext import NeuronModelForCausalLM, SamplingParams, errors
from optimum_ext.artifact.cache import DATA_SUFFIX, CompileCache
from optimum_ext.backends.cpu import files
from optimum_ext.backends.cpu.fusion import fuse
from optimum_ext.backends.cpu.kernels import Kernels
from optimum_ext.backends.cpu.program import KERNELS, product
from optimum_ext.backends.cpu.program_file import check_program, parse_program, write_program
from optimum_ext.backends.cpu.tracing import flatten, trace_graph
from optimum_ext.plan.resolve import make_plan
from tests.checkpoints import prompt, reference_steps
from tests.families import MIXTURES, VARIED, build_family, every_family

load = NeuronModelForCausalLM.from_pretrained

SPLIT = {"tp_degree": 4, "vocab_parallel": True, "sequence_parallel_enabled": True}


@pytest.mark.parametrize("family", every_family(*VARIED))
def test_a_built_in_family_leaves_no_op_to_torch_and_its_programs_pass_as_files(family, tmp_path):
    build_family(tmp_path, family)
    experts = {"capacity_factor": 1.5} if family in MIXTURES else {}
    for settings in ({"quantization": "int4", "kv_cache_dtype": "int8", **experts}, SPLIT):
        settings |= {"target": "cpu", "torch_dtype": "bfloat16", "on_device_sampling": True}
        for graph in make_plan(tmp_path, settings, reads_weights=False).graphs():
            program = trace_graph(graph).program
            assert program.callbacks == ()
            (path := tmp_path / "file").write_bytes(write_program(program))
            assert repr(parse_program(path)) == repr(program)
            if graph.name != "samplinghead" or "tp_degree" not in settings:  # that one grows with rows times history
                check_program(program, tree_leaves(graph.weights), graph.inputs)


def test_a_norm_joins_the_loop_before_it_and_rotation_the_kv_write(model):
    graph = model.plan.graphs()[1]
    program, (operands, _) = trace_graph(graph).program, flatten(graph, 4)
    counts = [product(operand.shape) for operand in operands] + [buffer.elements for buffer in program.buffers]
    loops = [
        [instruction.kernel for instruction in loop.instructions]
        for loop in fuse(program.instructions, counts)
        if loop.rows
    ]
    assert [[name for name in loop if name in ("sub", "take", "rsqrt", "write_kv")] for loop in loops] == [
        *(["rsqrt"], ["sub", "sub", "write_kv", "write_kv"], []),
        *(["take", "rsqrt"], []),
    ]


def test_a_step_is_one_native_call_with_its_sampling(model, monkeypatch):
    calls, run = [], Kernels.run_program
    monkeypatch.setattr(Kernels, "run", lambda *_: pytest.fail("a kernel was called by itself"))
    monkeypatch.setattr(Kernels, "run_program", lambda *given: calls.append(run(*given)))
    monkeypatch.setattr("optimum_ext.runner.results.sample_together", lambda *_: pytest.fail("sampled apart"))
    monkeypatch.setattr(model.engine.core.executor.graph_runner, "_passes", {})
    for options in ({}, {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2}):
        model.generate(prompt(5), max_new_tokens=4, min_new_tokens=4, **options)
    assert len(calls) == 8


@pytest.fixture
def planted(compile_cache, model, tmp_path, monkeypatch):
    """Puts bytes in a new cache as a graph's program, under a name with the right digest."""
    others = shutil.ignore_patterns(f"*{DATA_SUFFIX}", ".building-*", "locks")
    shutil.copytree(compile_cache / "cpu", tmp_path / "cache/cpu", ignore=others)
    monkeypatch.setenv("OPTIMUM_EXT_CACHE", str(tmp_path / "cache"))
    key_of = files.choose_files(model.plan.source.stores).program_key
    return lambda graph, data: CompileCache("cpu").replace(key_of(graph), data, DATA_SUFFIX)


def block_with(model, change):
    graph = model.plan.graphs()[1]
    buffers, instructions, results, callbacks = program = json.loads(write_program(trace_graph(graph).program))
    change(buffers, instructions, results, callbacks)
    return graph, json.dumps(program).encode()


def first(instructions, kernel):
    return next(arguments for name, arguments in instructions if name == kernel)


HOSTILE = {
    "a call of an address": lambda b, i, r, c: i.insert(0, ["call", [4096]]),
    "a callback": lambda b, i, r, c: i.insert(0, ["callback", [0]]),
    "a kernel that only loading uses": lambda b, i, r, c: i[0].__setitem__(0, "pack"),
    "a write to a weight": lambda b, i, r, c: first(i, "mul")[-1].__setitem__(0, 0),
    "a result over its input": lambda b, i, r, c: first(i, "linear").__setitem__(-1, first(i, "linear")[0]),
    "a group of its own making": lambda b, i, r, c: i.append(
        ["all_reduce", [*first(i, "mul")[:2], 2, first(i, "add")[2]]]
    ),
    "a constant at address 0": lambda b, i, r, c: b[0].__setitem__(2, True),
    "a terabyte": lambda b, i, r, c: b[0].__setitem__(1, [2**30, ["tokens"], 0]),
    "memory for each page": lambda b, i, r, c: b[0].__setitem__(1, [1000, ["pages"], 0]),
    "an endless loop": lambda b, i, r, c: first(i, "mul")[0].__setitem__(slice(2, 4), [[2**30] * 2, [0, 0]]),
    "work that is none at one size": lambda b, i, r, c: b[0].__setitem__(1, [-(2**20), ["tokens"], 2**30]),
    "a second result": lambda b, i, r, c: r.append([first(i, "linear")[-1][0], first(i, "linear")[-1][2]]),
    "what an earlier step left": lambda b, i, r, c: i.pop(0),
    "a result larger than its buffer": lambda b, i, r, c: r[0][1].append(2),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_program_is_traced_again_and_replaced(name, planted, model, llama, reference):
    planted(*block_with(model, HOSTILE[name]))
    loaded = load(llama, target="cpu")
    assert "the block graph" in loaded.loaded_model().backend.built
    assert loaded.generate(prompt(5), max_new_tokens=2)[0, 5:].tolist() == reference_steps(reference, prompt(5), 2)[0]
    assert load(llama, target="cpu").loaded_model().backend.built == []


def test_an_operand_that_leaves_its_buffer_is_an_error(planted, model, llama):
    planted(*block_with(model, lambda b, i, r, c: first(i, "mul")[0].__setitem__(1, 1)))
    with pytest.raises(errors.StepError, match="The block graph failed: an operand leaves its buffer"):
        load(llama, target="cpu").generate(prompt(5), max_new_tokens=1)


def mutate(program, rng):
    """Change one part of a program's JSON, mostly to something that still parses."""
    lists = [program]
    for calls in lists:
        lists += [part for part in calls if isinstance(part, list) and part]
    place = rng.choice(lists[1:])
    at = rng.randrange(len(place))
    old, other = place[at], rng.choice(rng.choice(lists))
    if rng.random() < 0.15:
        place[at : at + 1] = rng.choice([[], [old, old], [copy.deepcopy(other)]])
    elif isinstance(old, int | float):
        place[at] = rng.choice([0, 1, -1, old + 1, old - 1, old * 2, rng.randrange(80), 2**31 - 1, 2**63, 1e30, None])
    elif isinstance(old, str):
        place[at] = rng.choice(sorted(KERNELS) if old in KERNELS else ["tokens", "kept", "rows", "pages"])
    else:
        alike = [each for each in lists if isinstance(old, list) and len(each) == len(old)]
        place[at] = copy.deepcopy(rng.choice(alike or [other]))
    return json.loads(json.dumps(program))


@pytest.mark.filterwarnings("ignore:A step failed")
@pytest.mark.parametrize("rounds", [150, pytest.param(3000, marks=pytest.mark.full)])
def test_fuzzed_programs_run_or_fail_with_one_of_our_errors(rounds, planted, tmp_path):
    build_family(tmp_path / "model", "mixtral")
    settings = {"quantization": "int8", "capacity_factor": 1.0, "on_device_sampling": True, "sequence_length": 64}
    loaded, rng, outcomes = load(tmp_path / "model", target="cpu", **settings).loaded_model(), random.Random(0), set()
    graphs = loaded.plan.graphs()
    good = {repr(graph): write_program(trace_graph(graph).program) for graph in graphs}
    for _ in range(rounds):
        graph = rng.choice(graphs)
        data = good[repr(graph)]
        if rng.random() < 0.1:
            at = rng.randrange(len(data))
            data = data[:at] + rng.randbytes(rng.randrange(3)) + data[at + rng.randrange(3) :]
        else:
            program = json.loads(data)
            for _ in range(rng.choice([1, 1, 2])):
                program = mutate(program, rng)
            data = json.dumps(program).encode()
        planted(graph, data)
        loaded.backend.built.clear()
        loaded.backend.compile(SimpleNamespace(graphs=partial(list, [graph])))
        outcome = "traced again" if loaded.backend.built else "ran"
        if outcome == "ran":
            core = loaded.new_core()
            try:
                with core.owning([request := core.create(prompt(9)[0].tolist(), SamplingParams(max_tokens=2))]):
                    core.run([request])
            except (errors.StepError, errors.CompilationError):
                outcome = "failed"
            planted(graph, good[repr(graph)])
            loaded.backend.compile(SimpleNamespace(graphs=partial(list, [graph])))
        outcomes.add(outcome)
    assert outcomes == {"traced again", "ran", "failed"}
