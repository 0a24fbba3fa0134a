"""`ops.sample_tokens`, one row a program. A row pays only for the penalties and filters that it uses, with no sort.

Scores are compared as keys: integers that are in the same order.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....ops import sampling
from . import kernel
from .kernel import Kernel, int_tensor, random_tensor

LANES, RANKED = tl.constexpr(sampling.LANES), tl.constexpr(sampling.RANKED)
LOWEST = tl.constexpr(-(2**31) + 1)
PIECE = tl.constexpr(1024)  # of a list that is short as a rule


@triton.jit(do_not_specialize=["vocabulary", "longest", "most_biases"])
def _penalise(logits, scores, times, settings, counts, history, biased, biases, vocabulary, longest, most_biases):
    """Apply penalties and biases to `scores`, which come as a copy of the logits. `times` come as zeros."""
    row = tl.program_id(0).to(tl.int64)
    first_id, settings, history = row * vocabulary, settings + row * 7, history + row * longest
    repeated = tl.minimum(tl.load(counts + row * 3), longest)
    generated = tl.minimum(tl.load(counts + row * 3 + 1), longest)
    for first in range(0, repeated, PIECE):
        is_valid = first + tl.arange(0, PIECE) < repeated
        ids = first_id + tl.load(history + first + tl.arange(0, PIECE), is_valid, 0)
        logit, penalty = tl.load(logits + ids, is_valid, 0.0), tl.load(settings + 4)
        tl.store(scores + ids, tl.where(logit < 0, logit * penalty, tl.div_rn(logit, penalty)), is_valid)
    for first in range(0, generated, PIECE):
        is_valid = first + tl.arange(0, PIECE) < generated
        tl.atomic_add(times + first_id + tl.load(history + first + tl.arange(0, PIECE), is_valid, 0), 1, is_valid)
    tl.debug_barrier()
    for first in range(0, generated, PIECE):
        is_valid = first + tl.arange(0, PIECE) < generated
        ids = first_id + tl.load(history + first + tl.arange(0, PIECE), is_valid, 0)
        count = tl.atomic_xchg(times + ids, 0, is_valid)  # so one of a token's places takes its whole penalty
        tl.atomic_add(scores + ids, -(tl.load(settings + 5) + tl.load(settings + 6) * count), is_valid & (count > 0))
    tl.debug_barrier()
    for first in range(0, most_biases, PIECE):
        at = first + tl.arange(0, PIECE)
        amounts = tl.load(biases + row * most_biases + at, at < most_biases, 0.0)
        ids = first_id + tl.load(biased + row * most_biases + at, at < most_biases, 0)
        tl.atomic_add(scores + ids, amounts, amounts != 0)


@triton.jit
def _key(scores):
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _piece(scores, first, count, SIZE: tl.constexpr):
    at = first + tl.arange(0, SIZE)
    return tl.load(scores + at, at < count, float("-inf"))


@triton.jit
def _weigh(scores, top, temperature, least):
    return tl.where(_key(scores) >= least, tl.exp((scores - top) / temperature), 0.0)


@triton.jit
def _best_after(scores, vocabulary, value, id_, TILE: tl.constexpr):
    """The score and id that rank next after (value, id_), each tile position's best, and whether any is NaN."""
    best, ids = tl.full((TILE,), float("-inf"), tl.float32), tl.full((TILE,), vocabulary - 1, tl.int32)
    has_nan = tl.zeros((TILE,), tl.int32)
    for first in range(0, vocabulary, TILE):
        tile, at = _piece(scores, first, vocabulary, TILE), first + tl.arange(0, TILE)
        is_better = ((tile < value) | ((tile == value) & (at > id_))) & ((tile > best) | ((tile == best) & (at < ids)))
        best, ids = tl.where(is_better, tile, best), tl.where(is_better, at, ids)
        has_nan |= (tile != tile).to(tl.int32)
    top = tl.max(best)
    return top, tl.min(tl.where(best == top, ids, vocabulary - 1)), best, tl.max(has_nan) > 0


