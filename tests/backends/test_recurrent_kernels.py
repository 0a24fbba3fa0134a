"""The recurrent ops, portable and tuned, against a loop over tokens."""

from functools import partial
from itertools import accumulate

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from optimum_ext import errors, ops
from optimum_ext.backends.cuda.fallback import recurrent_by_row
from tests.backends.kernels import ints, random

SAVES = 3
# Each row's length, whether it has a state to start from, and where it saves one before its end.
ROWS = st.lists(
    st.tuples(st.sampled_from([0, 1, 1, 2, 7, 16, 33, 70]), st.booleans(), st.lists(st.integers(1, 70), max_size=2)),
    min_size=1,
    max_size=3,
)


def assert_follows(op, per_token, others, kernels, rows, state_shape, one_token):
    """`per_token(count)` makes the op's first arguments. `one_token` gives a result and the next state from a state."""
    stride, slots = max(1, *(length for length, _, _ in rows)), 1 + len(rows) * (1 + SAVES)
    inputs, before = per_token(len(rows) * stride), torch.full((slots, *state_shape), torch.nan)
    sources, after, to, results, expected = [], [], [], [], before.clone()
    for row, (length, continues, saves) in enumerate(rows):
        first, state = 1 + row * (1 + SAVES), random(row + 1, *state_shape)[0] * continues
        before[first] = expected[first] = state
        counts = sorted({*(count for count in saves if count < length), length}) if length else []
        sources.append(first * continues)
        after.append(counts + [length] * (SAVES - len(counts)))
        to.append([first + 1 + at if at < len(counts) else 0 for at in range(SAVES)])
        for token in range(length):
            result, state = one_token(state.double(), *(each[row * stride + token].double() for each in inputs))
            results.append(result.float())
            if token + 1 in counts:
                expected[first + 1 + counts.index(token + 1)] = state.float()
    lengths = [length for length, _, _ in rows]
    is_token = (torch.arange(stride) < torch.tensor(lengths)[:, None]).flatten()
    for each in inputs:
        each[~is_token] = torch.nan
    forms = [(form, inputs, range(0, len(is_token), stride), is_token) for form in (op, partial(kernels.call, op))]
    if all(lengths):
        packed = [each[is_token] for each in inputs], [0, *accumulate(lengths)][:-1], is_token[is_token]
        forms += [(form, *packed) for form in (partial(kernels.call, op), partial(recurrent_by_row, op, len(inputs)))]
    for form, given_inputs, offsets, kept in forms:
        states = before.clone()
        actual = form(*given_inputs, *others, states, *map(ints, (offsets, lengths, sources, after, to)))
        torch.testing.assert_close(list(actual[kept]), results, atol=2e-4, rtol=1e-4)
        torch.testing.assert_close(states[1:], expected[1:], atol=2e-4, rtol=1e-4, equal_nan=True)
        assert not actual[~kept].any()


@pytest.mark.usefixtures("threads")
@settings(max_examples=20)
@given(
    rows=ROWS,
    channels=st.sampled_from([1, 19, 600]),
    taps=st.integers(2, 4),
    first=st.integers(0, 3),
    bias=st.booleans(),
)
def test_a_convolution_follows_its_definition(kernels, rows, channels, taps, first, bias):
    weight, shift = random(channels, taps), random(channels) if bias else None

    def one_token(tail, x):
        window = torch.cat((tail, x[None, first : first + channels]))
        return (window * weight.T).sum(0) + (shift if bias else 0), window[1:]

    def inputs(count):
        return [random(count, channels + 5)]

    assert_follows(
        ops.causal_convolution, inputs, (first, weight, shift), kernels, rows, (taps - 1, channels), one_token
    )


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("delta_rule", [0, 1])
@settings(max_examples=20)
@given(
    rows=ROWS,
    key_heads=st.integers(1, 2),
    group=st.integers(1, 3),
    depth=st.sampled_from([1, 10, 32]),
    size=st.sampled_from([3, 32, 50]),
    keys_alike=st.booleans(),
)
@example(rows=[(200, True, [64, 70])], key_heads=1, group=2, depth=32, size=32, keys_alike=True)
def test_linear_attention_follows_its_definition(kernels, delta_rule, rows, key_heads, group, depth, size, keys_alike):
    heads = key_heads * group

    def one_token(state, query, key, value, log_decay, rate):
        query, key = (x.repeat_interleave(group, 0) for x in (query, key))
        state = state.view(heads, depth, size) * log_decay.exp()[:, None, None]
        written = rate[:, None] * (value - delta_rule * torch.einsum("hk,hkv->hv", key, state))
        state = state + key[:, :, None] * written[:, None]
        return torch.einsum("hk,hkv->hv", query, state).flatten(), state.view(1, -1)

    def inputs(count):
        """Keys that are alike, with rates near 1, upset a careless inverse. A few tokens wipe the state."""
        queries, keys = functional.normalize(random(2, count, key_heads, depth) + 20 * keys_alike, dim=-1)
        logs, rates = random(2, count, heads)
        return [
            queries,
            keys,
            random(count, heads, size),
            torch.where(logs > 2.5, -3000, -(2 * logs - 5).exp()),
            (rates + 3).sigmoid(),
        ]

    assert_follows(ops.linear_attention, inputs, (delta_rule,), kernels, rows, (1, heads * depth * size), one_token)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"source": [3]}, "a source is out of range"),
        ({"save_to": [[0, 3]]}, "a save is out of order or out of range"),
        ({"save_after": [[2, 1]]}, "a save is out of order"),
        ({"save_after": [[2, 3]]}, "last save must be at its end"),
        ({"offset": [1]}, "runs past the last token"),
    ],
)
def test_rows_that_point_outside_the_tensors_are_refused(kernels, changes, message):
    rows = {"offset": [0], "length": [2], "source": [1], "save_after": [[2, 2]], "save_to": [[2, 0]]} | changes
    with pytest.raises(errors.StepError, match=message):
        kernels.call(
            ops.causal_convolution, random(2, 4), 0, random(4, 3), None, random(3, 2, 4), *map(ints, rows.values())
        )
