"""Each tuned kernel against its portable form, on ragged sizes, for each instruction set that this CPU runs."""

from functools import partial

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef

from optimum_ext import errors, ops
from optimum_ext.backends.cpu.collectives import kernel_group
from optimum_ext.backends.cpu.packing import packed_operand
from optimum_ext.ops.experts import CLIPPED_SWIGLU, GELU_TANH, SQUARED_RELU, Activation
from optimum_ext.ops.graph import Operand
from optimum_ext.ops.sampling import noise_width
from tests.backends.kernels import (
    SWIGLU,
    attention_by_definition,
    both_ways_by_definition,
    experts_by_definition,
    first_seen,
    ints,
    random,
    write_both,
)
from tests.threads import on_ranks

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def packed(kernels, weight):
    result = torch.full(
        packed_operand(Operand(weight.shape, weight.dtype, True), kernels.lanes).sizes, torch.nan, dtype=weight.dtype
    )
    kernels.pack(weight, result)
    return result


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=40)
@given(
    rows=st.integers(1, 7) | st.integers(1, 130),
    columns=st.integers(1, 150),
    depth=st.integers(1, 130),
    pack=st.booleans(),
)
def test_linear_layers_equal_their_portable_forms(kernels, dtype, rows, columns, depth, pack):
    x, bias = random(rows, depth), random(columns, dtype=dtype)
    gate, up = random(2, columns, depth, dtype=dtype)
    own_gate, own_up = packed(kernels, gate) if pack else gate, packed(kernels, up)
    close = {"atol": 2e-4, "rtol": 2e-4}
    for shift in (bias, None):
        expected = ops.linear(x, gate.float(), shift, columns)
        torch.testing.assert_close(kernels.call(ops.linear, x, own_gate, shift, columns), expected, **close)
    expected = ops.swiglu(x, gate.float(), up.float(), columns)
    torch.testing.assert_close(kernels.call(ops.swiglu, x, own_gate, own_up, columns), expected, **close)
    tokens = ints([columns - 1, 0, columns // 2])
    assert torch.equal(kernels.call(ops.embed, tokens, own_gate, columns, depth), gate[tokens].float())


@pytest.mark.usefixtures("threads")
def test_more_rows_than_fit_the_cache_are_cut_into_blocks(kernels):
    x, weight = random(500, 1500), random(70, 1500, dtype=torch.bfloat16)
    result = kernels.call(ops.linear, x, packed(kernels, weight), None, 70)
    torch.testing.assert_close(result, x @ weight.float().T, atol=1e-3, rtol=1e-4)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=20)
@given(
    adapters=st.lists(st.integers(0, 3), min_size=1, max_size=23),
    widths=st.lists(st.integers(1, 40), min_size=1, max_size=4),
    depth=st.integers(1, 70),
    most=st.integers(1, 9),
)
def test_each_token_gets_its_own_adapters_term(kernels, dtype, adapters, widths, depth, most):
    x, product, parts = random(len(adapters), depth), random(len(adapters), sum(widths)), len(widths)
    down, up = random(3, parts * most, depth, dtype=dtype), random(3, most, sum(widths), dtype=dtype)
    ranks, expected = (
        ints([[(5 * slot + 2 * part + 1) % (most + 1) for part in range(parts)] for slot in range(3)]),
        product.clone(),
    )
    for token, slot in ((token, slot - 1) for token, slot in enumerate(adapters) if slot):
        pieces = zip(
            expected[token].split(widths), down[slot].split(most), up[slot].split(widths, 1), ranks[slot], strict=True
        )
        for result, a, b, rank in pieces:
            result += x[token] @ a[:rank].float().T @ b[:rank].float()
    edges = [sum(widths[:count]) for count in (1, 2, 3)]
    ours = kernels.call(ops.add_lora, product, x, ints(adapters), down, up, ranks, *edges)
    torch.testing.assert_close(ours, expected, atol=2e-4, rtol=2e-4)


def test_a_result_is_freed_with_its_last_reference(kernels):
    storage = StorageWeakRef(kernels.call(ops.linear, random(2, 4), random(3, 4), None, 3).untyped_storage())
    assert storage.expired()


def test_every_float16_value_widens_exactly(kernels):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)[:, None]
    result = kernels.call(ops.linear, torch.ones(1, 1), values, None, len(values))
    torch.testing.assert_close(result[0], values[:, 0].float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=40)
