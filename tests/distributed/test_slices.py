"""Drawing from slices of the logits gives what the host's sampler draws from the whole."""

from itertools import product

import numpy as np
import pytest
import torch

from optimum_ext import SamplingParams
from optimum_ext.engine.executor import SamplingState
from optimum_ext.ops.sampling import RULED_OUT, SamplingTensors, sample_from_shards
from optimum_ext.runner.sampling import sample
from tests.sampling import draw_on_device
from tests.threads import on_ranks

SIZES = [(5, 4), (101, 4), (600, 2), (20_011, 3)]


def cases(vocabulary, top_ks):
    """Rounded, so that scores tie."""
    logits = (3 * np.random.default_rng(0).standard_normal(vocabulary)).round(2 + vocabulary // 600).astype(np.float32)
    draws = []
    for seed, values in enumerate(product(top_ks, [1, 0.99, 0.6, 1e-60], [0, 0.05], [0, 0.5, 3, 1e4], [None, 0, 3])):
        options = dict(zip(("top_k", "top_p", "min_p", "temperature", "logprobs"), values, strict=True))
        if seed % 2:
            options |= {"frequency_penalty": 1, "repetition_penalty": 2, "logit_bias": {vocabulary - 1: 3}}
        draws.append(SamplingState(SamplingParams(**options), [1, int(logits.argmax()), 2], 1, seed))
    return logits, draws


def slice_of(logits, peer):
    padding = -logits.shape[1] % peer.size
    return torch.nn.functional.pad(torch.as_tensor(logits), (0, padding), value=RULED_OUT).chunk(peer.size, 1)[
        peer.index
    ]


def assert_as_the_host(by_rank, logits, draws):
    expected = [sample(logits[None], draw) for draw in draws]
    for outcomes in by_rank:
        assert [outcome.tokens for outcome in outcomes] == [each.tokens for each in expected]
        for ours, theirs in zip(outcomes, expected, strict=True):
            assert list(ours.logprobs) == [pytest.approx(step, abs=1e-4) for step in theirs.logprobs]


@pytest.mark.parametrize(("vocabulary", "ranks"), SIZES)
def test_on_the_device(vocabulary, ranks):
    logits, draws = cases(vocabulary, [1, 4, 20])

    def work(peer):
        def op(whole, *others):
            shard = slice_of(whole, peer)
            first = torch.tensor([peer.index * shard.shape[1]], dtype=torch.int32)
            join = lambda x: torch.cat(peer.gather(x).chunk(ranks), dim=1)  # noqa: E731
            return sample_from_shards(shard, SamplingTensors(*others[:-1]), others[-1], first, vocabulary, join)

        return draw_on_device(op, [logits] * len(draws), draws, None, min(32, vocabulary))

    assert_as_the_host(on_ranks(ranks, work), logits, draws)
