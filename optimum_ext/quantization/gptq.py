"""Quantizing to 4 bits with knowledge of a matrix's inputs, by GPTQ (Frantar et al., 2022).

A row's weights are rounded one after another, and those still to come make up for the error so far in the row's output.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from .matrix import Quantized, from_codes, join_rows, round_scales_up
from .scheme import Scheme

_SHRINKAGE = 0.1  # of the inputs' correlations towards none, since a little text shows some that are chance
_FLOOR = 0.01  # of the median input's energy, for inputs that the text leaves silent
_RANGE_SHARES = (1.0, 0.96, 0.92, 0.88, 0.84)  # of a group's range, that its codes are tried over
# In quantization steps. Beside a massive activation, GPTQ can give up a whole row to serve one token. A row whose
# root-mean-square error is past the first of these is quantized again, with no weight shifted by more than the second.
MOST_ROW_ERROR, _MOST_SHIFT = 1.5, 1.0
_STEPS_AT_ONCE = 64
_VALUES_AT_ONCE = 1 << 24


def quantize_for_inputs(weight: Tensor, scheme: Scheme, moments: Tensor) -> Quantized[Tensor]:
    """Quantize weight[columns, depth], given the sum of its inputs' outer products, [depth, depth]."""
    energy = moments.diagonal()
    energy = energy + (_FLOOR * energy.median()).clamp(min=1e-6 * float(energy.mean()) or 1.0)
    order = energy.argsort(descending=True, stable=True)  # the inputs that matter most get the most help
    feedback = _feedback(moments, energy, order)
    pieces = weight.split(max(1, _VALUES_AT_ONCE // weight.shape[1]))
    return join_rows([_quantize(rows.float(), scheme, energy, order, feedback) for rows in pieces])


def _feedback(moments: Tensor, energy: Tensor, order: Tensor) -> Tensor:
    """[depth, depth]: how much of the error at each earlier step is added to the weight at each step."""
    backwards = order.flip(0)
    norms = energy[backwards].rsqrt()
    correlations = moments[backwards][:, backwards].mul_(norms).mul_(norms[:, None] * (1 - _SHRINKAGE))
    factor = torch.linalg.cholesky(correlations.fill_diagonal_(1)).div_(norms[:, None]).flip(0, 1)
    return (factor / factor.diagonal()).T.contiguous()


def _quantize(rows: Tensor, scheme: Scheme, energy: Tensor, order: Tensor, feedback: Tensor) -> Quantized[Tensor]:
    scales, zeros = _choose_grids(rows, scheme, energy)
    groups, top = order // scheme.group, 2**scheme.bits - 1
    weights, steps, lowest = rows.T[order], scales.T[groups], -zeros.T[groups]
    codes, errors = _round_in_order(weights, steps, lowest, top, feedback, math.inf)
    if (far := errors.norm(dim=0) > MOST_ROW_ERROR * steps.norm(dim=0)).any():
        codes[:, far], _ = _round_in_order(weights[:, far], steps[:, far], lowest[:, far], top, feedback, _MOST_SHIFT)
    in_place = codes.sub_(lowest)[order.argsort()].T
    return from_codes(scheme, in_place.to(torch.uint8).contiguous(), scales.bfloat16(), zeros.to(torch.uint8))


def _round_in_order(
    weights: Tensor, steps: Tensor, lowest: Tensor, top: int, feedback: Tensor, most_shift: float
) -> tuple[Tensor, Tensor]:
    """Each weight's code less its zero, and its error. They and the first three arguments are [depth, columns]."""
    codes, errors = torch.empty_like(weights), weights.clone()
    for first in range(0, len(weights), _STEPS_AT_ONCE):
        for at, shift in enumerate(feedback[first : first + _STEPS_AT_ONCE, :first] @ errors[:first], first):
            shift.addmv_(errors[first:at].T, feedback[at, first:at]).div_(steps[at]).clamp_(-most_shift, most_shift)
            code = torch.addcdiv(shift, weights[at], steps[at], out=codes[at])
            code.round_().clamp_(lowest[at], lowest[at] + top)
            errors[at].addcmul_(code, steps[at], value=-1)
    return codes, errors


def _choose_grids(rows: Tensor, scheme: Scheme, energy: Tensor) -> tuple[Tensor, Tensor]:
    """The scales and zeros, [columns, groups], that give plain rounding the least error in the output."""
    top = 2**scheme.bits - 1
    groups, weights = (
        functional.pad(each, (0, -len(energy) % scheme.group)).unflatten(-1, (-1, scheme.group))
        for each in (rows, energy)
    )
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    tried = []
    for share in _RANGE_SHARES:
        scales = round_scales_up((high / top - low / top) * share)
        zeros = (top / 2 - (low + high) / 2 / scales).round().clamp(0, top)
        misses = (groups / scales).round_().clamp_(-zeros, top - zeros).mul_(scales).sub_(groups)
        tried.append(torch.stack((misses.square_().mul_(weights).sum(2), scales[..., 0], zeros[..., 0])))
    costs, scales, zeros = torch.stack(tried, 1)
    best = costs.argmin(0, keepdim=True)
    return scales.gather(0, best)[0], zeros.gather(0, best)[0]
