from collections import Counter

import numpy as np
import pytest

from optimum_ext import SamplingParams
from optimum_ext.engine.executor import Draw
from optimum_ext.runtime.sampler import penalise, sample

PROBABILITIES = np.array([0.1, 0.4, 0.05, 0.25, 0.2])
LOGITS = np.log(PROBABILITIES).astype(np.float32)
CHI_SQUARE_AT_ONE_IN_1000 = {1: 10.83, 2: 13.82, 3: 16.27, 4: 18.47}  # by degrees of freedom


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"top_k": 2}, PROBABILITIES * [0, 1, 0, 1, 0]),
        ({"top_p": 0.7}, PROBABILITIES * [0, 1, 0, 1, 1]),
        ({"min_p": 0.2}, PROBABILITIES * [1, 1, 0, 1, 1]),
    ],
)
@pytest.mark.parametrize("varying", ["seed", "position"])
def test_draws_follow_the_distribution(options, weights, varying):
    params, draws = SamplingParams(**({"temperature": 1} | options)), 3000
    each = [Draw(params, [0], 1, n, ()) if varying == "seed" else Draw(params, [0] * n, 0, 0, ()) for n in range(draws)]
    counts = Counter(sample(LOGITS.copy(), draw).token for draw in each)
    expected = {token: draws * weight / weights.sum() for token, weight in enumerate(weights) if weight}
    assert counts.keys() == expected.keys()
    statistic = sum((counts[token] - count) ** 2 / count for token, count in expected.items())
    assert statistic < CHI_SQUARE_AT_ONE_IN_1000[len(expected) - 1]


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 1e-6}, {"temperature": 1, "top_p": 0}])
def test_a_cold_draw_is_greedy(options):
    assert {sample(LOGITS.copy(), Draw(SamplingParams(**options), [0], 1, seed, ())).token for seed in range(20)} == {1}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"repetition_penalty": 2}, [1, -4, 1, 2]),
        ({"repetition_penalty": 2, "repeat_last_n": 2}, [2, -2, 1, 2]),
        ({"repetition_penalty": 2, "repeat_last_n": 0}, [2, -2, 2, 2]),
        ({"presence_penalty": 1}, [2, -3, 1, 2]),
        ({"frequency_penalty": 1}, [2, -3, 0, 2]),
        ({"logit_bias": {3: -5}}, [2, -2, 2, -3]),
    ],
)
def test_penalties_follow_their_definitions(options, expected):
    draw = Draw(SamplingParams(**options), tokens=[0, 1, 2, 2], prompt_length=1, seed=0, banned=())
    assert penalise(np.float32([2, -2, 2, 2]), draw).tolist() == expected
