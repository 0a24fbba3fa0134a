"""Drawing tokens on the device.

A draw is a race. Token i weighs w[i], runs in lane i % LANES and has the place i // LANES in it. The lane whose weight
times its noise is largest wins, and within it the token whose weight times its place's noise is. With noise that is one
over an exponential variable, token i wins with probability w[i] / sum(w).
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from .graph import Operand
from .library import op, quotient

LANES = 256
RULED_OUT = -1e30  # as a bias: a Neuron graph takes no infinity
TOKEN, BEST_SCORE, LOGPROB, RANKED = range(4)  # columns of the result
FEW_BIASES = 512  # a static graph takes this many a row


class SamplingTensors(NamedTuple):
    """What each row's token depends on besides its logits."""

    settings: Tensor  # [rows, 7] temperature (0 is greedy), top_k, top_p, min_p; repetition, presence and frequency
    counts: Tensor  # [rows, 3] int32: tokens of the history under the repetition penalty, under the others; logprobs
    history: Tensor  # [rows, any] int32: the sequence's tokens, the last one first
    biased: Tensor  # [rows, any] int32: token ids
    biases: Tensor  # as `biased`, with 0 at padding
    noise: Tensor  # [rows, noise_width]: for the lanes, then for the places


# `sample_tokens` for the host, with any top_k. It takes logits, the row of each draw, Draws as arrays, and `most`.
HostKernel = Callable[[NDArray[Any], Sequence[int], Sequence[NDArray[Any]], int], NDArray[Any]]


def noise_width(vocabulary: int) -> int:
    return LANES + -(-vocabulary // LANES)


def sampling_operands(rows: str, vocabulary: int) -> tuple[Operand, ...]:
    """The shapes of Draws, with this name for the number of rows."""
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
    """Apply the penalties and biases, and draw from the `most` best scores as far as the filters keep them.

    logits[rows, vocabulary], and Draws -> [rows, 3 + 2 * most]

    A row of the result holds the token, the best score, the token's log-probability, and then pairs of an id and a
    log-probability for as many of the best logits as were asked for. -1 asks for none, not even the token's. What
    wasn't asked for is 0. If the best score is NaN, the token is some valid id.
    """
    draws = SamplingTensors(settings, counts, history, biased, biases, noise)
    best, ids = penalised(logits, draws).topk(most)
    token, logprobs = _race(best, ids.int(), draws, logits.shape[1]), logits.log_softmax(1)
    return _report(token, best, logprobs.gather(1, token.long()), *logprobs.topk(most), draws)


def sample_from_shards(
    logits: Tensor, draws: SamplingTensors, most: int, first: Tensor, vocabulary: int, join: Callable[[Tensor], Tensor]
) -> Tensor:
    """`sample_tokens` on ranks that each hold a slice of the logits, from token `first`. They share only their best.

    `join` puts the ranks' [rows, n] side by side.
    """
    width = logits.shape[1]
    count, peak = min(most, width), logits.amax(1, keepdim=True)
    (scores, scored), (values, valued) = penalised(logits, draws, first).topk(count), logits.topk(count)
    ids = [(own.int() + first).float() for own in (scored, valued)]
    offered = (scores, values, *ids, logits.gather(1, scored), peak, (logits - peak).exp().sum(1, keepdim=True))
    joined = join(torch.cat(offered, dim=1)).unflatten(1, (-1, 5 * count + 2))
    scores, values, scored, valued, plain, peak, total = (
        own.flatten(1) for own in joined.split([count] * 5 + [1, 1], 2)
    )
    top = peak.amax(1, keepdim=True)
    normaliser = top + (total * (peak - top).exp()).sum(1, keepdim=True).log()
    (best, at), (values, ranked) = scores.topk(most), values.topk(most)
    token = _race(best, scored.gather(1, at).int().clamp(max=vocabulary - 1), draws, vocabulary)
    own = torch.where(scored.int() == token, plain, 0.0).sum(1, keepdim=True)
    return _report(token, best, own - normaliser, values - normaliser, valued.gather(1, ranked), draws)


def penalised(logits: Tensor, draws: SamplingTensors, first: Tensor | int | None = None) -> Tensor:
    """With the penalties and biases. If `first` is given, the logits are a slice that begins with that token."""
    repetition, presence, frequency = draws.settings[:, 4:, None].unbind(1)
    back = torch.arange(draws.history.shape[1], dtype=torch.int32, device=logits.device)

    def spread(ids: Tensor, values: Tensor) -> Tensor:
        if first is not None:
            own = (ids - first).clamp(0, logits.shape[1] - 1)
            ids, values = own, torch.where(own == ids - first, values.float(), 0.0)
        return torch.zeros_like(logits).scatter_add(1, ids.long(), values.float())

    seen, times = (spread(draws.history, back < draws.counts[:, column, None]) for column in (0, 1))
    scores = torch.where(seen > 0, torch.where(logits < 0, logits * repetition, logits / repetition), logits)
    return scores - torch.where(times > 0, presence + frequency * times, 0.0) + spread(draws.biased, draws.biases)


def _race(best: Tensor, ids: Tensor, draws: SamplingTensors, vocabulary: int) -> Tensor:
    """The best scores in order and their ids, [rows, most] -> the token, [rows, 1]"""
    (temperature, top_k, top_p, min_p), noise, most = draws.settings[:, :4, None].unbind(1), draws.noise, best.shape[1]
    top, rank = best[:, :1], torch.arange(most, dtype=torch.int32, device=best.device)
    weights = ((best - top) / torch.where(temperature > 0, temperature, 1.0)).exp()
    weights = torch.where(best >= _least(best, rank < top_k), weights, 0.0)
    before = weights @ weights.new_ones(most, most).triu(1)
    in_nucleus = (before < top_p * weights.sum(1, keepdim=True)) | (top_p >= 1)
    weights = torch.where((best >= _least(best, in_nucleus)) & (weights >= min_p), weights, 0.0)

    lane = ids % LANES
    lane_weights = torch.zeros_like(noise[:, :LANES]).scatter_add(1, lane.long(), weights)
    won = lane == (lane_weights * noise[:, :LANES]).topk(1).indices.int()
    finish = torch.where(won, weights * noise.gather(1, (LANES + quotient(ids, LANES)).long()), -1.0)
    standing = torch.where((temperature > 0) & (top - top == 0), finish, best)
    return torch.where(standing == standing.amax(1, keepdim=True), ids, vocabulary - 1).amin(1, keepdim=True)


def _report(
    token: Tensor, best: Tensor, logprob: Tensor, values: Tensor, ranked: Tensor, draws: SamplingTensors
) -> Tensor:
    wanted, rank = draws.counts[:, 2, None], torch.arange(best.shape[1], dtype=torch.int32, device=best.device)
    pairs = torch.where((rank < wanted)[:, :, None], torch.stack((ranked.float(), values), dim=2), 0.0)
    return torch.cat((token.float(), best[:, :1], torch.where(wanted >= 0, logprob, 0.0), pairs.flatten(1)), dim=1)


def _least(best: Tensor, kept: Tensor) -> Tensor:
    """The lowest score that is kept. Whatever ties with it is kept too."""
    return torch.where(kept, best, best[:, :1]).amin(1, keepdim=True)
