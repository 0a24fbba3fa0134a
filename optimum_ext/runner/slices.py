"""Drawing tokens on the host when each rank has a slice of the logits.

It is `sampler.pick`, with sums over the ranks in place of sums over the vocabulary. A filter's threshold is found from
histograms, so whatever the parameters, a rank shares at most a few thousand numbers a row.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..backends.backend import RankLinks
from ..ops.collectives import Collectives
from ..ops.sampling import BEST_SCORE, LANES, LOGPROB, RANKED, TOKEN, SamplingTensors, penalised
from ..plan.plan import Plan

Array = NDArray[Any]

_DIGITS = ((22, 10), (11, 11), (0, 11))  # of a float's bits: each one's shift and width


@dataclass(frozen=True)
class Slices:
    """All the ranks make the same calls, and get the same results."""

    ranks: Collectives
    vocabulary: int
    device: torch.device  # of the collectives

    @classmethod
    def of(cls, plan: Plan, links: RankLinks | None, device: torch.device) -> "Slices | None":
        head = plan.shard.head.layer
        return cls(links.stage, head.vocabulary, device) if links and head.ranks.count > 1 else None

    def whole(self, logits: Tensor) -> Tensor:
        """For a caller who wants them."""
        return torch.from_numpy(np.concatenate(self._each(logits.numpy()), axis=1)[:, : self.vocabulary])

    @np.errstate(all="ignore")
    def draw(self, logits: Array, places: Sequence[int], draws: Sequence[Array], most: int) -> Array:
        """A HostKernel."""
        settings, counts, _, _, biases, noise = draws
        scores = logits = logits[list(places)]
        first, rows = self.ranks.index * logits.shape[1], np.arange(len(logits))
        if counts[:, :2].any() or biases.any():
            scores = penalised(
                torch.from_numpy(logits), SamplingTensors._make(map(torch.from_numpy, draws)), first
            ).numpy()
        result = np.zeros((len(logits), RANKED + 2 * most), np.float32)
        result[:, TOKEN], result[:, BEST_SCORE] = self._best(scores, np.arange(first, first + logits.shape[1])[None])
        if len(own := rows[(settings[:, 0] > 0) & np.isfinite(result[:, BEST_SCORE])]):
            weights = self._filter(scores[own], result[own, BEST_SCORE, None], settings[own])
            result[own, TOKEN] = self._race(weights, noise[own], first)
        if len(own := rows[counts[:, 2] >= 0]):
            result[own, LOGPROB:] = self._logprobs(logits[own], result[own, TOKEN].astype(np.intp), first, most)
        return result

    def _each(self, own: Array) -> Array:
        """[rows, n] -> [ranks, rows, n]"""
        every = self.ranks.gather(torch.from_numpy(np.ascontiguousarray(own, np.float32)).to(self.device))
        return every.cpu().numpy().reshape(-1, *own.shape)

    def _best(self, scores: Array, ids: Array) -> Array:
        """-> the id of each row's best score, and that score. NaN counts as the largest."""
        rows, at = np.arange(len(scores)), scores.argmax(1)
        each = self._each(np.stack((np.broadcast_to(ids, scores.shape)[rows, at], scores[rows, at]), axis=1))
        return each[each[:, :, 1].argmax(0), rows].T

    def _filter(self, scores: Array, top: Array, settings: Array) -> Array:
        """-> weights, of which the best token's is 1"""
        temperature, top_k, top_p, min_p = settings[:, :4].T
        weights = np.exp((scores - top) / temperature[:, None])
        if (own := top_k < self.vocabulary).any():
            weights[own] *= self._reaching(scores[own], None, top_k[own])
        if (own := top_p < 1).any():
            totals = self._each(weights[own].sum(1, keepdims=True)).sum(0)[:, 0]
            weights[own] *= self._reaching(weights[own], weights[own], top_p[own] * totals)
        return np.where(weights >= min_p[:, None], weights, 0)

    def _reaching(self, values: Array, masses: Array | None, targets: Array) -> Array:
        """Which are among a row's fewest largest values whose masses, or else count, reach its target. Ties are too."""
        bits = (values + np.float32(0)).view(np.uint32)
        keys = np.where(bits >> 31, ~bits, bits | np.uint32(1 << 31))  # which are in the order of the values
        rows, left, least = np.arange(len(keys)), targets.astype(np.float64), np.zeros(len(keys), np.uint32)
        row, column = np.nonzero(np.ones_like(keys) if masses is None else masses)
        for shift, width in _DIGITS:
            digits, size = (keys[row, column] >> shift) % (1 << width), 1 << width
            own = np.bincount(row * size + digits, None if masses is None else masses[row, column], len(keys) * size)
            downward = self._each(own.reshape(-1, size)).sum(0, dtype=np.float64)[:, ::-1]
            reached, left = downward.cumsum(1), np.maximum(left, np.finfo(np.float64).tiny)
            at = (reached >= np.minimum(left, reached[:, -1])[:, None]).argmax(1)
            left -= (reached - downward)[rows, at]
            least |= (size - 1 - at).astype(np.uint32) << shift
            is_close = digits == size - 1 - at[row]
            row, column = row[is_close], column[is_close]
        return keys >= least[:, None]

    def _race(self, weights: Array, noise: Array, first: int) -> Array:
        rows, before = np.arange(len(weights)), first % LANES
        grid = np.pad(weights, ((0, 0), (before, -(before + weights.shape[1]) % LANES))).reshape(len(rows), -1, LANES)
        lane = (self._each(grid.sum(1)).sum(0) * noise[:, :LANES]).argmax(1)
        places = first // LANES + np.arange(grid.shape[1])
        luck = noise[:, np.minimum(LANES + places, noise.shape[1] - 1)]  # what lies beyond is padding
        return self._best(grid[rows, :, lane] * luck, places * LANES + lane[:, None])[0]

    def _logprobs(self, logits: Array, tokens: Array, first: int, most: int) -> Array:
        """-> the token's, and then pairs of an id and its own"""
        width, rows, peak = logits.shape[1], np.arange(len(logits)), logits.max(1)
        best = np.sort(np.argpartition(-logits, min(most, width - 1))[:, :most])
        sums = np.stack((peak + np.log(np.exp(logits - peak[:, None]).sum(1)), logits[rows, tokens % width]), axis=1)
        each = self._each(np.concatenate((sums, np.take_along_axis(logits, best, 1), best + first), axis=1))
        normaliser = np.logaddexp.reduce(each[:, :, 0])[:, None]
        values, ids = (np.concatenate(own, axis=1) for own in np.split(each[:, :, 2:], 2, axis=2))
        order = np.argsort(-values, kind="stable")[:, :most]
        pairs = np.stack([np.take_along_axis(own, order, 1) for own in (ids, values - normaliser)], axis=2)
        return np.concatenate((each[tokens // width, rows, 1:2] - normaliser, pairs.reshape(len(rows), -1)), axis=1)
