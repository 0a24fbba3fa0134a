"""The definition of sampling, in stages: penalise, choose candidates, filter, pick, report.

`sample_tokens` and `sample_from_shards` run the stages on static shapes, and `sample_rows` on the host with any top_k.
The back ends' kernels are tested against them.

Picking is the Gumbel-max trick in two levels, so it needs no sort and only a few hundred random numbers. Token i has
the weight w[i], and the place i // LANES in lane i % LANES. The lane whose weight times its noise is largest wins, and
within it the token whose weight times its place's noise is. With noise that is one over an exponential variable, token
i wins with probability w[i] / sum(w).
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from .graph import Operand
from .library import op, quotient

LANES = 256
RULED_OUT = -1e30  # as a bias: a Neuron graph takes no infinity
TOKEN, BEST_SCORE, LOGPROB, RANKED = range(4)  # columns of the result
FEW_BIASES = 512  # a static graph takes this many a row

_COLUMNS = 1024  # whose maxima bound the k-th best score from below


class SamplingTensors(NamedTuple):
    """What each row's token depends on besides its logits."""

    settings: Tensor  # [rows, 7] temperature (0 is greedy), top_k, top_p, min_p; repetition, presence and frequency
    counts: Tensor  # [rows, 3] int32: tokens of the history under the repetition penalty, under the others; logprobs
    history: Tensor  # [rows, any] int32: the sequence's tokens, the last one first
    biased: Tensor  # [rows, any] int32: token ids
    biases: Tensor  # as `biased`, with 0 at padding
    noise: Tensor  # [rows, noise_width]: for the lanes, then for the places


class Candidates(NamedTuple):
    """The tokens that each row may sample, which include its best."""

    scores: Tensor  # [rows, any], in descending order
    ids: Tensor  # as `scores`
    omitted: Tensor | None = None  # [rows, 1]: the weight of other tokens that top-p counts. None on static shapes


HostKernel = Callable[[NDArray[Any], Sequence[int], Sequence[NDArray[Any]], int], NDArray[Any]]  # as `sample_rows`


