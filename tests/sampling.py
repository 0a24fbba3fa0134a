"""Checking samplers."""

import hashlib
import math
import struct
from collections import Counter

import numpy as np
import torch

from optimum_ext.runner.sampling import read_sample, sampling_tensors


def expected_token(logits, state):
    """The token that docs/engine.md's rules give for this seed, by plain loops in float64."""
    params, scores = state.params, [float(logit) for logit in logits]
    reach = len(state.tokens) if params.repeat_last_n in (None, -1) else params.repeat_last_n
    for token in set(state.tokens[::-1][:reach]):
        penalty = params.repetition_penalty or 1
        scores[token] = scores[token] * penalty if scores[token] < 0 else scores[token] / penalty
    output = state.tokens[state.prompt_length :]
    for token, times in Counter(output).items():
        scores[token] -= params.presence_penalty + params.frequency_penalty * times
    for token, bias in (params.logit_bias or {}).items():
        scores[token] += bias
    for token in state.eos if len(output) < params.min_tokens else ():
        scores[token] = -math.inf

    ranked = sorted(range(len(scores)), key=lambda token: -scores[token])
    if not params.temperature or params.top_p == 0:
        return ranked[0]
    if 0 < (params.top_k or 0) < len(ranked):
        ranked = [token for token in ranked if scores[token] >= scores[ranked[params.top_k - 1]]]
    weights = {token: math.exp((scores[token] - scores[ranked[0]]) / params.temperature) for token in ranked}
    missing = (params.top_p or 1) * sum(weights.values())
    for last in ranked:
        missing -= weights[last]
        if missing <= 0:
            break
    passed = [token for token in ranked if scores[token] >= scores[last] and weights[token] >= (params.min_p or 0)]

    count = 256 + math.ceil(len(scores) / 256)
    bits = hashlib.shake_128(f"{state.seed} {len(output)}".encode()).digest(4 * count)
    noise = [-1 / math.log((word + 0.5) / 2**32) for word in struct.unpack(f"<{count}I", bits)]
    lanes = Counter()
    for token in passed:
        lanes[token % 256] += weights[token] * noise[token % 256]
    winner = max(lanes, key=lanes.get)
    in_lane = [token for token in passed if token % 256 == winner]
    return max(in_lane, key=lambda token: weights[token] * noise[256 + token // 256])


def assert_follows(counts, weights):
    """Pearson's chi-square test, at one in a thousand. Outcomes expected fewer than five times count as one."""
    assert all(weights.get(outcome, 0) > 0 for outcome in counts)
    scale = sum(counts.values()) / sum(weights.values())
    cells = [(counts[outcome], scale * weight) for outcome, weight in weights.items() if weight > 0]
    rare = [cell for cell in cells if cell[1] < 5]
    cells = [cell for cell in cells if cell[1] >= 5] + ([np.sum(rare, axis=0)] if rare else [])
    statistic = sum((seen - expected) ** 2 / expected for seen, expected in cells)
    assert torch.special.gammaincc(torch.tensor((len(cells) - 1) / 2), torch.tensor(float(statistic) / 2)) > 1e-3


def draw_on_device(op, logits, draws, shape, most):
    """As the executor calls `sample_tokens`, but on given logits."""
    vocabulary = len(logits[0])
    inputs = sampling_tensors(draws, shape, vocabulary)
    padded = torch.zeros(len(inputs.history), vocabulary)
    padded[: len(draws)] = torch.from_numpy(np.stack(logits))
    results = op(padded, *inputs, most).numpy()
    return [read_sample(result, draw, 0, vocabulary) for result, draw in zip(results, draws, strict=False)]
