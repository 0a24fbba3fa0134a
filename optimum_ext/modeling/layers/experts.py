"""A mixture of experts, and the routers that choose among them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ... import ops
from ...ops import dispatch
from ...ops.graph import Weights
from ...ops.library import quotient
from ..weights import declare, stack_weights
from .linear import linear
from .mlp import GatedMLP


class Choice(NamedTuple):
    chosen: Tensor  # [tokens, experts] 1 or 0
    gates: Tensor  # [tokens, experts] of which only the chosen count


@dataclass(frozen=True)
class Router:
    """The `top_k` best by softmax. Other routers override `choose`."""

    experts: int
    top_k: int
    least_total: float | None = None  # if given, a token's gates are divided by their total, or by this if it is more

    def declare(self, name: str, hidden: int) -> Weights:
        # A router is small, and its rounding changes which experts run.
        return {"weight": declare(f"{name}.weight", float32=True, experts=self.experts, hidden=hidden)}

    def choose(self, weights: Weights, logits: Tensor) -> Choice:
        """logits[tokens, experts]"""
        return Choice(self.best(logits, self.top_k), logits.softmax(-1))

    def weigh(self, choice: Choice) -> Tensor:
        gates = choice.gates * choice.chosen
        return gates if self.least_total is None else gates / gates.sum(-1, keepdim=True).clamp(min=self.least_total)

    def best(self, scores: Tensor, count: int) -> Tensor:
        """1 at each token's `count` highest scores."""
        experts = torch.arange(self.experts, dtype=torch.int32, device=scores.device)
        return (scores.topk(count).indices.int()[:, :, None] == experts).float().sum(1)


RENORMALISED = 1e-30  # as `least_total`: a token whose every assignment was dropped keeps its zeros


class Cap(NamedTuple):
    """A capacity factor at work in one call."""

    rows: ops.Rows
    capacity: Tensor  # [rows] tokens of the row that an expert takes
    dropped: Tensor  # [rows] counts the assignments beyond that
    share: float  # of a row's tokens: top_k * factor / experts


@dataclass(frozen=True)
class Mixture:
    """Routed SwiGLU experts, and beside them an MLP that every token goes through, if there is one."""

    hidden: int
    width: int
    router: Router
    shared: GatedMLP | None = None
    scales_input: bool = False  # a gate scales what goes into its expert, not what comes out
    holders: tuple[int, int] = (1, 1)  # runs of ranks that each have experts of their own, and the ranks in a run

    def declare(self, name: str) -> Weights:
        expert = GatedMLP(self.hidden, self.width, "silu")
        each = [expert.declare(f"{name}.experts.{index}") for index in range(self.router.experts)]
        return {
            "router": self.router.declare(f"{name}.gate", self.hidden),
            "experts": [stack_weights(own[kind]["weight"] for own in each) for kind in ("gate", "up", "down")],
            "shared": self.shared.declare(f"{name}.shared_experts") if self.shared else {},
        }

    def __call__(self, weights: Weights, x: Tensor, cap: Cap | None = None) -> Tensor:
        """[tokens, hidden] -> [tokens, hidden]"""
        router, (gate, up, down) = self.router, weights["experts"]
        chosen, gates = router.choose(weights["router"], linear(weights["router"], x, router.experts))
        capacity, share = (cap.capacity, cap.share) if cap else (None, 1.0)
        if cap:
            chosen = ops.admit(chosen, cap.rows.offset, cap.rows.length, cap.capacity, cap.dropped)
        gates = self._own(weights, router.weigh(Choice(chosen, gates)))
        top_k = min(router.top_k, gates.shape[1])
        routed = dispatch.routed_experts(
            x, gates, gate, up, down, self.width, top_k, int(self.scales_input), capacity, share
        )
        return routed + self.shared(weights["shared"], x) if self.shared else routed

    def _own(self, weights: Weights, gates: Tensor) -> Tensor:
        """[tokens, experts] -> [tokens, this rank's experts]"""
        runs, ranks = self.holders
        if runs == 1:
            return gates
        by_run = functional.pad(gates, (0, -self.router.experts % runs)).unflatten(1, (runs, -1))
        return by_run.index_select(1, quotient(weights["group"][:1], ranks)).flatten(1)
