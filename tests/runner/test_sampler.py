"""The host's sampler and the device's, in their portable forms and as kernels, each against the definitions."""

from collections import Counter
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from optimum_ext import SamplingParams, errors, ops
from optimum_ext.artifact.stores import Stores
from optimum_ext.backends.cpu.files import choose_files
from optimum_ext.backends.cpu.kernels import Kernels
from optimum_ext.engine.executor import SamplingState
from optimum_ext.runner.batches import Shape
from optimum_ext.runner.sampling import penalise, sample, sample_together, warp
from tests.sampling import assert_follows, draw_on_device, expected_token

# Three share a lane, and two a place.
PROBABILITIES, IDS = np.array([0.1, 0.4, 0.05, 0.25, 0.2]), [3, 259, 260, 515, 598]
LOGITS = np.full(600, -np.inf, np.float32)
LOGITS[IDS] = np.log(PROBABILITIES)


@pytest.fixture(scope="module")
def kernels():
    return Kernels(choose_files(Stores()).kernels)


@pytest.fixture(scope="module")
def host_kernel(kernels):
    return kernels.sample_rows


@pytest.fixture(scope="module", params=["host", "host kernel", "portable", "static", "kernel"])
def sampler(request, kernels, host_kernel):
    """From each row's logits and SamplingState to its RowResult."""
    if request.param.startswith("host"):
        kernel = host_kernel if request.param == "host kernel" else None
        return lambda logits, draws: sample_together(
            kernel, np.stack(logits), [(at, draw, ()) for at, draw in enumerate(draws)], len(logits[0])
        )
    op = partial(kernels.call, ops.sample_tokens) if request.param == "kernel" else ops.sample_tokens

    def run(logits, draws):
        shape = Shape(len(draws) + 1, 1, max(len(draw.tokens) for draw in draws)) if request.param == "static" else None
        return draw_on_device(op, logits, draws, shape, most=min(32, len(logits[0])))

    return run


def params(**options):
    return SamplingParams(**({"temperature": 1, "top_k": 32} | options))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"top_k": 2}, PROBABILITIES * [0, 1, 0, 1, 0]),
        ({"top_p": 0.7}, PROBABILITIES * [0, 1, 0, 1, 1]),
        ({"min_p": 0.2}, PROBABILITIES * [1, 1, 0, 1, 1]),
        ({"logit_bias": {3: np.log(3)}}, PROBABILITIES * [3, 1, 1, 1, 1]),
        ({"repetition_penalty": 2}, PROBABILITIES ** [1, 2, 1, 1, 1]),
    ],
)
@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_distribution(sampler, options, weights, varying):
    asked, count = params(**options), 3000
    each = [
        SamplingState(asked, [259], 1, n) if varying == "seed" else SamplingState(asked, [259], -n, 0)
        for n in range(count)
    ]
    counts = Counter(outcome.tokens[0] for outcome in sampler([LOGITS] * count, each))
    assert_follows(counts, dict(zip(IDS, weights, strict=True)))


@pytest.mark.parametrize("sampler", ["host", "host kernel"], indirect=True)
def test_with_no_filter_the_host_draws_from_the_whole_vocabulary(sampler):
    weights, draws = 1 + np.arange(600) % 7, [SamplingState(params(top_k=0), [0], 1, seed) for seed in range(20_000)]
    counts = Counter(outcome.tokens[0] for outcome in sampler([np.log(weights, dtype=np.float32)] * len(draws), draws))
    assert_follows(counts, dict(enumerate(weights)))


@pytest.mark.parametrize("vocabulary", [7, 1024, 5003])
def test_the_host_takes_any_filter_and_accepts_the_drafts_that_it_would_have_sampled(host_kernel, vocabulary):
    logits = 3 * np.random.default_rng(0).standard_normal((3, vocabulary), np.float32)
    logits[:, 5] = -np.inf
    logprobs, rows, expected = torch.from_numpy(logits).log_softmax(1), [], []
    for seed, filters in enumerate(product([0, 1, 40, 2000], [1, 0.99, 0.6, 1e-60], [0, 0.05], [0.5, 3], range(3))):
        options, right = dict(zip(("top_k", "top_p", "min_p", "temperature"), filters, strict=False)), filters[-1]
        state, tokens = SamplingState(params(**options, frequency_penalty=1, logprobs=2), [1, 2], 1, seed), []
        for position in logits[: right + 1]:
            tokens.append(expected_token(position, state._replace(tokens=[1, 2, *tokens])))
        rows.append((0, state, [*tokens[:right], 5, 5][:2]))
        expected.append(tokens)
    for kernel in (None, host_kernel):
        for result, tokens in zip(sample_together(kernel, logits, rows, vocabulary), expected, strict=True):
            assert result.tokens == tokens
            for reported, token, row in zip(result.logprobs, tokens, logprobs[: len(tokens)], strict=True):
                ids = [token, *row.topk(2).indices.tolist()]
                assert reported == pytest.approx({id_: row[id_].item() for id_ in ids}, abs=1e-5)


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 0, "top_p": 0.9}, {"temperature": 1e300}])
def test_a_mask_limits_the_tokens_and_leaves_the_logprobs_alone(host_kernel, options):
    logits = np.random.default_rng(0).standard_normal(3000, np.float32)
    allowed, logprobs = np.arange(3000) % 500 == 7, torch.from_numpy(logits).log_softmax(0)
    for kernel, seed in product((None, host_kernel), range(10)):
        state = SamplingState(params(**options, logprobs=1), [0], 1, seed)
        token = expected_token(np.where(allowed, logits, -np.inf), state)
        result = sample(logits[None], state, allowed=allowed, kernel=kernel)
        assert result.tokens == [token]
        assert result.logprobs == [pytest.approx({id_: logprobs[id_].item() for id_ in (token, logits.argmax())})]