@triton.jit
def _total(scores, vocabulary, top, temperature, least, TILE: tl.constexpr):
    sums = tl.zeros((TILE,), tl.float32)
    for first in range(0, vocabulary, TILE):
        sums += _weigh(_piece(scores, first, vocabulary, TILE), top, temperature, least)
    return tl.sum(sums)


@triton.jit
def _shortlist(scores, listed, vocabulary, least, TILE: tl.constexpr):
    """Copy the scores whose keys reach `least` to `listed`, and return their number."""
    tl.debug_barrier()
    count = 0
    for first in range(0, vocabulary, TILE):
        tile = _piece(scores, first, vocabulary, TILE)
        is_listed = (_key(tile) >= least) & (tile > float("-inf"))
        tl.store(listed + count + tl.cumsum(is_listed.to(tl.int32)) - 1, tile, is_listed)
        count += tl.sum(is_listed.to(tl.int32))
    tl.debug_barrier()
    return count


@triton.jit
def _threshold(listed, count, goal, top, temperature, IS_WEIGHED: tl.constexpr):
    """The highest key from which the scores' number, or their weight, reaches the goal. It is found a bit at a time."""
    found, step = tl.full((), -(2**31), tl.int64), tl.full((), 2**31, tl.int64)
    for _ in range(32):
        key, sums = (found + step).to(tl.int32), tl.zeros((PIECE,), tl.float32)
        for first in range(0, count, PIECE):
            piece = _piece(listed, first, count, PIECE)
            sums += _weigh(piece, top, temperature, key) if IS_WEIGHED else (_key(piece) >= key).to(tl.float32)
        found, step = tl.where(tl.sum(sums) >= goal, found + step, found), step >> 1
    return found.to(tl.int32)


