"""A mixture of experts, and the routers that choose among them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ... import ops
from ...ops.graph import Weights
from ...ops.library import quotient
from ..weights import declare, stack_weights
from .linear import linear, routed_experts
from .mlp import GatedMLP
from .step import StepInputs


class Choice(NamedTuple):
    chosen: Tensor  # [tokens, experts] 1 or 0
    gates: Tensor  # [tokens, experts] of which only the chosen count


@dataclass(frozen=True)
class Router:
    """Routes each token to the `top_k` best experts by softmax. Other routers override `choose`."""

    experts: int
    top_k: int
    least_total: float | None = None  # if given, a token's gates are divided by their total, or by this if it is more

    def declare(self, name: str, hidden: int) -> Weights:
        # A router is small, and its rounding changes which experts run.
        return {"weight": declare(f"{name}.weight", float32=True, experts=self.experts, hidden=hidden)}

    def choose(self, weights: Weights, logits: Tensor) -> Choice:
        """Choose experts and their gates from logits[tokens, experts]."""
        return Choice(self.best(logits, self.top_k), logits.softmax(-1))

    def weigh(self, choice: Choice) -> Tensor:
        gates = choice.gates * choice.chosen
        return gates if self.least_total is None else gates / gates.sum(-1, keepdim=True).clamp(min=self.least_total)

    def best(self, scores: Tensor, count: int) -> Tensor:
        """A mask with 1 at each token's `count` highest scores."""
        experts = torch.arange(self.experts, dtype=torch.int32, device=scores.device)
        return (scores.topk(count).indices.int()[:, :, None] == experts).float().sum(1)


RENORMALISED = 1e-30  # as `least_total`: a token whose every assignment was dropped keeps its zeros


@dataclass(frozen=True)
class Mixture:
    """Routed SwiGLU experts, and beside them an MLP that every token goes through, if there is one."""

    hidden: int
    width: int
    router: Router
    shared: GatedMLP | None = None
    scales_input: bool = False  # a gate scales what goes into its expert, not what comes out
    ep_degree: int = 1  # sets of ranks that each hold some of the experts
    tp_degree: int = 1  # consecutive ranks in such a set

    def declare(self, name: str) -> Weights:
        expert = GatedMLP(self.hidden, self.width, "silu")
        each = [expert.declare(f"{name}.experts.{index}") for index in range(self.router.experts)]
        return {
            "router": self.router.declare(f"{name}.gate", self.hidden),
            "experts": [stack_weights(expert[kind]["weight"] for expert in each) for kind in ("gate", "up", "down")],
            "shared": self.shared.declare(f"{name}.shared_experts") if self.shared else {},
        }

    def __call__(self, weights: Weights, x: Tensor, capped: tuple[StepInputs, float] | None = None) -> Tensor:
        """[tokens, hidden] -> [tokens, hidden]

        Under a capacity factor, `capped` is the step and the share of a row's tokens that an expert takes.
        """
        router, (gate, up, down) = self.router, weights["experts"]
        chosen, gates = router.choose(weights["router"], linear(weights["router"], x, router.experts))
        capacity, share = None, 1.0
        if capped:
            step, share = capped
            capacity = step.capacity
            chosen = ops.admit(chosen, step.offset, step.length, capacity, step.dropped)
        gates = self._local_gates(weights, router.weigh(Choice(chosen, gates)))
        top_k = min(router.top_k, gates.shape[1])
        routed = routed_experts(x, gates, gate, up, down, self.width, top_k, int(self.scales_input), capacity, share)
        return routed + self.shared(weights["shared"], x) if self.shared else routed

    def _local_gates(self, weights: Weights, gates: Tensor) -> Tensor:
        """[tokens, experts] -> [tokens, this rank's experts]"""
        if self.ep_degree == 1:
            return gates
        by_set = functional.pad(gates, (0, -self.router.experts % self.ep_degree)).unflatten(1, (self.ep_degree, -1))
        return by_set.index_select(1, quotient(weights["group"][:1], self.tp_degree)).flatten(1)
