"""How far from the reference is too far.

What rounding does to logits depends on the model, by orders of magnitude. So it is measured: the reference runs again
with its weights and activations rounded to the dtype, and its errors, the noise, set the tolerance.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..modeling.layers.experts import Router
from ..ops.graph import Weights

LOGIT_FLOOR, HIDDEN_FLOOR = 1e-3, 3e-4  # all that float32 is allowed
# A fault may touch only tokens whose logits aren't compared, as one expert's does. So it fails a stage if more than
# this share of all tokens comes out of it beyond this floor.
STRAY_SHARE, STRAY_FLOOR = 0.005, 0.01
_TYPICAL_FACTOR, _WORST_FACTOR, _TIE_FACTOR = 3, 5, 6
_TIE_FLOOR = 1e-4
_GATE_JUMP = 0.1
# A token that went to other experts may have any logits of the same size, and later tokens attend to it.
_TIPPED_TIE, _AFTER_A_TIPPED_TIE = 2.0, 0.3


def hidden_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """[tokens, width] -> [tokens], each the length of the difference over the length of what was expected."""
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf)


def logit_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """About their means, since a shift of all logits changes nothing."""
    return hidden_errors(actual - actual.mean(-1, keepdim=True), expected - expected.mean(-1, keepdim=True))


class Tolerance(NamedTuple):
    typical: float  # for the median of some tokens' errors
    worst: float  # for each of them

    @classmethod
    def of(cls, own_noise: Tensor, all_noise: Tensor, floor: float) -> "Tolerance":
        """From the noise at those tokens, and at all that were measured."""
        typical = max(own_noise.median().item(), all_noise.median().item())
        return cls(floor + _TYPICAL_FACTOR * typical, floor + _WORST_FACTOR * all_noise.max().item())

    def with_tipped_ties(self, all_through: bool) -> "Tolerance":
        """For routing that can't be followed: any one token may be far off, and all that come after it somewhat."""
        return Tolerance(max(self.typical, _AFTER_A_TIPPED_TIE * all_through), max(self.worst, _TIPPED_TIE))

    def is_exceeded_by(self, errors: Tensor) -> bool:
        return errors.median().item() > self.typical or errors.max().item() > self.worst


def routing_ties(router: Router, weights: Weights, logits: Tensor, noisy_logits: Tensor) -> Tensor:
    """[tokens, experts] -> [tokens], true where a nudge of the size of the noise would send a token elsewhere."""
    noise = (noisy_logits - logits).std(-1, keepdim=True, correction=0)
    nudge = _TIE_FLOOR * logits.abs().amax(-1, keepdim=True) + _TIE_FACTOR * noise.maximum(noise.median())
    choice = router.choose(weights, logits)
    ranks = logits.argsort(descending=True).argsort().clamp(max=router.top_k + 1)
    ties = torch.zeros(len(logits), dtype=torch.bool)
    # Against the chosen; and narrowing or widening the best experts' gaps, for a router with a threshold on those.
    for direction in (0.5 - choice.chosen, ranks, -ranks):
        other = router.choose(weights, logits + nudge * direction)
        jumps = (router.weigh(other) - router.weigh(choice)).abs() > _GATE_JUMP + nudge
        ties |= ((other.chosen != choice.chosen) | jumps).any(-1)
    return ties
