"""Drawing tokens on the host: penalties, temperature, top-k, top-p, min-p, and then the race of `ops.draw_tokens`."""

import math
from collections.abc import Sequence
from hashlib import shake_128
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..engine.executor import Draw, Outcome
from ..engine.sampling_params import SamplingParams
from ..errors import StepError
from ..ops.sampling import LANES, RULED_OUT, noise_width

Scores = NDArray[np.float32]  # [vocabulary]

_COLDEST = 1e-5  # a lower temperature is greedy
_COLUMNS = 1024  # whose maxima bound the k-th best score from below


class _Kept(NamedTuple):
    ids: NDArray[np.intp] | None  # None for all
    weights: Scores  # the best token's is 1


def sample(
    logits: NDArray[np.float32], draw: Draw, drafts: Sequence[int] = (), allowed: NDArray[np.bool_] | None = None
) -> Outcome:
    """logits[1 + drafts, vocabulary]. A draft is right if it is the token that would have been drawn without it."""
    tokens: list[int] = []
    logprobs: list[dict[int, float]] = []
    for own, draft in zip(logits, (*drafts, None), strict=True):
        here = draw._replace(tokens=[*draw.tokens, *tokens]) if tokens else draw
        scores = penalise(own, here)
        try:
            tokens.append(pick(scores if allowed is None else np.where(allowed, scores, -np.inf), here))
        except StepError as error:
            return Outcome(tokens, logprobs, error=error)
        if draw.params.logprobs is not None:
            logprobs.append(logprobs_of(own, tokens[-1], draw.params.logprobs))
        if tokens[-1] != draft:
            break
    return Outcome(tokens, logprobs)


def is_greedy(params: SamplingParams) -> bool:
    return (params.temperature or 0) < _COLDEST or params.top_p == 0


def penalised_counts(draw: Draw) -> tuple[int, int]:
    """How many of the last tokens the repetition penalty looks at, and how many the other two."""
    params, length = draw.params, len(draw.tokens) + draw.unread
    reach = length if params.repeat_last_n is None or params.repeat_last_n < 0 else min(params.repeat_last_n, length)
    counts_output = bool(params.presence_penalty or params.frequency_penalty)
    return reach * (params.repetition_penalty not in (None, 1)), max(draw.generated, 0) * counts_output


def noise(draws: Sequence[Draw], vocabulary: int) -> NDArray[np.float32]:
    """[draws, noise_width]. A row depends on its request's seed and length alone, and not on what shares its batch."""
    size = 4 * noise_width(vocabulary)
    bits = b"".join([shake_128(f"{draw.seed} {draw.generated}".encode()).digest(size) for draw in draws])
    return (-1 / np.log((np.frombuffer(bits, "<u4") + 0.5) / 2**32)).astype(np.float32).reshape(len(draws), -1)


def can_sample(best_score: float) -> bool:
    return best_score > RULED_OUT / 2


def check_best_score(score: float, position: int) -> None:
    if not can_sample(score):
        raise StepError(
            f"No token can be drawn at position {position}: the best score is {'nan' if math.isnan(score) else '-inf'}."
            " NaN means bad weights or, in float16, an overflow that bfloat16 avoids; -inf, that all were ruled out."
        )


def penalise(logits: Scores, draw: Draw) -> Scores:
    """The logits themselves if nothing applies, or else a copy."""
    params, banned, (repeated, generated) = draw.params, draw.banned, penalised_counts(draw)
    if not (repeated or generated or params.logit_bias or banned):
        return logits
    scores = logits.copy()
    if repeated:
        seen, penalty = np.array(draw.tokens[-repeated:], np.intp), np.float32(params.repetition_penalty)
        own = scores[seen]
        scores[seen] = np.where(own < 0, own * penalty, own / penalty)
    if generated:
        seen, times = np.unique(np.array(draw.tokens[-generated:], np.intp), return_counts=True)
        scores[seen] -= params.presence_penalty + params.frequency_penalty * times
    for token, bias in (params.logit_bias or {}).items():
        scores[token] += bias
    for token in banned:
        if 0 <= token < len(scores):
            scores[token] = -np.inf
    return scores