def noise_width(vocabulary: int) -> int:
    return LANES + -(-vocabulary // LANES)


def sampling_operands(rows: str, vocabulary: int) -> tuple[Operand, ...]:
    """The shapes of SamplingTensors, with this name for the number of rows."""
    integers = (Operand((rows, width), torch.int32) for width in (3, "history", "biases"))
    settings, biases, noise = (
        Operand((rows, width), torch.float32) for width in (7, "biases", noise_width(vocabulary))
    )
    return settings, *integers, biases, noise


@op(lambda logits, *others: logits.new_empty((logits.shape[0], RANKED + 2 * others[-1])))
def sample_tokens(
    logits: Tensor,
    settings: Tensor,
    counts: Tensor,
    history: Tensor,
    biased: Tensor,
    biases: Tensor,
    noise: Tensor,
    most: int,
) -> Tensor:
    """Apply the penalties and biases, and sample from the `most` best scores as far as the filters keep them.

    logits[rows, vocabulary], and SamplingTensors -> [rows, 3 + 2 * most]

    A row of the result holds the token, the best score, the token's log-probability, and then pairs of an id and a
    log-probability for as many of the best logits as were asked for. -1 asks for none, not even the token's. What
    wasn't asked for is 0. If the best score is NaN, the token is some valid id.
    """
    inputs = SamplingTensors(settings, counts, history, biased, biases, noise)
    best, ids = penalised(logits, inputs).topk(most)
    token, logprobs = _pick(Candidates(best, ids.int()), inputs, logits.shape[1]), logits.log_softmax(1)
    return _report(token, best[:, :1], logprobs.gather(1, token), *logprobs.topk(most), inputs)


def sample_from_shards(
    logits: Tensor, inputs: SamplingTensors, most: int, first: Tensor, vocabulary: int, join: Callable[[Tensor], Tensor]
) -> Tensor:
    """`sample_tokens` on ranks that each hold a slice of the logits, from token `first`. They share only their best.

    `join` puts the ranks' [rows, n] side by side.
    """
    count, peak = min(most, logits.shape[1]), logits.amax(1, keepdim=True)
    (scores, scored), (values, valued) = penalised(logits, inputs, first).topk(count), logits.topk(count)
    ids = [(local.int() + first).float() for local in (scored, valued)]
    offered = (scores, values, *ids, logits.gather(1, scored.int()), peak, (logits - peak).exp().sum(1, keepdim=True))
    joined = join(torch.cat(offered, dim=1)).unflatten(1, (-1, 5 * count + 2))
    scores, values, scored, valued, unpenalised, peak, total = (
        field.flatten(1) for field in joined.split([count] * 5 + [1, 1], 2)
    )
    top = peak.amax(1, keepdim=True)
    normaliser = top + (total * (peak - top).exp()).sum(1, keepdim=True).log()
    (best, at), (values, ranked) = scores.topk(most), values.topk(most)
    token = _pick(Candidates(best, scored.gather(1, at.int()).int().clamp(max=vocabulary - 1)), inputs, vocabulary)
    logit = torch.where(scored.int() == token, unpenalised, 0.0).sum(1, keepdim=True)
    return _report(token, best[:, :1], logit - normaliser, values - normaliser, valued.gather(1, ranked.int()), inputs)


def pick_largest(logits: Tensor, first: Tensor | int, vocabulary: int, join: Callable[[Tensor], Tensor]) -> Tensor:
    """`sample_from_shards` for rows that are greedy and have no penalty, bias or log-probability -> [rows, 3]"""

    def best(scores: Tensor, ids: Tensor) -> Tensor:
        top = scores.amax(1, keepdim=True)
        return torch.cat((torch.where(scores == top, ids, vocabulary - 1).amin(1, keepdim=True), top), dim=1)

    ids = (torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device) + first).float()
    offered = join(best(logits, ids)).unflatten(1, (-1, 2))
    return pad(best(offered[:, :, BEST_SCORE], offered[:, :, TOKEN]), (0, 1))


def needs_only_the_largest(inputs: SamplingTensors) -> bool:
    """Whether `pick_largest` gives what these rows ask for."""
    asked = inputs.settings[:, 0] > 0, inputs.counts[:, :2], inputs.counts[:, 2] >= 0, inputs.biases
    return not any(field.any() for field in asked)


# The stages.


def penalised(logits: Tensor, inputs: SamplingTensors, first: Tensor | int | None = None) -> Tensor:
    """The logits after the penalties and biases. If `first` is given, they are a slice that begins with that token."""
    repetition, presence, frequency = inputs.settings[:, 4:, None].unbind(1)
    back = torch.arange(inputs.history.shape[1], dtype=torch.int32, device=logits.device)

    def by_token(ids: Tensor, values: Tensor) -> Tensor:
        if first is not None:
            local = (ids - first).clamp(0, logits.shape[1] - 1)
            ids, values = local, torch.where(local == ids - first, values.float(), 0.0)
        return torch.zeros_like(logits).scatter_add(1, ids, values.float())

    seen, times = (by_token(inputs.history, back < inputs.counts[:, column, None]) for column in (0, 1))
    scores = torch.where(seen > 0, torch.where(logits < 0, logits * repetition, logits / repetition), logits)
    return scores - torch.where(times > 0, presence + frequency * times, 0.0) + by_token(inputs.biased, inputs.biases)


def _weigh(scores: Tensor, top: Tensor, inputs: SamplingTensors) -> Tensor:
    """Each token's probability at the row's temperature, relative to that of the best score, `top`."""
    temperature = inputs.settings[:, :1]
    return ((scores - top) / torch.where(temperature > 0, temperature, 1.0)).exp()


