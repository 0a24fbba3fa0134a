"""Neuron's forms of the ops against definitions that are written out here, token by token."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from optimum_ext import ops
from optimum_ext.backends.neuron import attention
from optimum_ext.backends.neuron.experts import Experts
from optimum_ext.backends.neuron.products import product
from optimum_ext.ops.experts import Activation
from optimum_ext.ops.library import substituting
from optimum_ext.quantization.matrix import dequantize, quantize
from optimum_ext.quantization.scheme import Scheme

PAGE, KV_HEADS, HEADS, SIZE = 4, 2, 4, 6


@settings(max_examples=60)
@given(st.data())
def test_attention_over_old_pages_and_new_tokens_is_attention_over_the_sequence(data):
    stride, ranks = data.draw(st.sampled_from([1, 3, 11])), data.draw(st.sampled_from([1, 2]))
    window, chunk = data.draw(st.sampled_from([(0, 0), (1, 0), (5, 0), (0, 6), (9, 7)]))
    is_fresh, width = data.draw(st.booleans()), 8
    lengths = data.draw(st.lists(st.integers(0, stride), min_size=1, max_size=3))
    starts = [0 if is_fresh or not length else data.draw(st.integers(0, width * PAGE - length)) for length in lengths]
    torch.manual_seed(0)
    rows, slopes = len(lengths), torch.rand(HEADS)
    queries, whole = torch.randn(rows, stride, HEADS, SIZE), torch.randn(2, rows, width * PAGE + stride, KV_HEADS, SIZE)
    table = (1 + torch.randperm(rows * width)).view(rows, width).int()
    new = torch.stack([whole[:, row, start : start + stride] for row, start in enumerate(starts)], 1).flatten(1, 2)

    def attend(rank):
        """Every slot that isn't the row's, or that has left its window, holds NaN."""
        caches = list(torch.full((2, 1 + rows * width, KV_HEADS, PAGE // ranks, SIZE), torch.nan))
        for row, start in enumerate(starts):
            for at in range(max(start - window + 1, 0) if window else 0, start):
                for cache, vectors in zip(caches, whole, strict=True):
                    if at % ranks == rank:
                        cache[table[row, at // PAGE], :, at % PAGE // ranks] = vectors[row, at]
        bodies = {attention.newest: lambda cache, _: new[int(cache is caches[1])]}
        sizes = [torch.tensor(each, dtype=torch.int32) for each in (lengths, lengths, starts)]
        form = attention.Attention(torch.float32, is_fresh)
        arguments = queries.flatten(0, 1), *caches, *sizes, table, slopes, 0.5, window, chunk, 3.0
        if ranks == 1:
            return substituting(bodies, form.paged, *arguments, None).view(rows, stride, HEADS, -1)
        group = torch.tensor([rank], dtype=torch.int32)
        return substituting(bodies, form.partial, *arguments, group, ranks).view(rows, stride, HEADS, -1)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "_LEAST_BLOCK", 2)
        parts = torch.stack([attend(rank) for rank in range(ranks)])
    found = parts[0] if ranks == 1 else (parts[..., :-1] * parts[..., -1:].softmax(0)).sum(0)
    assert found.isfinite().all()
    for row, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        for at in range(start, start + length):
            first = max(at - window + 1 if window else 0, at - at % chunk if chunk else 0, 0)
            keys, values = whole[:, row, first : at + 1].repeat_interleave(HEADS // KV_HEADS, 2)
            scores = 3 * ((keys * queries[row, at - start]).sum(-1) * 0.5 / 3).tanh()
            weights = (scores - slopes * torch.arange(at - first, -1, -1)[:, None]).softmax(0)
            torch.testing.assert_close(found[row, at - start], (weights[:, :, None] * values).sum(0))


@pytest.mark.parametrize("routing", ["even", "all alike", "some dropped", "one is NaN"])
@pytest.mark.parametrize("scales_input", [False, True])
@pytest.mark.parametrize("tokens", [1, 3, 20, 200, 700])
def test_each_way_to_run_experts_gives_every_token_its_own(tokens, scales_input, routing):
    torch.manual_seed(0)
    count, top_k, hidden, width = 12, 2, 10, 7
    gate, up, down = (
        torch.randn(count, width, hidden),
        torch.randn(count, width, hidden),
        torch.randn(count, hidden, width),
    )
    biases, x = torch.randn(2, count, width), torch.randn(tokens, hidden)
    order = torch.rand(1 if routing == "all alike" else tokens, count).argsort(1)
    gates = torch.rand(tokens, count) * (order < top_k)
    if routing == "some dropped":
        gates *= torch.rand_like(gates) < 0.5
    if routing == "one is NaN":
        gates[0] = x[0] = torch.nan
    expected = torch.zeros_like(x)
    for expert, weights in enumerate(gates.T[:, :, None]):
        rows = x * weights if scales_input else x
        inner = functional.silu(rows @ gate[expert].T + biases[0, expert]) * (rows @ up[expert].T + biases[1, expert])
        expected += inner @ down[expert].T * (weights != 0 if scales_input else weights)
    experts = Experts([gate, up, down], Activation(gate_bias=biases[0], up_bias=biases[1]), top_k, scales_input)
    torch.testing.assert_close(experts(x, gates, None, 1.0), expected, atol=1e-4, rtol=1e-4, equal_nan=True)


def test_experts_under_a_capacity_factor_have_room_for_all_that_is_admitted():
    torch.manual_seed(0)
    rows, stride, count, share = 2, 50, 6, 0.3
    stacks, x = list(torch.randn(3, count, 8, 8)), torch.randn(rows * stride, 8)
    capacity, length = torch.full((rows,), math.ceil(stride * share)), torch.full((rows,), stride)
    chosen = (torch.rand(rows * stride, count).argsort(1) < 2).float()
    gates = torch.rand_like(chosen) * ops.admit(chosen, length, length, capacity, torch.zeros(rows, dtype=torch.int32))
    each = (functional.silu(x @ stacks[0].mT) * (x @ stacks[1].mT)) @ stacks[2].mT
    found = Experts(stacks, Activation(), 2, False)(x, gates, capacity, share)
    torch.testing.assert_close(found, (each * gates.T[:, :, None]).sum(0), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 6e-3), (torch.float16, 1e-3)])
@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize(
    "scheme",
    [Scheme("int8", 32), Scheme("int8", 101, True), Scheme("int4", 32, True), Scheme("fp8", 101), Scheme("mxfp4", 32)],
    ids=str,
)
def test_a_quantized_product_is_the_product_with_the_dequantized_matrix(scheme, rows, dtype, tolerance):
    torch.manual_seed(0)
    matrix, x = quantize(torch.randn(24, 101) / 10, scheme), 300 * torch.randn(rows, 101)
    expected = x.double() @ dequantize(matrix).double().T
    found = product(x[None], type(matrix)(**vars(matrix) | {"dtype": dtype})[None])[0]
    assert (found - expected).norm() <= tolerance * expected.norm()