@np.errstate(over="ignore")
def warp(scores: Scores, params: SamplingParams) -> Scores:
    """As transformers reports them: over the temperature, and minus infinity for tokens that are left out."""
    if is_greedy(params) or not np.isfinite(top := scores.max()):
        return scores
    ids, warped = _filter(scores, top, params).ids, scores / np.float32(params.temperature)
    if ids is None:
        return warped
    kept = np.full_like(scores, -np.inf)
    kept[ids] = warped[ids]
    return kept


def pick(scores: Scores, draw: Draw) -> int:
    best = int(scores.argmax())  # NaN counts as the largest
    check_best_score(top := float(scores[best]), len(draw.tokens))
    if is_greedy(draw.params) or top == math.inf:
        return best
    (ids, weights), luck = _filter(scores, top, draw.params), noise([draw], len(scores))[0]
    if ids is None:
        whole = len(weights) - len(weights) % LANES
        lane_weights = weights[:whole].reshape(-1, LANES).sum(0)
        lane_weights[: len(weights) - whole] += weights[whole:]
        lane = int((lane_weights * luck[:LANES]).argmax())
        own = weights[lane::LANES]
        return lane + LANES * int((own * luck[LANES : LANES + len(own)]).argmax())
    places, lanes = np.divmod(ids, LANES)
    won = lanes == (np.bincount(lanes, weights, LANES) * luck[:LANES]).argmax()
    return int(ids[(weights * luck[LANES:][places] * won).argmax()])


@np.errstate(over="ignore")
def _filter(scores: Scores, top: float, params: SamplingParams) -> _Kept:
    """Each filter keeps what ties with the last token that it keeps. Nothing as long as the vocabulary is sorted."""
    top_k, top_p, least = params.top_k or 0, params.top_p or 1, params.min_p or 0
    ids = _best(scores, top_k) if 0 < top_k < len(scores) else None
    weights = (scores if ids is None else scores[ids]) - np.float32(top)
    weights /= np.float32(params.temperature)
    np.exp(weights, out=weights)
    if top_p < 1:
        total = float(weights.sum())
        # All the lighter tokens together weigh less than what top_p leaves out.
        own = np.flatnonzero(weights >= (1 - top_p) * total / len(weights) / 2)
        ids, weights = own if ids is None else ids[own], weights[own]
        ranked = np.sort(weights)[::-1]
        last = int(ranked.cumsum(dtype=np.float64).searchsorted(top_p * total))
        least = max(least, ranked[min(last, len(ranked) - 1)])
    if not least:
        return _Kept(ids, weights)
    own = np.flatnonzero(weights >= least)
    return _Kept(own if ids is None else ids[own], weights[own])


def _best(scores: Scores, count: int) -> NDArray[np.intp]:
    """The ids of so many of the best, and of those that tie with the last, in the order of the ids."""
    whole = len(scores) - len(scores) % _COLUMNS
    bounds = scores[:whole].reshape(-1, _COLUMNS).max(0) if whole and count <= _COLUMNS else scores
    ids = np.flatnonzero(scores >= np.partition(bounds, -count)[-count])
    own = scores[ids]
    return ids[own >= np.partition(own, -count)[-count]]


def logprobs_of(logits: Scores, token: int, count: int) -> dict[int, float]:
    """Under the model's own distribution, before penalties and filters."""
    top = logits.max()
    normaliser = top + np.log(np.exp(logits - top).sum())
    best = _best(logits, min(count, len(logits))) if count else np.empty(0, np.intp)
    ranked = best[np.argsort(-logits[best], kind="stable")[:count]]
    return {int(id_): float(logits[id_] - normaliser) for id_ in (token, *ranked)}