@triton.jit
def _pick(scores, noise, vocabulary, top, temperature, least, min_p, TILE: tl.constexpr, PLACES: tl.constexpr):
    """Pick a token by the Gumbel-max trick: first a lane, and then a place within it."""
    sums = tl.zeros((TILE,), tl.float32)
    for first in range(0, vocabulary, TILE):
        weights = _weigh(_piece(scores, first, vocabulary, TILE), top, temperature, least)
        sums += tl.where(weights >= min_p, weights, 0.0)
    lane = tl.argmax(tl.sum(tl.reshape(sums, (TILE // LANES, LANES)), 0) * tl.load(noise + tl.arange(0, LANES)), 0)
    ids = lane + LANES * tl.arange(0, PLACES)
    in_lane = _weigh(tl.load(scores + ids, ids < vocabulary, float("-inf")), top, temperature, least)
    noisy = tl.where(in_lane >= min_p, in_lane, 0.0) * tl.load(
        noise + LANES + tl.arange(0, PLACES), ids < vocabulary, 0.0
    )
    return lane + LANES * tl.argmax(noisy, 0)


@triton.jit(do_not_specialize=["most", "max_top_k"])
def _sample(
    logits, scores, listed, settings, counts, noise, out, most, max_top_k,
    VOCABULARY: tl.constexpr, TILE: tl.constexpr, PLACES: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits, scores, listed = logits + row * VOCABULARY, scores + row * VOCABULARY, listed + row * VOCABULARY
    settings, out = settings + row * 7, out + row * (RANKED + 2 * most)
    temperature, top_k, top_p = tl.load(settings), tl.minimum(tl.load(settings + 1), max_top_k), tl.load(settings + 2)
    top, token, peaks, has_nan = _best_after(scores, VOCABULARY, float("inf"), -1, TILE)
    if (temperature > 0) & (tl.abs(top) < float("inf")) & ~has_nan:
        least = tl.full((), LOWEST, tl.int32)
        if top_k < VOCABULARY:
            if VOCABULARY > TILE:  # the k-th of those peaks is no higher than the k-th score
                tl.store(listed + tl.arange(0, TILE), peaks)
                tl.debug_barrier()
                least = _threshold(listed, TILE, top_k, top, temperature, False)
            least = _threshold(listed, _shortlist(scores, listed, VOCABULARY, least, TILE), top_k, top, 1.0, False)
        if top_p < 1:
            total = _total(scores, VOCABULARY, top, temperature, least, TILE)
            # All that are lighter than this together weigh less than what top_p leaves out.
            least = tl.maximum(least, _key(top + temperature * tl.log((1 - top_p) * total / (2 * VOCABULARY))))
            count = _shortlist(scores, listed, VOCABULARY, least, TILE)
            least = tl.maximum(least, _threshold(listed, count, top_p * total, top, temperature, True))
            least = tl.minimum(least, _key(top))
        row_noise = noise + row * (LANES + (VOCABULARY + LANES - 1) // LANES)
        token = _pick(scores, row_noise, VOCABULARY, top, temperature, least, tl.load(settings + 3), TILE, PLACES)
    tl.store(out, token.to(tl.float32))
    tl.store(out + 1, tl.where(has_nan, float("nan"), top))

    wanted = tl.minimum(tl.load(counts + row * 3 + 2), most)
    if wanted >= 0:
        value, id_, _, _ = _best_after(logits, VOCABULARY, float("inf"), -1, TILE)
        normaliser = value + tl.log(_total(logits, VOCABULARY, value, 1.0, LOWEST, TILE))
        tl.store(out + 2, tl.load(logits + token) - normaliser)
        for rank in range(wanted):
            tl.store(out + RANKED + 2 * rank, id_.to(tl.float32))
            tl.store(out + RANKED + 2 * rank + 1, value - normaliser)
            following = _best_after(logits, VOCABULARY, value, id_, TILE)
            value, id_ = following[0], following[1]


def sample(logits: Tensor, inputs: sampling.SamplingTensors, most: int, max_top_k: int) -> Tensor:
    """`ops.sample_tokens`, except that `most` bounds only the log-probabilities, and `max_top_k` only top_k."""
    (rows, vocabulary), (settings, counts, history, biased, biases, noise) = logits.shape, inputs
    scores, scratch = logits.clone(), torch.zeros_like(logits)
    out = logits.new_zeros((rows, sampling.RANKED + 2 * most))
    kernel.launch(
        _penalise, (rows,), logits, scores, scratch.view(torch.int32), settings, counts, history, biased, biases,
        vocabulary, history.shape[1], biased.shape[1],
    )  # fmt: skip
    places = triton.next_power_of_2(triton.cdiv(vocabulary, sampling.LANES))
    kernel.launch(
        _sample, (rows,), logits, scores, scratch, settings, counts, noise, out, most, max_top_k,
        VOCABULARY=vocabulary, TILE=min(places, 32) * sampling.LANES, PLACES=places, num_warps=16,
    )  # fmt: skip
    return out


def _run(_: None, logits: Tensor, *rest: Any) -> Tensor:
    return sample(logits, sampling.SamplingTensors(*rest[:-1]), rest[-1], rest[-1])


def _trial(logits: Tensor, *rest: Any) -> tuple[Any, ...]:
    """A test input: a greedy row with every penalty, and a row with every filter."""
    vocabulary, most = logits.shape[1], rest[-1]
    scores = 3 * random_tensor(logits, 2, vocabulary)
    best = scores.topk(min(2, vocabulary)).indices.int()[:, [0, -1, 0]].contiguous()
    settings = logits.new_tensor([[0, 1, 1, 0, 1.3, 0.5, 0.25], [1.5, most, 0.9, 0.01, 1, 0, 0]])
    noise = random_tensor(logits, 2, sampling.noise_width(vocabulary)).exp()
    return (
        scores,
        settings,
        int_tensor(logits, [[3, 2, most], [0, 0, 0]]),
        best,
        best,
        random_tensor(logits, 2, 3),
        noise,
        most,
    )


def _agrees(actual: Tensor, expected: Tensor, _: None) -> bool:
    return torch.allclose(actual, expected, rtol=0, atol=1e-3)


SAMPLE = Kernel(lambda *_: None, _run, _trial, _agrees)
