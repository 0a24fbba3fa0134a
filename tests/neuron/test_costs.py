"""What the programs of published shapes ask of a core, against counts that are worked out here from those shapes."""

import json
from pathlib import Path

import pytest
import torch

from optimum_ext.backends.neuron.costs import costs_of
from optimum_ext.configs.target import CHIPS
from optimum_ext.plan.resolve import make_plan
from tests.neuron.outside import steps_of

DATA = Path(__file__).parents[1] / "data"


def count(model, name, **settings):
    steps = steps_of(make_plan(DATA / model, {"target": "trn2", **settings}, reads_weights=False))
    graph = steps.graph(next(program for program in steps.programs if program.name == name))
    return costs_of(graph, len(steps.weights) + len(steps.pools), 2 * CHIPS["trn2"].core_memory)


def test_a_prompt_through_128_experts_takes_few_nodes_and_little_more_than_its_own_arithmetic():
    costs = count("qwen3-30b-a3b", "context_encoding_1x512_over_512", tp_degree=8)
    experts, dense = 8 * 3 * 2048 * 768 // 8, 2048 * (4 + 2 + 4) * 128 + 2048 * 128  # a token's, in a layer on a rank
    needed = 2 * 512 * 48 * (experts + dense)
    assert (costs.nodes <= 15_000, needed < costs.flops <= 4 * needed) == (True, True), costs


@pytest.mark.full
def test_no_program_of_that_model_has_more_than_15000_nodes(cli):
    flags = ("--target", "trn2", "--tp_degree", 8, "--batch_size", 16, "--on_device_sampling")
    _, output, _ = cli("plan", "-m", DATA / "qwen3-30b-a3b", *flags, "--trace_programs", "--json")
    assert 5000 < max(graph["nodes"] for graph in json.loads(output)["graphs"]) <= 15_000


@pytest.mark.parametrize("quantization", [None, pytest.param("int8", marks=pytest.mark.full)])
def test_one_rows_decode_step_moves_little_more_than_its_weights_and_its_kv(quantization):
    settings = {"tp_degree": 4, "batch_size": 16, "sequence_length": 8192, "vocab_parallel": True}
    costs = count("llama-3.1-8b", "token_generation_1x1_over_8192", quantization=quantization, **settings)
    weights = (32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336) + 128_256 * 4096) // 4 * (1 if quantization else 2)
    needed = weights + 32 * 2 * 2 * 8192 * 128 * 2
    assert needed <= costs.bytes <= (1.2 if quantization is None else 2) * needed


@pytest.mark.full
def test_a_prompts_products_are_in_16_bits_and_skip_most_keys_after_each_query():
    costs = count("llama-3.1-8b", "context_encoding_1x1024_over_1024", tp_degree=4)
    attention_weights, mlp = 4096 * (2 * 4096 + 2 * 1024) // 4, 3 * 4096 * 14336 // 4
    dense = 2 * 1024 * (32 * attention_weights + 31 * mlp) + 2 * (mlp + 128_256 * 4096)  # the last MLP takes one token
    square = 32 * 4 * 8 * 128 * 1024**2
    assert (costs.float32_flops < 0.05 * costs.flops, costs.flops - dense) == (True, square * 5 // 8)


def test_an_intermediate_counts_only_if_the_core_cant_hold_it():
    from optimum_ext.backends.neuron.joining import Joiner
    from optimum_ext.ops.graph import Operand

    joiner = Joiner()
    weight, x = (
        joiner.input("weight", Operand((10, 20), torch.bfloat16)),
        joiner.input("x", Operand((3, 20), torch.float32)),
    )
    graph = joiner.finish(joiner.apply(lambda weight, x: [x @ weight.float().T], weight, x))
    assert costs_of(graph, 1, 800)[1:] == (1200, 1200, 400)
    assert costs_of(graph, 1, 799).bytes == 400 + 2 * 800


def test_plan_bounds_the_speed_by_the_traced_programs_too(cli, llama):
    flags = ("-m", llama, "--batch_size", 2, "--sequence_length", 16, "--prefill_chunk_size", 8, "--trace_programs")
    report = json.loads(cli("plan", *flags, "--target", "trn2", "--prompt_tokens", 12, "--json")[1])
    seconds = {(each["name"], each["rows"], each["positions"]): each["seconds"] for each in report["graphs"]}
    assert report["traced_bound"] == {
        "prompt_tokens": 12,
        "first_token_seconds": seconds["context_encoding", 1, 8] + seconds["chunk", 1, 16],
        "seconds_between_tokens": seconds["token_generation", 1, 16],
        "tokens_per_second": 2 / seconds["token_generation", 2, 16],
    }
    assert report["traced_bound"]["seconds_between_tokens"] >= report["bound"]["seconds_between_tokens"]
    code, _, error = cli("plan", *flags, "--target", "cpu")
    assert (code, "trace_programs counts the work of Neuron's programs" in error) == (2, True)
