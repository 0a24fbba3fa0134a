"""Routed experts as two grouped products. No count of tokens reaches the host, and an idle expert is never read."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....ops.experts import SILU
from ....quantization.matrix import Matrix
from . import kernel
from .kernel import Kernel, random_tensor
from .tile import Routing, Tiles, matrix_at, multiply, tiles_for

_OTHERS = 10  # the ops' arguments after the weights: width, top_k, scales_input, capacity, share and the activation


@triton.jit(do_not_specialize=["tokens", "assignments"])
def _sort(chosen, gains, members, counts, tokens, assignments):
    expert, count = tl.program_id(0), 0
    for first in range(0, assignments, 1024):
        each = first + tl.arange(0, 1024)
        is_routed = (tl.load(chosen + each, each < assignments, -1) == expert) & (
            tl.load(gains + each, each < assignments, 0.0) != 0
        )
        tl.store(members + expert * tokens + count + tl.cumsum(is_routed.to(tl.int32)) - 1, each, is_routed)
        count += tl.sum(is_routed.to(tl.int32))
    tl.store(counts + expert, count)


def _choose(x: Tensor, gates: Tensor, *rest: Any) -> Tiles:
    """Choose tiles. While few tokens share an expert, each assignment reads its expert's weights separately."""
    assignments, experts = len(x) * rest[-9], gates.shape[1]
    return tiles_for(1 if len(x) == 1 or 4 * assignments <= experts else max(2, assignments // experts), x.dtype)


def _run(tiles: Tiles, x: Tensor, gates: Tensor, *rest: Any) -> Tensor:
    (tokens, hidden), experts = x.shape, gates.shape[1]
    flat, (width, top_k, scales_input) = rest[:-_OTHERS], rest[-10:-7]
    stacks: Any = flat
    if len(flat) > 3:
        stacks = [matrix_at(flat, at, depth) for at, depth in enumerate((hidden, hidden, width))]
    gate, up, down = stacks
    routing = _route(gates, top_k, experts, is_sorted=tiles.rows > 1)
    inner = multiply(tiles, x, x.new_empty((tokens * top_k, width)), gate, up, routing, bool(scales_input))
    each = multiply(tiles, inner, x.new_zeros((tokens * top_k, hidden)), down, None, routing, not scales_input)
    return each.view(tokens, top_k, hidden).sum(1)


def _route(gates: Tensor, top_k: int, experts: int, is_sorted: bool) -> Routing:
    chosen = gates.abs().topk(top_k, sorted=False).indices
    gains = gates.gather(1, chosen)
    if not is_sorted:
        return Routing(chosen, gains, None, None)
    members, counts = (gates.new_empty(shape, dtype=torch.int32) for shape in ((experts, len(gates)), (experts,)))
    kernel.launch(_sort, (experts,), chosen, gains, members, counts, len(gates), gains.numel())
    return Routing(chosen, gains, members, counts)


def _trial(x: Tensor, gates: Tensor, *rest: Any) -> tuple[Any, ...]:
    """A test input on the first few experts, whose last token is routed to none."""
    width, top_k, scales_input = rest[-10:-7]
    experts = min(gates.shape[1], top_k + 1)
    scores = random_tensor(gates, 4, experts).abs()
    routed = torch.where(scores >= scores.topk(top_k).values[:, -1:], scores, 0.0)
    routed[-1] = 0
    stacks: list[Matrix] = [part[:experts] if isinstance(part, Tensor) else part for part in rest[:-_OTHERS]]
    return random_tensor(x, 4, x.shape[1]), routed, *stacks, width, top_k, scales_input, None, 1.0, *rest[-5:]


def _is_swiglu(x: Tensor, gates: Tensor, *rest: Any) -> bool:
    stacks, (kind, _, _, gate_bias, up_bias) = rest[:-_OTHERS], rest[-5:]
    return kind == SILU and stacks[len(stacks) // 3] is not None and gate_bias is None and up_bias is None


EXPERTS = Kernel(_choose, _run, _trial, takes=_is_swiglu)
