"""Ops of a mixture of experts. Routing is a matrix, [tokens, experts], that is 0 where a token doesn't go."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .library import op

_COUNTED_AT_ONCE = 256  # bounds the triangle, which would otherwise grow with the square of the prompt

SILU, GELU_TANH, SQUARED_RELU, CLIPPED_SWIGLU = range(4)  # as in experts.cpp


class Activation(NamedTuple):
    """What an expert does between its products: f(gate) * up, or f(gate) alone if it has no up matrix.

    CLIPPED_SWIGLU is gpt-oss's: gate * sigmoid(slope * gate) * (up + 1), where both are clipped to `limit`.
    """

    kind: int = SILU
    slope: float = 1.0
    limit: float = 0.0
    gate_bias: Tensor | None = None  # [experts, width]
    up_bias: Tensor | None = None

    def __call__(self, gate: Tensor, up: Tensor | None, expert: int | Tensor) -> Tensor:
        if self.gate_bias is not None:
            gate = gate + pick(self.gate_bias, expert)
        if up is not None and self.up_bias is not None:
            up = up + pick(self.up_bias, expert)
        if self.kind == CLIPPED_SWIGLU:
            gate, up = gate.clamp(max=self.limit), None if up is None else up.clamp(-self.limit, self.limit) + 1
            inner = gate * (self.slope * gate).sigmoid()
        elif self.kind == SQUARED_RELU:
            inner = gate.relu().square()
        else:
            inner = functional.silu(gate) if self.kind == SILU else functional.gelu(gate, approximate="tanh")
        return inner if up is None else inner * up


@op(lambda chosen, *_: torch.empty_like(chosen), mutates=("dropped",))
def admit(chosen: Tensor, offset: Tensor, length: Tensor, capacity: Tensor, dropped: Tensor) -> Tensor:
    """Keep each expert's first `capacity` tokens of each row, and add the number of the others to `dropped`.

    chosen[tokens, experts] of 0 and 1, the rest [rows] -> [tokens, experts], with 0 at padding

    This portable form needs the rows at a fixed stride; a tuned one also takes them packed.
    """
    by_row = chosen.unflatten(0, (offset.shape[0], -1))
    index = torch.arange(by_row.shape[1], dtype=torch.int32, device=chosen.device)
    by_row = torch.where((index < length[:, None])[:, :, None], by_row, 0.0)
    admitted = by_row * (_count_before(by_row) < capacity[:, None, None])
    dropped.add_((by_row - admitted).sum((1, 2)).int())
    return admitted.flatten(0, 1)


@op(lambda x, *_: torch.empty_like(x))
def routed_experts(
    x: Tensor,
    gates: Tensor,
    gate: Tensor,
    up: Tensor | None,
    down: Tensor,
    width: int,
    top_k: int,
    scales_input: int,
    capacity: Tensor | None,
    share: float,
    kind: int,
    slope: float,
    limit: float,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
) -> Tensor:
    """Each token's sum over its experts' MLPs. A gate scales the expert's output, or else its input.

    x[tokens, hidden], gates[tokens, experts], gate and up [experts, width, hidden], down[experts, hidden, width]
    -> [tokens, hidden]

    The last five arguments are an `Activation`. Three others only size this portable form's buffers: a token has at
    most `top_k` experts, and with `capacity`, [rows], the gates have been through `admit`, and an expert has at most
    `share` of a row, rounded up.
    """

    def matrices_of(expert: int | Tensor) -> list[Tensor]:
        return [pick(stack, expert) for stack in (gate, up, down) if stack is not None]

    activation = Activation(kind, slope, limit, gate_bias, up_bias)
    return run_experts(x, gates, matrices_of, top_k, scales_input, capacity, share, activation)


def pick(stack: Tensor, expert: int | Tensor) -> Tensor:
    """Select one expert's matrix from a stack, by a number or by a tensor that holds one."""
    return stack[expert] if isinstance(expert, int) else stack.index_select(0, expert)[0]


def run_experts(
    x: Tensor,
    gates: Tensor,
    matrices_of: Callable[[int | Tensor], list[Tensor]],
    top_k: int,
    scales_input: int,
    capacity: Tensor | None,
    share: float,
    activation: Activation,
) -> Tensor:
    """The body of `routed_experts`. `matrices_of` gives an expert's gate matrix, any up matrix, and its down matrix."""
    tokens, experts = gates.shape

    def run(rows: Tensor, weights: Tensor, expert: int | Tensor) -> Tensor:
        """rows[n, hidden], weights[n, 1] -> [n, hidden]"""
        gate, *up, down = matrices_of(expert)
        narrow = (rows * weights if scales_input else rows).to(gate.dtype)
        ups = functional.linear(narrow, up[0]).float() if up else None
        inner = activation(functional.linear(narrow, gate).float(), ups, expert)
        result = functional.linear(inner.to(down.dtype), down).float()
        return torch.where(weights != 0, result if scales_input else result * weights, 0.0)

    if tokens * top_k < experts:  # few assignments: fetch the weights of each
        which = gates.abs().topk(top_k).indices
        best = gates.gather(1, which)
        results = []
        for token in range(tokens):
            each = (run(x[token, None], best[token, k, None, None], which[token, k, None]) for k in range(top_k))
            results.append(sum(each))
        return torch.cat(results)  # type: ignore[arg-type]

    slots = tokens
    if capacity is not None:
        slots = capacity.shape[0] * math.ceil(tokens // capacity.shape[0] * share * (1 + 1e-9))
    total = torch.zeros_like(x)
    if slots >= tokens:  # every expert takes every token
        for expert in range(experts):
            total = total + run(x, gates[:, expert, None], expert)
        return total

    # Each expert gets a buffer of the tokens that are routed to it. One more slot catches all the others.
    is_routed = gates != 0
    slot = torch.where(is_routed, _count_before(is_routed.float()[None])[0].int(), slots)
    index = torch.arange(tokens, dtype=torch.int32, device=x.device)
    for expert in range(experts):
        members = index.new_zeros(slots + 1).index_put((slot[:, expert],), index)[:slots]
        result = run(x[members], gates[members, expert, None], expert)
        total = total + functional.pad(result, (0, 0, 0, 1))[slot[:, expert]]
    return total


def _count_before(marks: Tensor) -> Tensor:
    """[rows, tokens, experts] -> the sums over earlier tokens, by products: a Neuron graph can't take a cumsum."""
    pieces, total = [], torch.zeros_like(marks[:, :1])
    for piece in marks.split(_COUNTED_AT_ONCE, dim=1):
        pieces.append(total + marks.new_ones(piece.shape[1], piece.shape[1]).tril(-1) @ piece)
        total = total + piece.sum(1, keepdim=True)
    return torch.cat(pieces, dim=1)
