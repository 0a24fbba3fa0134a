"""On-device sampling as the host sees it: the inputs of `ops.draw_tokens`, and its result."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from ..engine.executor import Draw, Outcome
from ..errors import StepError
from ..ops.sampling import BEST_SCORE, LOGPROB, RANKED, RULED_OUT, TOKEN, Draws, noise_width
from .batches import Shape
from .sampler import check_best_score, is_greedy, noise, penalised_counts
from .transfer import to_device

_FEW_BIASES = 512  # a static graph takes this many a row, or else one for each token
_GREEDY = (0.0, 1.0, 1.0, 0.0, 1.0, 0.0, 0.0)


def build_draws(draws: Sequence[Draw], shape: Shape | None, vocabulary: int, device: torch.device) -> Draws:
    """The newest token of each history is left for the device to fill in, since the host may not know it yet."""
    rows, padding = shape.rows if shape else len(draws), shape.rows - len(draws) if shape else 0
    counts = [(*penalised_counts(draw), _logprobs_wanted(draw, vocabulary)) for draw in draws]
    biases = [_biases(draw, vocabulary) for draw in draws]
    reach, width = max(max(own[:2]) for own in counts), max(map(len, biases))
    if shape:
        reach, width = shape.positions, min(_FEW_BIASES, vocabulary) if width <= _FEW_BIASES else vocabulary
    history, biased = np.zeros((rows, reach or 1), np.int32), np.zeros((rows, width or 1), np.int32)
    amounts, luck = np.zeros(biased.shape, np.float32), np.zeros((rows, noise_width(vocabulary)), np.float32)
    for row, (draw, own, bias) in enumerate(zip(draws, counts, biases, strict=True)):
        if (length := max(own[:2])) > 1:
            newest = len(draw.tokens) + draw.unread - 1
            history[row, 1:length] = draw.tokens[newest + 1 - length : newest][::-1]
        if bias:
            biased[row, : len(bias)], amounts[row, : len(bias)] = list(bias), list(bias.values())
        if not is_greedy(draw.params):
            luck[row] = noise(draw, vocabulary)
    settings = np.array([*map(_settings, draws), *[_GREEDY] * padding], np.float32)
    arrays = settings, np.array(counts + [(0, 0, -1)] * padding, np.int32), history, biased, amounts, luck
    return Draws._make(to_device(torch.from_numpy(array), device) for array in arrays)


def read_draw(result: NDArray[np.float32], draw: Draw, position: int, vocabulary: int) -> Outcome:
    try:
        check_best_score(float(result[BEST_SCORE]), position)
    except StepError as error:
        return Outcome(error=error)
    token = int(result[TOKEN])
    if (count := _logprobs_wanted(draw, vocabulary)) < 0:
        return Outcome([token])
    ranked = {int(id_): value for id_, value in result[RANKED:].reshape(-1, 2)[:count].tolist()}
    return Outcome([token], [{token: float(result[LOGPROB])} | ranked])


def _settings(draw: Draw) -> tuple[float, ...]:
    params = draw.params
    temperature = 0 if is_greedy(params) else params.temperature or 0
    filters = params.top_k or 1, params.top_p or 1, params.min_p or 0
    return temperature, *filters, params.repetition_penalty or 1, params.presence_penalty, params.frequency_penalty


def _logprobs_wanted(draw: Draw, vocabulary: int) -> int:
    return -1 if draw.params.logprobs is None else min(draw.params.logprobs, vocabulary)


def _biases(draw: Draw, vocabulary: int) -> dict[int, float]:
    return (draw.params.logit_bias or {}) | {token: RULED_OUT for token in draw.banned if 0 <= token < vocabulary}