def test_cold_and_warm_rows_share_a_batch(sampler):
    rows = [{"temperature": 0}, {"temperature": 1e-6}, {"top_p": 0}, {"temperature": 2e-5}, {"temperature": 0.5}]
    draws = [SamplingState(params(**options), [0], 1, seed) for seed in range(20) for options in rows]
    tokens = np.array([outcome.tokens[0] for outcome in sampler([LOGITS] * 100, draws)]).reshape(20, 5)
    assert (tokens[:, :4] == 259).all()
    assert {259} < set(tokens[:, 4]) <= set(IDS)


def test_a_tie_goes_to_the_lowest_id_when_greedy_and_is_kept_whole_by_a_filter(sampler):
    logits = np.float32([0, 5, 1, 5, 5, 0] + [-1] * 100)
    draws = [
        SamplingState(params(**each), [0], 1, seed) for each in ({"temperature": 0}, {"top_k": 1}) for seed in range(40)
    ]
    tokens = [outcome.tokens[0] for outcome in sampler([logits] * 80, draws)]
    assert (set(tokens[:40]), set(tokens[40:])) == ({1}, {1, 3, 4})


def test_a_row_with_nan_or_nothing_left_fails_alone(sampler):
    rows = np.float32([[1, np.nan, 2], [1, 3, 2], [1, 3, 2], [0, np.inf, 0]])
    draws = [SamplingState(params(min_tokens=1, top_k=1), [0], 1, 0, eos) for eos in ([], [0, 1, 2], [1], [])]
    nan, nothing, fine, certain = sampler(rows, draws)
    assert (type(nan.error), "is nan" in str(nan.error), "is -inf" in str(nothing.error)) == (
        errors.StepError,
        True,
        True,
    )
    assert (fine.tokens, fine.error, certain.tokens) == ([2], None, [1])


PENALTIES = [
    ({"repetition_penalty": 2}, [1, -4, 1, 2]),
    ({"repetition_penalty": 2, "repeat_last_n": 2}, [2, -2, 1, 2]),
    ({"repetition_penalty": 2, "repeat_last_n": 0}, [2, -2, 2, 2]),
    ({"presence_penalty": 1}, [2, -3, 1, 2]),
    ({"frequency_penalty": 1}, [2, -3, 0, 2]),
    ({"logit_bias": {3: -5}}, [2, -2, 2, -3]),
]


@pytest.mark.parametrize(("options", "expected"), PENALTIES)
def test_penalties_follow_their_definitions(options, expected):
    draw = SamplingState(SamplingParams(**options), tokens=[0, 1, 2, 2], prompt_length=1, seed=0)
    assert penalise(np.float32([2, -2, 2, 2]), draw).tolist() == expected


@settings(max_examples=60)
@given(
    size=st.sampled_from([50, 5000]),
    temperature=st.floats(0.3, 2),
    top_k=st.sampled_from([0, 1, 7, 2000]),
    top_p=st.sampled_from([1, 0.99, 0.6, 0.01]),
    min_p=st.sampled_from([0, 0.05]),
)
def test_the_filters_keep_what_transformers_keeps(size, temperature, top_k, top_p, min_p):
    scores = expected = 3 * torch.randn(1, size, generator=torch.Generator().manual_seed(size))
    warpers = [TemperatureLogitsWarper(float(temperature)), TopKLogitsWarper(top_k or size)]
    for warper in warpers + [TopPLogitsWarper(top_p)] * (top_p < 1) + [MinPLogitsWarper(min_p)]:
        expected = warper(None, expected)
    asked = params(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    torch.testing.assert_close(torch.from_numpy(warp(scores[0].numpy(), SamplingState(asked, [0], 1, 0))), expected[0])


def test_a_seed_draws_the_same_token_on_the_host_and_on_the_device(sampler):
    generator = np.random.default_rng(0)
    logits, draws = 2 * generator.standard_normal((200, 1500), np.float32), []
    for seed, row_logits in enumerate(logits):
        pick, likely = generator.choice, row_logits.argsort()[-12:]
        options = {"temperature": pick([0, 0.7, 1.5]), "top_k": pick([1, 5, 32]), "top_p": pick([1, 0.8])}
        options |= {"min_p": pick([0, 0.1]), "repetition_penalty": pick([1, 1.3]), "repeat_last_n": pick([-1, 3])}
        options |= {"presence_penalty": pick([0, 1]), "frequency_penalty": pick([0, -0.4]), "min_tokens": pick([0, 99])}
        options = {name: value.item() for name, value in options.items()}
        biases = {int(token): 2.0 for token in pick(1500, pick([0, 3, 900]))}
        own_params = SamplingParams(**options, logit_bias=biases, logprobs=[None, 0, 4][seed % 3])
        draws.append(SamplingState(own_params, pick(likely, 4 + seed % 9).tolist(), 4, seed, [int(likely[-1])]))
    for row_logits, draw, outcome in zip(logits, draws, sampler(logits, draws), strict=True):
        assert outcome.tokens == [expected_token(row_logits, draw)]
        logprobs = torch.from_numpy(row_logits).log_softmax(0)
        ids = [*outcome.tokens, *logprobs.topk(draw.params.logprobs or 0).indices.tolist()]
        expected = [pytest.approx({id_: logprobs[id_].item() for id_ in ids}, abs=1e-5)]
        assert list(outcome.logprobs) == ([] if draw.params.logprobs is None else expected)
