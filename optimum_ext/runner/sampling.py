"""Drawing tokens on the host: penalties, temperature, top-k, top-p, min-p, and then the race of `ops.sample_tokens`."""

import math
from array import array
from collections.abc import Sequence
from hashlib import shake_128
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..engine.executor import RowResult, SamplingState
from ..engine.sampling_params import SamplingParams
from ..errors import StepError
from ..ops.sampling import (
    BEST_SCORE,
    FEW_BIASES,
    LANES,
    LOGPROB,
    RANKED,
    RULED_OUT,
    TOKEN,
    HostKernel,
    SamplingTensors,
    noise_width,
)
from .batches import Shape
from .transfer import to_device

Scores = NDArray[np.float32]  # [vocabulary]

_COLDEST = 1e-5  # a lower temperature is greedy
_COLUMNS = 1024  # whose maxima bound the k-th best score from below


class _Kept(NamedTuple):
    ids: NDArray[np.intp] | None  # None for all
    weights: Scores  # the best token's is 1


def sample(
    logits: NDArray[np.float32],
    draw: SamplingState,
    drafts: Sequence[int] = (),
    allowed: NDArray[np.bool_] | None = None,
) -> RowResult:
    """logits[1 + drafts, vocabulary]. A draft is right if it is the token that would have been drawn without it."""
    tokens: list[int] = []
    logprobs: list[dict[int, float]] = []
    for own, draft in zip(logits, (*drafts, None), strict=True):
        here = draw._replace(tokens=[*draw.tokens, *tokens]) if tokens else draw
        scores = penalise(own, here)
        try:
            tokens.append(pick(scores if allowed is None else np.where(allowed, scores, -np.inf), here))
        except StepError as error:
            return RowResult(tokens, logprobs, error=error)
        if draw.params.logprobs is not None:
            logprobs.append(logprobs_of(own, tokens[-1], draw.params.logprobs))
        if tokens[-1] != draft:
            break
    return RowResult(tokens, logprobs)


def is_greedy(params: SamplingParams) -> bool:
    return (params.temperature or 0) < _COLDEST or params.top_p == 0


def penalised_counts(draw: SamplingState) -> tuple[int, int]:
    """How many of the last tokens the repetition penalty looks at, and how many the other two."""
    params, length = draw.params, len(draw.tokens) + draw.unread
    reach = length if params.repeat_last_n is None or params.repeat_last_n < 0 else min(params.repeat_last_n, length)
    counts_output = bool(params.presence_penalty or params.frequency_penalty)
    return reach * (params.repetition_penalty not in (None, 1)), max(draw.generated, 0) * counts_output


def noise(draws: Sequence[SamplingState], vocabulary: int) -> NDArray[np.float32]:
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


def penalise(logits: Scores, draw: SamplingState) -> Scores:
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


def pick(scores: Scores, draw: SamplingState) -> int:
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


_GREEDY = (0.0, 1.0, 1.0, 0.0, 1.0, 0.0, 0.0)