def _filter(candidates: Candidates, weights: Tensor, inputs: SamplingTensors) -> Tensor:
    """Which candidates pass top-k, top-p and min-p, in that order. A tie with one that passes also does."""
    (top_k, top_p, min_p), scores = inputs.settings[:, 1:4, None].unbind(1), candidates.scores
    count = scores.shape[1]

    def with_ties(passed: Tensor) -> Tensor:
        return scores >= torch.where(passed, scores, scores[:, :1]).amin(1, keepdim=True)

    in_top_k = with_ties(torch.arange(count, dtype=torch.int32, device=scores.device) < top_k)
    weights = torch.where(in_top_k, weights, 0.0)
    if candidates.omitted is None:  # there are few, and Neuron has no cumsum
        before, total = weights @ weights.new_ones(count, count).triu(1), weights.sum(1, keepdim=True)
    else:
        before, total = pad(weights.cumsum(1), (1, -1)), weights.sum(1, keepdim=True) + candidates.omitted
    return in_top_k & with_ties((before < top_p * total) | (top_p >= 1)) & (weights >= min_p)


def _pick(candidates: Candidates, inputs: SamplingTensors, vocabulary: int) -> Tensor:
    """Sample each row's token, [rows, 1], among the candidates that pass the filters. A tie goes to the lowest id."""
    (scores, ids, _), top = candidates, candidates.scores[:, :1]
    weights = _weigh(scores, top, inputs)
    weights = torch.where(_filter(candidates, weights, inputs), weights, 0.0)
    lanes, places = ids % LANES, quotient(ids, LANES)
    lane = _winning_lane(torch.zeros_like(inputs.noise[:, :LANES]).scatter_add(1, lanes, weights), inputs)
    noisy = torch.where(lanes == lane, weights * inputs.noise.gather(1, LANES + places), -1.0)
    is_random = (inputs.settings[:, :1] > 0) & (top - top == 0)  # not greedy, infinite or NaN
    values = torch.where(is_random, noisy, scores)
    return torch.where(values == values.amax(1, keepdim=True), ids, vocabulary - 1).amin(1, keepdim=True)


def _winning_lane(lane_weights: Tensor, inputs: SamplingTensors) -> Tensor:
    return (lane_weights * inputs.noise[:, :LANES]).topk(1).indices.int()


def _report(
    token: Tensor, top: Tensor, logprob: Tensor, values: Tensor, ranked: Tensor, inputs: SamplingTensors
) -> Tensor:
    """Lay out the result. `values` and `ranked` are the best log-probabilities and their ids."""
    wanted, rank = inputs.counts[:, 2, None], torch.arange(values.shape[1], dtype=torch.int32, device=top.device)
    pairs = torch.where((rank < wanted)[:, :, None], torch.stack((ranked.float(), values), dim=2), 0.0)
    return torch.cat((token.float(), top, torch.where(wanted >= 0, logprob, 0.0), pairs.flatten(1)), dim=1)


# On the host, shapes may follow the data, so the stages are given only the tokens that can matter. The functions after
# `sample_rows` take one row, [1, vocabulary].


@torch.inference_mode()
def sample_rows(logits: NDArray[Any], places: Sequence[int], arrays: Sequence[NDArray[Any]], most: int) -> NDArray[Any]:
    """`sample_tokens` with any top_k, on the logits' rows at `places`. `most` bounds only the log-probabilities."""
    inputs = SamplingTensors._make(map(torch.from_numpy, arrays))
    rows = [torch.from_numpy(logits[place : place + 1]).float() for place in places]
    by_row = [SamplingTensors._make(fields) for fields in zip(*(field.split(1) for field in inputs), strict=True)]
    found = [_candidates(penalised_row(row, each), each) for row, each in zip(rows, by_row, strict=True)]
    scores, ids, omitted = (
        pad_sequence([row[0] for row in field], batch_first=True, padding_value=padding)
        for field, padding in zip(zip(*found, strict=True), (-math.inf, 0, 0), strict=True)
    )
    tokens = _pick(Candidates(scores, ids, omitted), inputs, logits.shape[1])

    logprob, values, ranked = (scores.new_zeros(len(rows), width) for width in (1, most, most))
    for index, count in enumerate(inputs.counts[:, 2].tolist()):
        if count >= 0 and not scores[index, 0].isnan():
            reported = row_logprobs(rows[index], int(tokens[index]), count)
            logprob[index], values[index, :count], ranked[index, :count] = reported
    return _report(tokens, scores[:, :1], logprob, values, ranked, inputs).numpy()


