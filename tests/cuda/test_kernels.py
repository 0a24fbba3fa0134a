"""Each Triton kernel against its op's portable form, which runs on the host in float32."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from optimum_ext import SamplingParams, ops
from optimum_ext.backends.cuda import fallback
from optimum_ext.backends.cuda.fallback import VerifiedKernel
from optimum_ext.backends.cuda.forms import VERIFIED
from optimum_ext.backends.cuda.kernels import linear
from optimum_ext.backends.cuda.kernels.attention import Tiles
from optimum_ext.backends.cuda.kernels.sampling import sample as sample_on_gpu
from optimum_ext.engine.executor import SamplingState
from optimum_ext.ops import quantized
from optimum_ext.ops.sampling import SamplingTensors
from optimum_ext.quantization.scheme import Scheme
from optimum_ext.runner.sampling import sample
from tests.backends.kernels import ints, random
from tests.backends.test_quantized_kv import stale_pool
from tests.cuda import cases
from tests.sampling import draw_on_device

SHARES = {torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def assert_as_portable(device, op, arguments, tiles=None, share=None):
    """The check at first use must pass too."""
    checked, inputs = VERIFIED[op], cases.on(device, arguments)
    tiles = tiles or checked.kernel.choose(*inputs)
    actual, expected = (
        checked.kernel.run(tiles, *inputs).cpu(),
        checked.portable(arguments[0].float(), *arguments[1:]),
    )
    assert actual.dtype == arguments[0].dtype
    most = (share or SHARES[actual.dtype]) * expected[expected > -1e20].abs().max().item()
    torch.testing.assert_close(actual.float(), expected, atol=most, rtol=1e-6)
    assert checked.verify(tiles, *inputs)
    return tiles


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": 9, "alibi": True, "heads": (3, 3), "page": 1, "softcap": 1.5, "sinks": True},
        {"chunk": 16, "heads": (5, 1), "size": 80, "page": 32},
        {"pool": torch.int8, "window": 70, "size": 64, "page": 16},
    ],
    ids=["plain", "window and ALiBi", "chunks", "int8"],
)
@pytest.mark.parametrize(
    ("rows", "stride"),
    [([(0, 75), (130, 1), (20, 50), (0, 1)], 0), ([(3, 1), (200, 1), (0, 0)], 1), ([(40, 3), (7, 1), (0, 0)], 3)],
    ids=["prompts", "decode", "drafts"],
)
def test_attention(device, dtype, options, rows, stride):
    assert_as_portable(device, ops.paged_attention, cases.attention(rows, dtype, stride=stride, **options))


@pytest.mark.parametrize("options", [{"sinks": True}, {"window": 520, "alibi": True}, {"pool": torch.int8}], ids=str)
def test_a_long_decode_is_split_over_positions(device, dtype, options):
    arguments = cases.attention([(1100, 1), (5, 1), (0, 0)], dtype, stride=1, heads=(4, 1), page=32, **options)
    assert assert_as_portable(device, ops.paged_attention, arguments).splits > 1


@pytest.mark.parametrize("options", [{"reach": 5}, {"window": 9, "heads": (6, 2), "size": 32}], ids=str)
def test_an_encoders_attention(device, dtype, options):
    assert_as_portable(device, ops.bidirectional_attention, cases.both_ways([75, 1, 20], dtype, **options))


@pytest.mark.parametrize("window", [0, 9])
def test_attention_that_looks_ahead(device, dtype, window):
    ahead = ints([0] * 5 + [*range(69, -1, -1), 0, 2, 1, 0])
    arguments = cases.attention([(3, 75), (30, 1), (0, 3)], dtype, window=window)
    assert_as_portable(device, ops.lookahead_attention, (*arguments, ahead))


def test_attention_finds_each_of_many_rows(device):
    rows = [(index % 5, 1 + index % 3) for index in range(135)]
    assert_as_portable(device, ops.paged_attention, cases.attention(rows, torch.float32, heads=(2, 1)))


@pytest.mark.parametrize(("rank", "splits"), [(0, 1), (2, 4)])
def test_attention_over_one_ranks_positions(device, rank, splits):
    queries, kv, offset, length, start, *rest = cases.attention(
        [(0, 2), (60, 4), (0, 0)], torch.float32, stride=4, window=50, alibi=True
    )
    arguments = queries, kv, offset, length, start * 3, *rest[:-1], ints([rank] * 8), 3
    assert_as_portable(device, ops.partial_attention, arguments, Tiles(16, 16, splits, 4))


@pytest.mark.parametrize("size", [7, 64])
@pytest.mark.parametrize(
    ("op", "pool"),
    [
        (ops.write_kv, torch.float32),
        (ops.write_kv, torch.float16),
        (ops.write_kv, torch.bfloat16),
        (ops.write_kv, torch.int8),
        (ops.write_scaled_kv, torch.int8),
    ],
    ids=["float32", "float16", "bfloat16", "int8", "static scales"],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, in the interpreter
def test_writing_kv_gives_the_same_bytes(device, op, pool, size):
    vectors = random(9, 3, size) * torch.logspace(-6, 4, 9)[:, None, None]
    vectors[0, 0], vectors[1, 1, 2], vectors[2, 0, 0] = 0, torch.nan, torch.inf
    vectors[3, 2, :3] = torch.tensor([0.5, 1.5, -2.5])
    arguments = stale_pool(4, 3, 5, size, pool)[0], vectors, ints([19, 0, 4, 5, 6, 12, 3, 15, 9])
    inputs = cases.on(device, arguments)
    VERIFIED[op].kernel.run(None, *inputs)
    op(*arguments)
    torch.testing.assert_close(inputs[0].cpu(), arguments[0], atol=0, rtol=0, equal_nan=True)
    assert VERIFIED[op].verify(None, *inputs)


@pytest.mark.parametrize("scheme", cases.SCHEMES)
@pytest.mark.parametrize(
    ("rows", "columns", "depth", "is_gated"), [(1, 21, 577, True), (7, 40, 192, False), (131, 70, 75, True)]
)
def test_quantized_linear_layers(device, dtype, scheme, rows, columns, depth, is_gated):
    assert_as_portable(device, *cases.linear(cases.SCHEMES[scheme], dtype, rows, columns, depth, is_gated))


@pytest.mark.cuda
@pytest.mark.parametrize("is_gated", [False, True])
def test_many_rows_are_multiplied_in_fp8_where_the_gpu_has_it(is_gated):
    op, arguments = cases.linear(Scheme("fp8", 256), torch.bfloat16, 100, 96, 256, is_gated)
    tiles = assert_as_portable("cuda", op, arguments, share=0.08)
    assert isinstance(tiles, str) == (torch.cuda.get_device_capability() >= (8, 9))


def test_a_failed_fp8_product_is_named_and_gives_way_to_the_triton_kernel(device, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")

    monkeypatch.setattr(torch, "_scaled_mm", refuse)
    op, arguments = cases.linear(Scheme("fp8", 32), torch.float32, 70, 16, 32, False)
    portable_rows, kernel = [], replace(linear.LINEAR, choose=lambda *_: "torch's fp8 product")

    def portable(x, *others):
        portable_rows.append(len(x))
        return VERIFIED[op].portable(x, *others)

    with pytest.warns(UserWarning, match=r"NOT_SUPPORTED\) in float32, through torch's fp8 product. The Triton kernel"):
        actual = VerifiedKernel("linear_codes", kernel, portable)(*cases.on(device, arguments))
    torch.testing.assert_close(actual.cpu(), op(*arguments), atol=1e-4, rtol=0)
    assert 70 not in portable_rows


@pytest.mark.parametrize("scheme", ["plain", "int4", "fp8 in blocks"])
@pytest.mark.parametrize(
    ("tokens", "count", "top_k", "scales_input"), [(1, 4, 2, 0), (2, 9, 1, 1), (9, 5, 3, 1), (70, 3, 2, 0)]
)
def test_experts(device, dtype, scheme, tokens, count, top_k, scales_input):
    op, arguments = cases.experts(cases.SCHEMES.get(scheme), dtype, tokens, count, top_k, 41, 20, scales_input)
    assert_as_portable(device, op, arguments)


def test_an_expert_with_no_tokens_is_not_read(device):
    op, (x, gates, *rest) = cases.experts(None, torch.float32, 12, 4, 2, 16, 8)
    gates[:, 3] = 0
    for stack in rest[:3]:
        stack[3] = torch.nan
    assert_as_portable(device, op, (x, gates, *rest))


def test_packed_rows_are_admitted_as_each_is_alone(device):
    lengths, capacities, chosen = [7, 1, 12], [2, 1, 3], (random(20, 4) > 0).float()
    arguments = cases.on(device, (chosen, ints([0, 7, 8]), ints(lengths), ints(capacities), ints([0] * 3)))
    kept = fallback.admit_packed(*arguments).cpu()
    for row, (gates, ours) in enumerate(zip(chosen.split(lengths), kept.split(lengths), strict=True)):
        expected = ops.admit(gates, ints([0]), ints([len(gates)]), ints([capacities[row]]), dropped := ints([0]))
        assert (ours.tolist(), arguments[-1][row].item()) == (expected.tolist(), dropped.item())


@pytest.mark.parametrize("vocabulary", [5, 600, pytest.param(9001, marks=pytest.mark.full)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_device_draws_the_hosts_tokens_with_any_settings(device, vocabulary):
    settings = [
        {"temperature": 0, "logprobs": 3},
        {"temperature": 0, "repetition_penalty": 1.7, "presence_penalty": 0.5, "frequency_penalty": 1.5},
        {"temperature": 0, "logit_bias": {1: 30.0}, "min_tokens": 99},
        {"temperature": 1.3, "logprobs": 0},
        {"temperature": 2, "top_k": 3},
        {"temperature": 5, "top_k": 8500, "min_p": 0.2},
        {"temperature": 2, "top_p": 0.7},
        {"temperature": 3, "top_k": 40, "top_p": 0.5, "repetition_penalty": 0.8},
        {"temperature": 0.01, "top_p": 1e-6},
    ] * (1 if device == "cpu" else 30)
    logits = list((3 * random(len(settings), vocabulary)).numpy())  # many of which tie
    logits[-1][2] = np.nan
    draws = []
    for seed, (row_logits, options) in enumerate(zip(logits, settings, strict=True)):
        best = np.argsort(-row_logits)[[0, 1, 0, 2, 1, 1]].tolist()
        draws.append(SamplingState(SamplingParams(**options), best, 2, seed, eos=[1]))

    def op(*arguments):
        scores, *inputs, most = cases.on(device, arguments)
        assert VERIFIED[ops.sample_tokens].verify(None, scores, most)
        return sample_on_gpu(scores, SamplingTensors(*inputs), most, vocabulary).cpu()

    for ours, row_logits, each in zip(draw_on_device(op, logits, draws, None, 4), logits, draws, strict=True):
        theirs = sample(row_logits[None], each)
        assert (ours.tokens, ours.error is None) == (
            tuple(theirs.tokens) if theirs.error else theirs.tokens,
            theirs.error is None,
        )
        for actual, expected in zip(ours.logprobs, theirs.logprobs, strict=True):
            assert actual == pytest.approx(expected, abs=1e-4)


def test_a_failure_in_a_second_dtype_is_reported_too(device):
    sound = VERIFIED[quantized.linear_codes]
    spoiled = VerifiedKernel(sound.name, broken(sound.kernel), sound.portable)
    for name in ("float32", "float16"):
        _, arguments = cases.linear(cases.SCHEMES["int4"], getattr(torch, name), 3, 20, 40, False)
        with pytest.warns(UserWarning, match=f"in {name}. Its portable form.*require_compiled"):
            spoiled(*cases.on(device, arguments))


def wrong(kernel):
    return replace(kernel, run=lambda *arguments: kernel.run(*arguments).roll(1, 1))


def broken(kernel):
    def run(*_):
        raise RuntimeError("at 3:4\nout of resource: shared memory")

    return replace(kernel, run=run)


@pytest.mark.parametrize(("spoil", "message"), [(wrong, "gave a wrong result"), (broken, r"failed \(out of resource")])
@pytest.mark.parametrize("op", [ops.paged_attention, quantized.linear_codes, ops.routed_experts], ids=str)
def test_a_kernel_that_fails_its_check_gives_way_with_one_warning(device, op, spoil, message):
    arguments = {
        ops.paged_attention: cases.attention([(0, 5), (9, 1)], torch.float32),
        quantized.linear_codes: cases.linear(cases.SCHEMES["int4"], torch.float32, 3, 20, 40, False)[1],
        ops.routed_experts: cases.experts(None, torch.float32, 3, 4, 2, 16, 8)[1],
    }[op]
    sound, inputs = VERIFIED[op], cases.on(device, arguments)
    spoiled = VerifiedKernel(sound.name, spoil(sound.kernel), sound.portable)
    with pytest.warns(UserWarning, match=f"kernel for {sound.name} {message}.*portable form") as caught:
        results = [spoiled(*inputs), spoiled(*inputs)]
    assert len(caught) == 1
    torch.testing.assert_close(results, [sound(*inputs)] * 2, atol=1e-4, rtol=0)
