"""A mixture's experts as a Neuron program has them: a few batched products, whatever the number of experts.

| the step has | the products run |
|---|---|
| fewer assignments than experts | each assignment, on its expert's gathered weights |
| few tokens | every expert on every token |
| many tokens | every expert on a block of its own tokens, and then blocks of those left over, on gathered weights |
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from ... import ops
from ...ops import quantized
from ...ops.experts import Activation
from ...ops.library import quotient
from ...quantization.matrix import Matrix
from .attention import indices
from .products import product

_LEAST_BLOCK = 16
_FULL_BLOCK = 128  # the tensor engine's width. Below it a product waits for its weights, so padding costs little
_COUNTED_AT_ONCE = 256


@dataclass(frozen=True)
class Experts:
    stacks: list[Matrix]  # the gate matrices, any up matrices, and the down matrices
    activation: Activation
    top_k: int
    scales_input: bool

    def __call__(self, x: Tensor, gates: Tensor, capacity: Tensor | None, share: float) -> Tensor:
        """x[tokens, hidden], gates[tokens, experts] -> [tokens, hidden]"""
        tokens, experts = gates.shape
        assignments = tokens * self.top_k
        if assignments < experts:
            which, weights = self._assignments(gates)
            return self._total(self._run(self._inputs(x, weights)[:, None], which), weights)
        mean = assignments / experts
        block = 2 ** math.ceil(math.log2(max(mean, min(2 * mean, _FULL_BLOCK), _LEAST_BLOCK)))
        extra = (assignments - 1) // block  # the most blocks that any routing needs beyond each expert's first
        if capacity is not None:
            room = len(capacity) * math.ceil(tokens // len(capacity) * share * (1 + 1e-9))
            if experts * room <= (experts + extra) * block:
                block, extra = room, 0
        if experts * tokens <= (experts + extra) * block:
            weights = gates.T[:, :, None]
            rows = x * weights if self.scales_input else x.to(self.stacks[0].dtype).expand(experts, -1, -1)
            return self._weighed(self._run(rows, None), weights).sum(0)
        return self._blockwise(x, gates, block, extra)

    def _blockwise(self, x: Tensor, gates: Tensor, block: int, extra: int) -> Tensor:
        (tokens, experts), (which, weights) = gates.shape, self._assignments(gates)
        in_place, slots, places = experts * block, (experts + extra) * block, self._places(gates, which)
        marks = gates.new_zeros(tokens * experts).index_put((places,), (weights != 0).float()).view(tokens, experts)
        turn = _count_before(marks).flatten().index_select(0, places).int()  # among its expert's tokens
        slot = which * block + turn
        if extra:
            needed = ((marks.sum(0, keepdim=True) - 1) / block).floor().clamp(min=0)  # each expert's further blocks
            ends = needed @ marks.new_ones(experts, experts).triu()
            first = (ends - needed).int().flatten().index_select(0, which)
            slot = torch.where(turn < block, slot, in_place + (first - 1) * block + turn)
            owners = (ends <= indices(extra, x)[:, None]).float().sum(1).int().clamp(max=experts - 1)
        # One more slot catches the assignments that have no gate.
        slot = torch.where((weights != 0) & (turn < block * (1 + extra)), slot, slots).clamp(max=slots)
        members = slot.new_zeros(slots + 1).index_put((slot,), indices(len(slot), x))[:slots]
        if self.scales_input:
            rows = self._inputs(x, weights).index_select(0, members)
        else:
            rows = x.to(self.stacks[0].dtype).index_select(0, quotient(members, self.top_k))
        rows = rows.view(-1, block, x.shape[1])
        results = [self._run(rows[:experts], None), *([self._run(rows[experts:], owners)] if extra else ())]
        return self._total(torch.cat(results).flatten(0, 1).index_select(0, slot.clamp(max=slots - 1)), weights)

    def _assignments(self, gates: Tensor) -> tuple[Tensor, Tensor]:
        """Each assignment's expert and its gate, [tokens * top_k]. A token that has fewer gets gates of 0."""
        which = gates.abs().topk(self.top_k).indices.int().flatten()
        return which, gates.flatten().index_select(0, self._places(gates, which))

    def _places(self, gates: Tensor, which: Tensor) -> Tensor:
        return quotient(indices(len(which), gates), self.top_k) * gates.shape[1] + which

    def _inputs(self, x: Tensor, weights: Tensor) -> Tensor:
        """Each assignment's input, [tokens * top_k, hidden]."""
        rows = x[:, None].expand(-1, self.top_k, -1).flatten(0, 1)
        return rows * weights[:, None] if self.scales_input else rows

    def _run(self, rows: Tensor, which: Tensor | None) -> Tensor:
        """rows[blocks, n, hidden] through these experts, [blocks], or with None through each in order"""
        chosen: Any = self.stacks, (self.activation.gate_bias, self.activation.up_bias)
        if which is not None:
            chosen = tree_map_only(Tensor, lambda stack: stack.index_select(0, which), chosen)
        (*first, down), biases = chosen
        gate, *up = (
            product(rows, stack).float() if bias is None else product(rows, stack) + bias[:, None]
            for stack, bias in zip(first, biases, strict=False)
        )
        activate = self.activation._replace(gate_bias=None, up_bias=None)
        return product(activate(gate, up[0] if up else None, 0), down)

    def _weighed(self, results: Tensor, weights: Tensor) -> Tensor:
        return torch.where(weights != 0, results.float() if self.scales_input else results * weights, 0.0)

    def _total(self, results: Tensor, weights: Tensor) -> Tensor:
        by_token = results.view(-1, self.top_k, results.shape[-1])
        return self._weighed(by_token, weights.view(-1, self.top_k, 1)).sum(1)


def _count_before(marks: Tensor) -> Tensor:
    """[tokens, experts] -> the sums over earlier tokens, in two levels, so that the work is linear in the tokens."""
    size = min(len(marks), _COUNTED_AT_ONCE)
    pieces = functional.pad(marks, (0, 0, 0, -len(marks) % size)).unflatten(0, (-1, size))
    within = marks.new_ones(size, size).tril(-1).expand(len(pieces), -1, -1).bmm(pieces)
    if len(pieces) > 1:
        within = within + (marks.new_ones(len(pieces), len(pieces)).tril(-1) @ pieces.sum(1))[:, None]
    return within.flatten(0, 1)


def _routed(stacks_of: Any, x: Tensor, gates: Tensor, *arguments: Any) -> Tensor:
    *matrices, width, top_k, scales_input, capacity, share = arguments[: -len(Activation._fields)]
    activation = Activation(*arguments[-len(Activation._fields) :])
    experts = Experts(stacks_of(matrices, x.shape[1], width), activation, top_k, bool(scales_input))
    return experts(x, gates, capacity, share)


FORMS = {
    ops.routed_experts: partial(_routed, lambda matrices, *_: [stack for stack in matrices if stack is not None]),
    quantized.routed_codes: partial(_routed, quantized.unflatten_experts),
}