@given(
    rows=st.lists(st.tuples(st.integers(0, 150), st.sampled_from([1, 1, 2, 7, 33, 90])), min_size=1, max_size=3),
    kv_heads=st.integers(1, 2),
    group=st.integers(1, 7),
    size=st.sampled_from([2, 12, 40, 64, 72]),
    page_size=st.sampled_from([1, 5, 32]),
    window=st.sampled_from([0, 0, 1, 9, 70]),
    chunk=st.sampled_from([0, 0, 11, 64]),
    alibi=st.booleans(),
    softcap=st.sampled_from([0.0, 0.0, 1.5]),
    has_sinks=st.booleans(),
)
@example(
    rows=[(1100, 1)],
    kv_heads=1,
    group=2,
    size=12,
    page_size=32,
    window=0,
    chunk=0,
    alibi=False,
    softcap=0.0,
    has_sinks=True,
)
def test_attention_follows_its_definition_among_stale_nan_and_skips_pages_out_of_reach(
    kernels, dtype, rows, kv_heads, group, size, page_size, window, chunk, alibi, softcap, has_sinks
):
    stride, width = max(length for _, length in rows), max(-(-sum(row) // page_size) for row in rows)
    order = torch.randperm(len(rows) * width, generator=torch.Generator().manual_seed(0))
    table = (order.view(len(rows), width) + 1).int()
    tuned, portable = torch.full((2, 2, table.numel() + 1, kv_heads, page_size, size), torch.nan, dtype=dtype)
    queries = random(len(rows) * stride, kv_heads * group, size)
    slopes = 0.5 ** torch.arange(1.0, kv_heads * group + 1) if alibi else None
    scoring = window, chunk, softcap, 4 + 3 * random(kv_heads * group) if has_sinks else None
    expected = torch.zeros(len(queries), kv_heads * group * size)
    for row, (start, length) in enumerate(rows):
        keys, values = random(2, start + length, kv_heads, size)
        positions = torch.arange(start + length, dtype=torch.int32)
        slots = table[row, positions // page_size] * page_size + positions % page_size
        write_both(partial(kernels.call, ops.write_kv), tuned, keys, values, slots)
        write_both(ops.write_kv, portable, keys, values, slots)
        span = slice(row * stride, row * stride + length)
        expected[span] = attention_by_definition(queries[span], keys.to(dtype), values.to(dtype), slopes, *scoring)
        table[row, : first_seen(start, window, chunk) // page_size] = 2**30  # reading one of these is an error
    torch.testing.assert_close(tuned, portable, atol=0, rtol=0, equal_nan=True)

    starts, lengths = zip(*rows, strict=True)
    layout = (ints(range(0, len(queries), stride)), ints(lengths), ints(starts), table, slopes, 0.3, *scoring)
    torch.testing.assert_close(ops.paged_attention(queries, *portable, *layout), expected, atol=2e-5, rtol=0)
    rounding = 2**-8 * 4 if dtype == torch.bfloat16 else 2e-5  # of a softmax weight, times the largest value
    torch.testing.assert_close(
        kernels.call(ops.paged_attention, queries, *tuned, *layout), expected, atol=rounding, rtol=0
    )


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("precision", [0, 1])
@settings(max_examples=25)
@given(
    lengths=st.lists(st.sampled_from([0, 1, 2, 7, 16, 33, 90, 210]), min_size=1, max_size=3).filter(any),
    heads=st.sampled_from([(1, 1), (3, 3), (6, 2)]),
    size=st.sampled_from([2, 12, 32, 72]),
    window=st.sampled_from([0, 0, 1, 9, 70]),
    reach=st.sampled_from([0, 3, 128]),
)
def test_an_encoders_attention_follows_its_definition_among_nan_padding(
    kernels, precision, lengths, heads, size, window, reach
):
    (heads, kv_heads), stride = heads, max(lengths)
    qkv = random(len(lengths), stride, (heads + 2 * kv_heads) * size)
    bias = random(heads, 2 * reach + 1) if reach and heads == kv_heads else None
    expected = torch.zeros(len(lengths), stride, heads * size)
    for row, length in enumerate(lengths):
        qkv[row, length:] = torch.nan
        if length:
            expected[row, :length] = both_ways_by_definition(qkv[row, :length], heads, size, window, bias)
    qkv, expected = qkv.flatten(0, 1), expected.flatten(0, 1)
    arguments = qkv, ints(range(0, len(qkv), stride)), ints(lengths), bias, heads, size, 0.3, window
    torch.testing.assert_close(ops.bidirectional_attention(*arguments, 0), expected, atol=2e-5, rtol=0)
    actual = kernels.call(ops.bidirectional_attention, *arguments, precision)
    torch.testing.assert_close(actual, expected, atol=2**-8 * 4 if precision else 2e-5, rtol=0)


@pytest.mark.usefixtures("threads")
@settings(max_examples=20)
@given(start=st.integers(0, 70), runs=st.lists(st.integers(1, 70), min_size=1, max_size=4), group=st.integers(1, 3))
def test_an_images_tokens_see_the_rest_of_their_image(kernels, start, runs, group):
    ahead, end = ints([left for run in runs for left in reversed(range(run))]), start + sum(runs)
    queries, (keys, values) = random(len(ahead), group, 12), random(2, end, 1, 12)
    pools, table = torch.full((2, end // 5 + 2, 1, 5, 12), torch.nan), ints([range(1, end // 5 + 2)])
    write_both(ops.write_kv, pools, keys, values, ints(range(5, end + 5)))
    seen = [start + index + 1 + later for index, later in enumerate(ahead.tolist())]
    expected = torch.cat(
        [
            attention_by_definition(one[None], keys[:n], values[:n], None, 0, 0)
            for one, n in zip(queries, seen, strict=True)
        ]
    )
    arguments = queries, *pools, ints([0]), ints([len(ahead)]), ints([start]), table, None, 0.3, 0, 0, 0.0, None, ahead
    for actual in (ops.lookahead_attention(*arguments), kernels.call(ops.lookahead_attention, *arguments)):
        torch.testing.assert_close(actual, expected, atol=2e-5, rtol=0)


def assert_experts_follow_their_definition(kernels, dtype, gates, hidden, width, pack, scales_input):
    count, top_k = gates.shape[1], max(1, int((gates != 0).sum(1).max()))
    x, down = random(len(gates), hidden), random(count, hidden, width) / 8
    gate, up = random(2, count, width, hidden) / 8
    expected = experts_by_definition(x, gates, gate, up, down, scales_input)
    for weight in (gate, up, down):
        weight[gates.sum(0) == 0] = torch.nan  # an expert that nobody chose is not read, or not used
    rest = (width, top_k, scales_input, None, 1.0, *SWIGLU)
    largest = expected.abs().max().item()
    portable = ops.routed_experts(x, gates, gate, up, down, *rest)
    torch.testing.assert_close(portable, expected, atol=1e-5 * largest, rtol=0)
    stacks = [weight.to(dtype) for weight in (gate, up, down)]
    stacks = [torch.stack([packed(kernels, each) for each in stack]) if pack else stack for stack in stacks]
    rounding = 2**-7 if dtype == torch.bfloat16 else 1e-4  # of the inner activations, where the CPU multiplies those
    tuned = kernels.call(ops.routed_experts, x, gates, *stacks, *rest)
    torch.testing.assert_close(tuned, expected, atol=rounding * largest, rtol=0)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=30)
@given(
    tokens=st.sampled_from([1, 1, 2, 13, 70]),
    count=st.integers(1, 9),
    hidden=st.integers(8, 130),
    width=st.integers(8, 100),
    pack=st.booleans(),
    scales_input=st.integers(0, 1),
)
def test_experts_follow_their_definition(kernels, dtype, tokens, count, hidden, width, pack, scales_input):
    gates = (random(tokens, count) - 0.2).clamp(min=0)
    assert_experts_follow_their_definition(kernels, dtype, gates, hidden, width, pack, scales_input)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("kind", [GELU_TANH, SQUARED_RELU, CLIPPED_SWIGLU])
@pytest.mark.parametrize("tokens", [1, 2, 40])
def test_experts_take_other_activations_biases_no_up_matrix_and_negative_gates(kernels, kind, tokens):
    x, gates, (gate, up), down = random(tokens, 50), random(tokens, 7), random(2, 7, 77, 50) / 4, random(7, 50, 77) / 8
    gates, up = gates * (gates.abs() >= gates.abs().topk(2).values[:, 1:]), None if kind == SQUARED_RELU else up
    activation = Activation(kind, 1.7, 1.5, *(random(2, 7, 77) if kind == CLIPPED_SWIGLU else ()))
    expected = experts_by_definition(x, gates, gate, up, down, 0, activation)
    for op in (ops.routed_experts, partial(kernels.call, ops.routed_experts)):
        actual = op(x, gates, gate, up, down, 77, int((gates != 0).sum(1).max()), 0, None, 1.0, *activation)
        torch.testing.assert_close(actual, expected, atol=1e-4 * expected.abs().max().item(), rtol=0)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=20)
@given(
    rows=st.sampled_from([1, 2, 13, 300]), heads=st.integers(1, 5), width=st.integers(1, 70), depth=st.integers(1, 70)
)
def test_each_head_is_multiplied_by_its_own_rows(kernels, dtype, rows, heads, width, depth):
    x, weight = random(rows, heads * depth), random(heads * width, depth)
    expected = x @ torch.block_diag(*weight.split(width)).T
    torch.testing.assert_close(ops.linear_by_head(x, weight, heads, heads * width), expected, atol=2e-4, rtol=0)
    for operand in (weight.to(dtype), packed(kernels, weight.to(dtype))):
        actual = kernels.call(ops.linear_by_head, x, operand, heads, heads * width)
        torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@pytest.mark.usefixtures("threads")
def test_an_expert_with_more_tokens_than_fit_the_cache_takes_them_in_groups(kernels):
    gates = torch.tensor([[0.5, 0.0, 0.25]] * 300)
    assert_experts_follow_their_definition(kernels, torch.bfloat16, gates, 1500, 40, pack=True, scales_input=0)


@settings(max_examples=30)
@given(rows=st.lists(st.tuples(st.integers(0, 300), st.integers(0, 200)), min_size=1, max_size=3))
def test_an_expert_admits_each_rows_first_tokens(kernels, rows):
    stride = 1 + max(length for length, _ in rows)
    chosen = (random(len(rows) * stride, 5) > 0).float()
    expected, dropped = torch.zeros_like(chosen), []
    for row, (length, capacity) in enumerate(rows):
        span = slice(row * stride, row * stride + length)
        expected[span] = chosen[span] * (chosen[span].cumsum(0) <= capacity)
        dropped.append(7 + int((chosen - expected)[span].sum()))
    layout = (ints(range(0, len(chosen), stride)), *map(ints, zip(*rows, strict=True)))
    for admit in (ops.admit, partial(kernels.call, ops.admit)):
        counts = ints([7] * len(rows))
        assert torch.equal(admit(chosen, *layout, counts), expected)
        assert counts.tolist() == dropped


def experts(**changes):
    arguments = {"x": random(2, 4), "gates": torch.ones(2, 3), "gate": random(3, 5, 4), "up": random(3, 5, 4)}
    arguments |= {"down": random(3, 4, 5), "width": 5, "top_k": 3, "scales_input": 0, "capacity": None, "share": 1.0}
    return ops.routed_experts, *(arguments | SWIGLU._asdict() | changes).values()


def attention(**changes):
    arguments = {"queries": random(2, 2, 8), "key_cache": random(3, 1, 4, 8), "value_cache": random(3, 1, 4, 8)}
    arguments |= {"offset": ints([0]), "length": ints([2])}
    arguments |= {"start": ints([3]), "page_table": ints([[1, 2]]), "slopes": None}
    arguments |= {"scale": 1.0, "window": 0, "chunk": 0, "softcap": 0.0, "sinks": None}
    return ops.paged_attention, *(arguments | changes).values()


def both_ways(**changes):
    arguments = {"qkv": random(3, 24), "offset": ints([0]), "length": ints([3]), "bias": None, "heads": 2, "size": 4}
    return ops.bidirectional_attention, *(arguments | {"scale": 1.0, "window": 0, "precision": 0} | changes).values()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ((ops.linear, random(2, 5), random(3, 4), None, 3), "weight has the wrong shape"),
        ((ops.linear, random(2, 4), random(3, 4), None, 30), "weight has the wrong shape"),
        ((ops.linear, random(2, 4), random(1, 1, 1, 1), None, 3), "weight has the wrong shape"),
        ((ops.embed, ints([0]), random(3, 4), 2**40, 4), "out of range"),
        ((ops.linear, random(2, 4), random(3, 4), random(2), 3), "bias has the wrong shape"),
        ((ops.linear, random(4), random(3, 4), None, 3), "x has the wrong shape"),
        ((ops.linear, random(0, 4), random(3, 4), None, 3), "x is empty"),
        ((ops.linear, random(4, 2).T, random(3, 4), None, 3), "x must be contiguous"),
        ((ops.linear, random(2, 4).half(), random(3, 4), None, 3), "x has the wrong dtype"),
        ((ops.linear, random(2, 4), random(3, 4).double(), None, 3), "weight must be float32"),
        ((ops.linear, random(2, 4).to("meta"), random(3, 4), None, 3), "on the CPU"),
        ((ops.swiglu, random(2, 4), random(3, 4), random(3, 4).half(), 3), "up has the wrong dtype"),
        ((ops.embed, ints([3]), random(3, 4), 3, 4), "a token is out of range"),
        ((ops.embed, ints([-1]), random(3, 4), 3, 4), "a token is out of range"),
        ((ops.write_kv, random(3, 1, 4, 8), random(1, 1, 8), ints([12])), "a slot is out of"),
        ((ops.write_kv, random(3, 1, 4, 8), random(1, 2, 8), ints([0])), "vectors has the wrong"),
        (attention(value_cache=random(2, 1, 4, 8)), "value_cache has the wrong shape"),
        (attention(value_cache=random(3, 1, 4, 8).half()), "value_cache has the wrong dtype"),
        (attention(page_table=ints([[1, 3]])), "a page is out of range"),
        (attention(page_table=ints([[-1, 2]])), "a page is out of range"),
        (attention(start=ints([7])), "runs past its page table"),
        (attention(start=ints([-1])), "runs past its page table"),
        (attention(length=ints([2**31 - 1])), "runs past the last token"),
        (attention(offset=ints([-1])), "must be in order"),
        (attention(offset=ints([0, 1])), "offset has the wrong shape"),
        (attention(key_cache=random(3, 3, 4, 8), value_cache=random(3, 3, 4, 8)), "multiple of the KV heads"),
        (attention(queries=random(2, 2, 4)), "queries has the wrong shape"),
        (attention(slopes=random(3)), "slopes has the wrong shape"),
        (experts(gates=torch.ones(2, 4)), "gate has the wrong shape"),
        (experts(gates=torch.ones(3, 3)), "gates has the wrong shape"),
        (experts(down=random(3, 5, 4)), "down has the wrong shape"),
        (experts(up=random(3, 5, 4).half()), "up has the wrong dtype"),
        ((ops.admit, torch.ones(2, 3), ints([1]), ints([2]), ints([1]), ints([0])), "lies outside the tokens"),
        (both_ways(qkv=random(3, 20)), "qkv has the wrong shape"),
        (both_ways(length=ints([4])), "a row runs past the last token"),
        (both_ways(offset=ints([-1])), "rows must be in order"),
        (both_ways(bias=random(2, 4)), "must have an odd width"),
        ((ops.lookahead_attention, *attention()[1:], ints([0])), "ahead has the wrong shape"),
        ((ops.lookahead_attention, *attention()[1:], ints([0, 1])), "ahead"),
        (attention(window=-1), "the window or the chunk is negative"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0].__name__,
)
def test_a_bad_shape_or_index_is_an_error_not_a_crash(kernels, call, message):
    with pytest.raises(errors.StepError, match=message):
        kernels.call(*call)


@pytest.mark.usefixtures("threads")
@settings(max_examples=40)
@given(rows=st.integers(1, 5), vocabulary=st.integers(1, 2500), most=st.integers(1, 300), seed=st.integers(0, 99))
def test_drawing_tokens_equals_its_portable_form(kernels, rows, vocabulary, most, seed):
    generator, most = torch.Generator().manual_seed(seed), min(most, vocabulary)

    def pick(*options):
        return torch.tensor(options)[torch.randint(len(options), (rows,), generator=generator)]

    def ids(width):
        return torch.randint(vocabulary, (rows, width), generator=generator, dtype=torch.int32)

    filters = pick(0, 0.7), pick(1.0, most), pick(1, 0.8), pick(0, 0.1)
    values = torch.stack((*filters, pick(1, 1.3), pick(0, 0.5), pick(0, -0.2)), dim=1)
    counts = torch.stack((pick(0, 9), pick(0, 4), pick(-1, 0, most)), dim=1).int()
    noise = 1 / torch.empty(rows, noise_width(vocabulary)).exponential_(generator=generator)
    logits, biases = 3 * torch.randn(rows, vocabulary, generator=generator), random(rows, 2) * pick(0, 1)[:, None]
    arguments = logits, values, counts, ids(9), ids(2), biases, noise, most
    torch.testing.assert_close(
        kernels.call(ops.sample_tokens, *arguments), ops.sample_tokens(*arguments), atol=1e-4, rtol=0
    )
    arguments[3][0, 0] = vocabulary
    with pytest.raises(errors.StepError, match="a token is out of range"):
        kernels.call(ops.sample_tokens, *arguments)


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=25)
@given(
    rows=st.lists(st.tuples(st.integers(0, 70), st.sampled_from([1, 1, 2, 19])), min_size=1, max_size=2),
    ranks=st.integers(2, 4),
    group=st.integers(1, 5),
    size=st.sampled_from([2, 12, 40]),
    slots=st.sampled_from([1, 5]),
    window=st.sampled_from([0, 0, 1, 9]),
    chunk=st.sampled_from([0, 0, 11]),
    alibi=st.booleans(),
    softcap=st.sampled_from([0.0, 1.5]),
)
def test_the_ranks_partial_attentions_weighed_by_their_logs_are_attention(
    kernels, dtype, rows, ranks, group, size, slots, window, chunk, alibi, softcap
):
    stride, width = max(length for _, length in rows), max(-(-sum(row) // (slots * ranks)) for row in rows)
    table = torch.arange(len(rows) * width, 0, -1).view(len(rows), width).int()
    pools = torch.full((ranks, 2, table.numel() + 1, 1, slots, size), torch.nan, dtype=dtype)
    queries, slopes = random(len(rows) * stride, group, size), 0.5 ** torch.arange(1.0, group + 1) if alibi else None
    expected = torch.zeros(len(queries), group * size)
    for row, (start, length) in enumerate(rows):
        both, span = random(2, start + length, 1, size).to(dtype), slice(row * stride, row * stride + length)
        for position in range(start + length):
            page, slot = divmod(position // ranks, slots)
            pools[position % ranks, :, table[row, page], :, slot] = both[:, position]
        expected[span] = attention_by_definition(queries[span], *both, slopes, window, chunk, softcap)
    starts, lengths = zip(*rows, strict=True)
    layout = (
        ints(range(0, len(queries), stride)),
        ints(lengths),
        ints(starts),
        table,
        slopes,
        0.3,
        window,
        chunk,
        softcap,
    )
    for op in (ops.partial_attention, partial(kernels.call, ops.partial_attention)):
        each = torch.stack([op(queries, *pool, *layout, ints([rank] * 8), ranks) for rank, pool in enumerate(pools)])
        values, logs = each.unflatten(2, (group, -1)).split([size, 1], dim=3)
        torch.testing.assert_close((values * logs.softmax(0)).sum(0).flatten(1), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("shares_memory", [True, False])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("ranks", "rows", "width"), [(2, 1, 7), (3, 4, 1), (4, 5, 33), (3, 70, 2001)])
def test_collectives_follow_their_definitions(kernels, shares_memory, dtype, ranks, rows, width):
    each, share = random(ranks, rows, width).mul(8).round().to(dtype), -(-rows // ranks)
    total = torch.nn.functional.pad(each.float().sum(0), (0, 0, 0, share * ranks - rows))

    def work(peer):
        group, x = kernel_group(kernels, peer), each[peer.index]
        gathered = kernels.call(ops.all_gather, x, group, ranks, ranks * rows - 1)
        return (
            kernels.call(ops.all_reduce, x, group, ranks),
            gathered,
            kernels.call(ops.reduce_scatter, x, group, ranks, share),
        )

    for rank, results in enumerate(on_ranks(ranks, work, shares_memory)):
        expected = total[:rows], each.flatten(0, 1)[:-1].float(), total.chunk(ranks)[rank]
        torch.testing.assert_close(results, expected, atol=0, rtol=0)
