"""Quantizing to 4 bits with knowledge of a matrix's inputs, by GPTQ (Frantar et al., 2022).

A row's weights are rounded one after another, and those still to come make up for the error so far in the row's output.
"""

import torch
from torch import Tensor
from torch.nn import functional

from .matrix import Quantized, from_codes, join_rows, round_scales_up
from .scheme import Scheme

_SHRINKAGE = 0.1  # of the inputs' correlations towards none, since a little text shows some that are chance
_FLOOR = 0.01  # of the median input's energy, for inputs that the text leaves silent
_RANGE_SHARES = (1.0, 0.96, 0.92, 0.88, 0.84)  # of a group's range, that its codes are tried over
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
    errors = rows.T[order]  # each step's weights, until it has been taken
    codes, groups = torch.empty_like(errors), (order // scheme.group).tolist()
    steps, lowest, highest = (part.T.contiguous().unbind() for part in (scales, -zeros, 2**scheme.bits - 1 - zeros))
    for first in range(0, len(errors), _STEPS_AT_ONCE):
        block = slice(first, first + _STEPS_AT_ONCE)
        targets = torch.addmm(errors[block], feedback[block, :first], errors[:first])
        for at, target in enumerate(targets, first):
            group = groups[at]
            target.addmv_(errors[first:at].T, feedback[at, first:at])
            code = torch.div(target, steps[group], out=codes[at]).round_().clamp_(lowest[group], highest[group])
            errors[at].addcmul_(code, steps[group], value=-1)
    in_place = codes[order.argsort()].T + zeros.repeat_interleave(scheme.group, 1)[:, : len(order)]
    return from_codes(scheme, in_place.to(torch.uint8), scales.bfloat16(), zeros.to(torch.uint8))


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
