"""The int8 KV pool, and attention over long sequences in any pool: the kernels and the portable forms."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from optimum_ext import errors, ops
from optimum_ext.ops.attention import SCALE_BYTES, write_scaled_kv
from tests.backends.kernels import attention_by_definition, first_seen, ints, random, write_both

DTYPES = [torch.int8, torch.float32, torch.bfloat16, torch.float16]
ROUNDING = 2**-8 * 4  # to bfloat16, of a softmax weight and of a value, times the largest value


def both_forms(kernels, op):
    return op, partial(kernels.call, op)


def stale_pool(pages, heads, page_size, size, dtype=torch.int8):
    """Keys and values, all of which read as NaN or infinity."""
    if dtype == torch.int8:
        return torch.full((2, pages, heads, page_size, size + SCALE_BYTES), 127, dtype=dtype)
    return torch.full((2, pages, heads, page_size, size), torch.nan, dtype=dtype)


def scales_of(stored):
    return stored[..., -2:-1].double() * 2.0 ** stored[..., -1:].double()


def held(pool, slots):
    """What the slots stand for, by the layout's definition: [2, tokens, KV heads, head size]."""
    stored = pool[:, slots // pool.shape[3], :, slots % pool.shape[3]].transpose(0, 1)
    return stored[..., :-2] * scales_of(stored) if pool.dtype == torch.int8 else stored.double()


def written(write, vectors):
    """The bytes of each of [tokens, head size]."""
    pool, vectors = stale_pool(1, 1, *vectors.shape), vectors[:, None].contiguous()
    write(pool[0], vectors, ints(range(len(vectors))))
    return pool[0, 0, 0]


def test_the_layout_that_saved_prefixes_hold(kernels):
    vectors = torch.tensor([[127, -2.5, 3.5], [-1, 0.5, 0], [0, 0, 0], [1, math.inf, 2], [math.nan, 1, 2]])
    expected = [[127, -2, 4, 64, -6], [-126, 63, 0, 65, -13], [0, 0, 0, 1, -64], *[[0, 0, 0, 127, 127]] * 2]
    for write in both_forms(kernels, ops.write_kv):
        assert written(write, vectors).tolist() == expected


@pytest.mark.parametrize("size", [1, 7, 64, 72])
def test_a_vector_of_any_magnitude_is_within_half_a_step_that_its_peak_nearly_fills(kernels, size):
    edges = 127 * torch.tensor([63.5, 64, 65, 127, 128])[:, None] * 2.0 ** torch.arange(-57, 113)
    edges = torch.cat([edges.nextafter(edges * factor).flatten() for factor in (0, 1, 2)])
    peaks = torch.cat((edges, torch.logspace(-14, 38, 999), torch.tensor([3.3e38])))
    vectors = torch.rand(len(peaks), size, generator=torch.Generator().manual_seed(0)) * 2 - 1
    vectors = vectors / vectors.abs().amax(1, keepdim=True) * peaks[:, None]
    portable, tuned = (written(write, vectors) for write in both_forms(kernels, ops.write_kv))
    assert torch.equal(tuned, portable)
    assert ((tuned[:, :-2] * scales_of(tuned) - vectors).abs() <= scales_of(tuned) * 0.5001).all()
    assert tuned[:, :-2].abs().amax(1).min() >= 125


def test_vectors_next_to_zero_take_the_least_scale(kernels):
    vectors = torch.tensor([[1e-45, 0], [1e-38, -1e-30], [2.0**-60, -(2.0**-63)]])
    for write in both_forms(kernels, ops.write_kv):
        assert written(write, vectors).tolist() == [[0, 0, 1, -64], [0, 0, 1, -64], [16, -2, 1, -64]]


def test_a_scaled_write_rounds_and_clamps_under_a_scale_of_one(kernels):
    vectors = torch.tensor([[0.5, 1.5, -126.6], [127.6, -128, 1e30], [0, 0, 0], [1, -math.inf, 2]]).repeat(1, 7)
    expected = [[0, 2, -127] * 7 + [1, 0], [127, -127, 127] * 7 + [1, 0], [0] * 21 + [1, 0], [0] * 21 + [127, 127]]
    for write in both_forms(kernels, write_scaled_kv):
        assert written(write, vectors).tolist() == expected
        with pytest.raises(errors.StepError, match="cache has the wrong dtype"):
            write(random(1, 1, 1, 8), random(1, 1, 8), ints([0]))


@pytest.mark.parametrize(
    ("width", "message"), [(8, "queries has the wrong shape"), (SCALE_BYTES, "no room for a head beside its scale")]
)
def test_an_int8_pool_without_its_scales_is_an_error(kernels, width, message):
    pool, layout = torch.zeros(2, 1, 1, 4, width, dtype=torch.int8), (ints([0]), ints([1]), ints([0]), ints([[0]]))
    with pytest.raises(errors.StepError, match=message):
        kernels.call(ops.paged_attention, random(1, 1, 8), *pool, *layout, None, 1.0, 0, 0, 0.0, None)


def assert_attention_follows_its_definition(kernels, dtype, rows, heads, group, size, page_size, window, chunk, alibi):
    stride, width = max(length for _, length in rows), max(-(-sum(row) // page_size) for row in rows)
    table = (torch.randperm(len(rows) * width, generator=torch.Generator().manual_seed(0)).view(-1, width) + 1).int()
    tuned, portable = (stale_pool(table.numel() + 1, heads, page_size, size, dtype) for _ in range(2))
    queries = random(len(rows) * stride, heads * group, size)
    slopes = 0.5 ** torch.arange(1.0, heads * group + 1) if alibi else None
    expected = torch.zeros(len(queries), heads * group * size)
    for row, (start, length) in enumerate(rows):
        both = random(2, start + length, heads, size) * random(2, start + length, heads, 1).sigmoid()
        positions, span = torch.arange(start + length, dtype=torch.int32), slice(row * stride, row * stride + length)
        slots = table[row, positions // page_size] * page_size + positions % page_size
        write_both(partial(kernels.call, ops.write_kv), tuned, *both, slots)
        write_both(ops.write_kv, portable, *both, slots)
        expected[span] = attention_by_definition(queries[span], *held(tuned, slots), slopes, window, chunk)
        table[row, : first_seen(start, window, chunk) // page_size] = 2**30  # reading one of these is an error
    torch.testing.assert_close(tuned, portable, atol=0, rtol=0, equal_nan=True)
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
        0.0,
        None,
    )
    torch.testing.assert_close(ops.paged_attention(queries, *portable, *layout), expected, atol=2e-5, rtol=0)
    atol = ROUNDING if stride > 1 and dtype in (torch.int8, torch.bfloat16) else 2e-5
    torch.testing.assert_close(kernels.call(ops.paged_attention, queries, *tuned, *layout), expected, atol=atol, rtol=0)


@pytest.mark.usefixtures("threads")
@settings(max_examples=40)
@given(
    rows=st.lists(st.tuples(st.integers(0, 150), st.sampled_from([1, 1, 2, 7, 33, 90])), min_size=1, max_size=3),
    heads=st.integers(1, 2),
    group=st.integers(1, 9),
    size=st.sampled_from([2, 12, 40, 64, 72, 80]),
    page_size=st.sampled_from([1, 5, 32]),
    window=st.sampled_from([0, 0, 1, 9, 70]),
    chunk=st.sampled_from([0, 0, 11, 64]),
    alibi=st.booleans(),
)
def test_attention_over_an_int8_pool_follows_its_definition_among_stale_bytes(kernels, **shape):
    assert_attention_follows_its_definition(kernels, torch.int8, **shape)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=20)
@given(
    starts=st.lists(st.sampled_from([3, 511, 512, 1023]) | st.integers(500, 1700), min_size=1, max_size=2),
    length=st.sampled_from([1, 1, 1, 3]),
    heads=st.integers(1, 2),
    group=st.integers(1, 9),
    size=st.sampled_from([12, 16, 64, 80]),
    page_size=st.sampled_from([5, 32]),
    window=st.sampled_from([0, 0, 70, 600]),
    chunk=st.sampled_from([0, 0, 700]),
    alibi=st.booleans(),
)
def test_a_token_far_into_its_sequence_follows_the_definition(kernels, dtype, starts, length, **shape):
    assert_attention_follows_its_definition(kernels, dtype, [(start, length) for start in starts], **shape)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("window", "chunk", "alibi"), [(0, 0, False), (9, 0, True), (0, 50, False)])
def test_a_prompt_whose_panels_share_their_keys_follows_the_definition(kernels, dtype, window, chunk, alibi):
    assert_attention_follows_its_definition(kernels, dtype, [(21, 259)], 4, 3, 12, 32, window, chunk, alibi)


def test_a_long_sequences_result_is_the_same_on_any_threads_and_beside_other_rows(kernels):
    pool, queries, before = random(2, 60, 2, 32, 64), random(2, 6, 64), torch.get_num_threads()

    def attend(rows, threads):
        torch.set_num_threads(threads)
        layout = ints(range(rows)), ints([1] * rows), ints([1900, 700][:rows]), ints([range(60)] * rows)
        return kernels.call(ops.paged_attention, queries[:rows], *pool, *layout, None, 0.3, 0, 0, 0.0, None)[0]

    try:
        assert all(torch.equal(attend(rows, threads), attend(1, 1)) for rows in (1, 2) for threads in (2, 5))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("write", [ops.write_kv, write_scaled_kv])
@pytest.mark.parametrize("bad", [math.nan, -math.inf])
@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.parametrize(("start", "length", "size"), [(9, 1, 16), (9, 1, 6), (600, 1, 16), (9, 20, 16)])
def test_a_key_or_value_that_is_not_finite_makes_its_heads_results_nan(kernels, write, bad, half, start, length, size):
    both, pool = random(2, start + length, 2, size), stale_pool(1, 2, start + length, size)
    both[half, 4, 1, 3] = bad
    write_both(write, pool, *both, ints(range(start + length)))
    layout = ints([0]), ints([length]), ints([start]), ints([[0]]), None, 0.3, 0, 0, 0.0, None
    for attend in both_forms(kernels, ops.paged_attention):
        sound, spoiled = attend(random(length, 4, size), *pool, *layout).chunk(2, dim=1)
        assert sound.isfinite().all()
        assert spoiled.isnan().all()


@pytest.mark.parametrize(("start", "length", "size", "window"), [(0, 2, 12, 0), (300, 1, 64, 0), (40, 19, 16, 9)])
def test_the_ranks_partial_attentions_over_int8_pools_weigh_up_to_attention(kernels, start, length, size, window):
    ranks, group, end = 3, 2, start + length
    both, queries, slopes = random(2, end, 1, size), random(length, group, size), torch.tensor([0.1, 0.01])
    pools, stored = [stale_pool(1, 1, end, size) for _ in range(ranks)], torch.empty(both.shape, dtype=torch.float64)
    for rank, pool in enumerate(pools):
        slots = ints(range(len(range(rank, end, ranks))))
        write_both(ops.write_kv, pool, *both[:, rank::ranks], slots)
        stored[:, rank::ranks] = held(pool, slots)
    expected = attention_by_definition(queries, *stored, slopes, window, 0)
    layout = ints([0]), ints([length]), ints([start]), ints([[0]]), slopes, 0.3, window, 0, 0.0
    for op in both_forms(kernels, ops.partial_attention):
        each = torch.stack([op(queries, *pool, *layout, ints([rank] * 8), ranks) for rank, pool in enumerate(pools)])
        values, logs = each.unflatten(2, (group, -1)).split([size, 1], dim=3)
        torch.testing.assert_close((values * logs.softmax(0)).sum(0).flatten(1), expected, atol=2e-5, rtol=0)
