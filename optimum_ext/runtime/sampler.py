"""Drawing tokens on the host, in transformers' order: penalties, temperature, top-k, top-p, min-p."""

import random

import numpy as np
from numpy.typing import NDArray

from ..engine.executor import Draw, Outcome
from ..engine.sampling_params import SamplingParams
from ..errors import StepError

Scores = NDArray[np.float32]  # [vocabulary]

_COLDEST = 1e-5  # a lower temperature is greedy


def sample(logits: Scores, draw: Draw) -> Outcome:
    """Uses the logits up."""
    count = draw.params.logprobs
    token = pick(warp(penalise(logits if count is None else logits.copy(), draw), draw.params), draw)
    return Outcome(token, None if count is None else _logprobs(logits, token, count))


def penalise(scores: Scores, draw: Draw) -> Scores:
    """In place."""
    params = draw.params
    penalty, reach = params.repetition_penalty or 1, params.repeat_last_n
    if penalty != 1 and reach != 0:
        seen = np.array(draw.tokens if reach is None or reach < 0 else draw.tokens[-reach:], dtype=np.int64)
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
    if params.presence_penalty or params.frequency_penalty:
        seen, times = np.unique(np.asarray(draw.tokens[draw.prompt_length :], int), return_counts=True)
        scores[seen] -= params.presence_penalty + params.frequency_penalty * times
    for token, bias in (params.logit_bias or {}).items():
        scores[token] += bias
    for token in draw.banned:
        if 0 <= token < len(scores):
            scores[token] = -np.inf
    return scores


def warp(scores: Scores, params: SamplingParams) -> Scores:
    """Tokens that are left out get minus infinity."""
    if _is_greedy(params):
        return scores
    scores = scores / np.float32(params.temperature)
    top_k, top_p, floor = params.top_k or 0, params.top_p or 1, -np.inf
    if 0 < top_k < len(scores):
        floor = np.partition(scores, -top_k)[-top_k]
    if top_p < 1 and np.isfinite(scores.max()):
        ranked = np.sort(scores[scores >= floor])[::-1]
        mass = np.cumsum(np.exp(ranked - ranked[0]), dtype=np.float64)
        floor = ranked[np.searchsorted(mass, top_p * mass[-1])]
    if params.min_p:
        floor = max(floor, scores.max() + np.log(np.float32(params.min_p)))
    return np.where(scores < floor, np.float32(-np.inf), scores)


def pick(scores: Scores, draw: Draw) -> int:
    """A draw depends on the request's seed and length alone, so whatever shares its batch has no effect."""
    best = int(scores.argmax())  # NaN counts as the largest
    if np.isnan(scores[best]) or scores[best] == -np.inf:
        raise StepError(
            f"No token can be drawn at position {len(draw.tokens)}: the best score is {scores[best]}. NaN means bad "
            "weights or, in float16, an overflow that bfloat16 avoids; -inf, that every token was ruled out."
        )
    if _is_greedy(draw.params) or scores[best] == np.inf:
        return best
    mass = np.cumsum(np.exp(scores - scores[best]), dtype=np.float64)
    uniform = random.Random(f"{draw.seed} {len(draw.tokens) - draw.prompt_length}").random()
    return int(np.searchsorted(mass, uniform * mass[-1], side="right"))


def _is_greedy(params: SamplingParams) -> bool:
    return (params.temperature or 0) < _COLDEST or params.top_p == 0


def _logprobs(logits: Scores, token: int, count: int) -> dict[int, float]:
    """Under the model's own distribution, before penalties and filters."""
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    best = np.argpartition(-logprobs, min(count, len(logits) - 1))[:count]
    return {int(id_): float(logprobs[id_]) for id_ in (token, *best[np.argsort(-logprobs[best])])}