def penalised_row(logits: Tensor, inputs: SamplingTensors) -> Tensor:
    """`penalised`, computed only for the tokens that the history or the biases name."""
    if not (inputs.counts[0, :2].any() or inputs.biases.any()):
        return logits
    named, indices = torch.cat((inputs.history, inputs.biased), dim=1).long().unique(return_inverse=True)
    history, biased = indices.tensor_split([inputs.history.shape[1]], dim=1)
    return logits.index_copy(1, named, penalised(logits[:, named], inputs._replace(history=history, biased=biased)))


def filtered_row(scores: Tensor, inputs: SamplingTensors) -> Tensor:
    """The scores with -inf for the tokens that a filter removes. The best score must be finite."""
    (top_k, top_p, min_p), top = inputs.settings[0, 1:4].tolist(), scores.amax()
    if top_k >= scores.shape[1] and top_p >= 1:
        return scores.masked_fill(_weigh(scores, top, inputs) < min_p, -math.inf) if min_p else scores
    candidates = _candidates(scores, inputs)
    passed = _filter(candidates, _weigh(candidates.scores, top, inputs), inputs)
    return torch.full_like(scores, -math.inf).scatter_(1, candidates.ids, candidates.scores.where(passed, -math.inf))


def row_logprobs(logits: Tensor, token: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The token's log-probability, and the `count` best log-probabilities and their ids, each [count]."""
    normaliser = logits[0].logsumexp(0)
    best, ids = _in_descending_order(logits, logits >= _bound_on_best(logits, max(count, 1)))
    return logits[0, token] - normaliser, best[0, :count] - normaliser, ids[0, :count]


def _candidates(scores: Tensor, inputs: SamplingTensors) -> Candidates:
    """Find a few tokens among which `_pick` samples what it would among all."""
    (temperature, top_k, top_p, min_p), vocabulary = inputs.settings[0, :4].tolist(), scores.shape[1]
    top, omitted = scores.amax(), scores.new_zeros(1, 1)
    if not (temperature > 0 and math.isfinite(top)):
        chosen = scores.isnan() if math.isnan(top) else scores == top
    elif top_k < vocabulary:  # never -inf, at which a mask's tokens all tie
        chosen = scores >= _bound_on_best(scores, int(top_k)).clamp(min=torch.finfo(scores.dtype).min)
    elif top_p < 1:
        weights = _weigh(scores, top, inputs)
        total = float(weights.sum())
        # All tokens lighter than `lightest` together weigh less than what top_p leaves out. Usually fewer are enough.
        lightest = (1 - top_p) * total / vocabulary / 2
        for least in (min(32 * lightest, 1), lightest):
            chosen = weights >= least
            omitted = total - (weights * chosen).sum(1, keepdim=True)
            if omitted <= (1 - top_p) * total:
                break
    else:  # no filter needs an order, so the lane can be chosen first
        weights = _weigh(scores, top, inputs)
        weights = pad(weights * (weights >= min_p) if min_p else weights, (0, -vocabulary % LANES))
        lane = int(_winning_lane(weights.view(1, -1, LANES).sum(1), inputs))
        chosen = scores == top
        chosen[:, lane::LANES] = True
    return Candidates(*_in_descending_order(scores, chosen), omitted)


def _bound_on_best(scores: Tensor, count: int) -> Tensor:
    """A score that the `count` best reach, and few others. It is several times quicker than topk."""
    if count <= _COLUMNS <= scores.shape[1]:
        scores = scores.unfold(1, _COLUMNS, _COLUMNS).amax(1)
    return scores.topk(count, sorted=False).values.amin()


def _in_descending_order(scores: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """The scores and ids of the tokens in a mask. Of two that tie, the lower id comes first."""
    ids = chosen[0].nonzero()[:, 0]
    best, order = scores[:, ids].sort(descending=True, stable=True)
    return best, ids[order]