class SamplingArrays(NamedTuple):
    """The fields of Draws, each flat."""

    rows: int
    fields: Sequence["array[Any]"]

    @property
    def sizes(self) -> dict[str, int]:
        return {"history": len(self.fields[2]) // self.rows, "biases": len(self.fields[3]) // self.rows}

    def matrices(self) -> list[NDArray[Any]]:
        """They share this memory."""
        return [np.asarray(field).reshape(self.rows, -1) for field in self.fields]

    def to(self, device: torch.device) -> SamplingTensors:
        return SamplingTensors._make(to_device(torch.from_numpy(matrix), device) for matrix in self.matrices())


def sampling_tensors(
    draws: Sequence[SamplingState], shape: Shape | None, vocabulary: int, device: torch.device
) -> SamplingTensors:
    """A history begins with a blank if the host hasn't read its newest token."""
    return sampling_arrays(draws, shape, vocabulary).to(device)


def fits_static_graph(draws: Sequence[SamplingState]) -> bool:
    return all(len(draw.params.logit_bias or ()) + len(draw.banned) <= FEW_BIASES for draw in draws)


def sample_together(
    kernel: HostKernel,
    logits: NDArray[np.float32],
    rows: Sequence[tuple[int, SamplingState, Sequence[int]]],
    vocabulary: int,
) -> list[RowResult]:
    """As `sample` of each: where its logits begin, its draw and its drafts."""
    draws: list[SamplingState] = []
    places: list[int] = []
    for first, draw, drafts in rows:
        places += range(first, first + 1 + len(drafts))
        draws += [draw, *(draw._replace(tokens=[*draw.tokens, *drafts[: n + 1]]) for n in range(len(drafts)))]
    most = max(0, *(_logprobs_wanted(draw, vocabulary) for _, draw, _ in rows))
    results, outcomes, end = kernel(logits, places, sampling_arrays(draws, None, vocabulary).matrices(), most), [], 0
    for _, draw, drafts in rows:
        first, end = end, end + 1 + len(drafts)
        whole = read_sample(results[first], draw, len(draw.tokens), vocabulary)
        for at, draft in enumerate(drafts, first + 1):
            if whole.error or whole.tokens[-1] != draft:
                break
            own = read_sample(results[at], draw, len(draws[at].tokens), vocabulary)
            whole = RowResult([*whole.tokens, *own.tokens], [*whole.logprobs, *own.logprobs], error=own.error)
        outcomes.append(whole)
    return outcomes


def read_sample(result: NDArray[np.float32], draw: SamplingState, position: int, vocabulary: int) -> RowResult:
    try:
        check_best_score(float(result[BEST_SCORE]), position)
    except StepError as error:
        return RowResult(error=error)
    token = int(result[TOKEN])
    if (count := _logprobs_wanted(draw, vocabulary)) < 0:
        return RowResult([token])
    ranked = {int(id_): value for id_, value in result[RANKED:].reshape(-1, 2)[:count].tolist()}
    return RowResult([token], [{token: float(result[LOGPROB])} | ranked])


def sampling_arrays(draws: Sequence[SamplingState], shape: Shape | None, vocabulary: int) -> SamplingArrays:
    # Without numpy: after a pass over the weights the caches are cold, and each call into a library is slow.
    padding = shape.rows - len(draws) if shape else 0
    counts = [(*penalised_counts(draw), _logprobs_wanted(draw, vocabulary)) for draw in draws]
    biases = [_biases(draw, vocabulary) for draw in draws]
    lengths, width = [max(own[:2]) for own in counts], max(1, *map(len, biases))
    if shape:
        width = min(FEW_BIASES, vocabulary) if width <= FEW_BIASES else vocabulary
    rows, reach = len(draws) + padding, shape.positions if shape else max(1, *lengths)
    history, biased, amounts = _zeros("i", rows * reach), _zeros("i", rows * width), _zeros("f", rows * width)
    for row, (draw, length, bias) in enumerate(zip(draws, lengths, biases, strict=True)):
        if (known := length - draw.unread) > 0:
            newest_first = array("i", draw.tokens[: -known - 1 : -1])
            history[(first := row * reach + draw.unread) : first + len(newest_first)] = newest_first
        if bias:
            own = slice(row * width, row * width + len(bias))
            biased[own], amounts[own] = array("i", bias), array("f", bias.values())
    settings = [_settings(draw, vocabulary) for draw in draws] + [_GREEDY] * padding
    if any(own[0] for own in settings):
        noises = array("f", noise([*draws, *[draws[0]] * padding], vocabulary).tobytes())
    else:
        noises = _zeros("f", rows * noise_width(vocabulary))
    counts += [(0, 0, -1)] * padding
    return SamplingArrays(
        rows, (array("f", chain(*settings)), array("i", chain(*counts)), history, biased, amounts, noises)
    )


def _zeros(code: str, count: int) -> "array[Any]":
    return array(code, bytes(4 * count))


def _settings(draw: SamplingState, vocabulary: int) -> tuple[float, ...]:
    params = draw.params
    temperature = 0 if is_greedy(params) else params.temperature or 0
    filters = (
        min(params.top_k, vocabulary) if params.top_k and params.top_k > 0 else vocabulary,
        params.top_p or 1,
        params.min_p or 0,
    )
    return temperature, *filters, params.repetition_penalty or 1, params.presence_penalty, params.frequency_penalty


def _logprobs_wanted(draw: SamplingState, vocabulary: int) -> int:
    return -1 if draw.params.logprobs is None else min(draw.params.logprobs, vocabulary)


def _biases(draw: SamplingState, vocabulary: int) -> dict[int, float]:
    return (draw.params.logit_bias or {}) | {token: RULED_OUT for token in draw.banned if 0 <= token < vocabulary}
