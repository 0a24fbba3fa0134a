"""Checking samplers."""

import numpy as np
import torch

from optimum_ext.runner.sampling import read_sample, sampling_tensors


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
    inputs = sampling_tensors(draws, shape, vocabulary, torch.device("cpu"))
    padded = torch.zeros(len(inputs.history), vocabulary)
    padded[: len(draws)] = torch.from_numpy(np.stack(logits))
    results = op(padded, *inputs, most).numpy()
    return [read_sample(result, draw, 0, vocabulary) for result, draw in zip(results, draws, strict=False)]
