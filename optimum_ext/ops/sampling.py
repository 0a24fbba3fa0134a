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

from .library import op, quotient

LANES = 256
RULED_OUT = -1e30  # as a bias: a Neuron graph takes no infinity
TOKEN, BEST_SCORE, LOGPROB, RANKED = range(4)  # columns of the result
FEW_BIASES = 512  # a static graph takes this many a row


class Draws(NamedTuple):
    """What each row's token depends on besides its logits."""

    settings: Tensor  # [rows, 7] temperature (0 is greedy), top_k, top_p, min_p; repetition, presence and frequency
    counts: Tensor  # [rows, 3] int32: tokens of the history under the repetition penalty, under the others; logprobs
    history: Tensor  # [rows, any] int32: the sequence's tokens, the last one first
    biased: Tensor  # [rows, any] int32: token ids
    biases: Tensor  # as `biased`, with 0 at padding
    noise: Tensor  # [rows, noise_width]: for the lanes, then for the places


# `draw_tokens` for the host, with any top_k. It takes logits, the row of each draw, Draws as arrays, and `most`.
HostKernel = Callable[[NDArray[Any], Sequence[int], Sequence[NDArray[Any]], int], NDArray[Any]]


def noise_width(vocabulary: int) -> int:
    return LANES + -(-vocabulary // LANES)


@op(lambda logits, *others: logits.new_empty((logits.shape[0], RANKED + 2 * others[-1])))
def draw_tokens(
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
    vocabulary = logits.shape[1]
    temperature, top_k, top_p, min_p, repetition, presence, frequency = settings[:, :, None].unbind(1)
    back = torch.arange(history.shape[1], dtype=torch.int32, device=logits.device)

    def spread(ids: Tensor, values: Tensor) -> Tensor:
        return torch.zeros_like(logits).scatter_add(1, ids.long(), values.float())

    seen, times = (spread(history, back < counts[:, column, None]) for column in (0, 1))
    scores = torch.where(seen > 0, torch.where(logits < 0, logits * repetition, logits / repetition), logits)
    scores = scores - torch.where(times > 0, presence + frequency * times, 0.0) + spread(biased, biases)

    best, ids = scores.topk(most)
    ids, top, rank = ids.int(), best[:, :1], torch.arange(most, dtype=torch.int32, device=logits.device)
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
    token = torch.where(standing == standing.amax(1, keepdim=True), ids, vocabulary - 1).amin(1, keepdim=True)

    logprobs, wanted = logits.log_softmax(1), counts[:, 2, None]
    own = torch.where(wanted >= 0, logprobs.gather(1, token.long()), 0.0)
    values, ranked = logprobs.topk(most)
    pairs = torch.where((rank < wanted)[:, :, None], torch.stack((ranked.float(), values), dim=2), 0.0)
    return torch.cat((token.float(), top, own, pairs.flatten(1)), dim=1)


def _least(best: Tensor, kept: Tensor) -> Tensor:
    """The lowest score that is kept. Whatever ties with it is kept too."""
    return torch.where(kept, best, best[:, :1]).amin(1, keepdim=True)
