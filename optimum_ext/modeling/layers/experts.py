"""A mixture of experts, and the routers that choose among them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ... import ops
from ...ops.experts import GELU_TANH, SILU, SQUARED_RELU, Activation
from ...ops.graph import Weights
from ...ops.library import quotient
from ..weights import declare, stack_weights
from .linear import declare_linear, linear, routed_experts
from .mlp import MLP, GatedMLP
from .step import StepInputs

Capped = tuple[StepInputs, float]  # under a capacity factor: the step, and the share of a row that an expert takes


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

    def scale(self, weights: Weights, gates: Tensor) -> Tensor:
        """The last change to the gates, after they are renormalised."""
        return gates

    def best(self, scores: Tensor, count: int) -> Tensor:
        """A mask with 1 at each token's `count` highest scores."""
        places = torch.arange(scores.shape[1], dtype=torch.int32, device=scores.device)
        return (scores.topk(count).indices.int()[:, :, None] == places).float().sum(1)


RENORMALISED = 1e-30  # as `least_total`: a token whose every assignment was dropped keeps its zeros


@dataclass(frozen=True)
class GroupedRouter(Router):
    """DeepSeek's router. Gates are sigmoids, and a correction bias takes part only in choosing.

    Experts are chosen within the `top_groups` groups whose best two score highest.
    """

    groups: int = 1
    top_groups: int = 1
    factor: float = 1.0  # of the gates

    def declare(self, name: str, hidden: int) -> Weights:
        bias = declare(f"{name}.e_score_correction_bias", float32=True, experts=self.experts)
        return super().declare(name, hidden) | {"correction": bias}

    def choose(self, weights: Weights, logits: Tensor) -> Choice:
        gates = logits.sigmoid()
        scores = gates + weights["correction"]
        if self.top_groups < self.groups:
            by_group = scores.unflatten(1, (self.groups, -1))
            is_open = self.best(by_group.topk(2).values.sum(-1), self.top_groups)[:, :, None] > 0
            scores = torch.where(is_open, by_group, -1e30).flatten(1)
        return Choice(self.best(scores, self.top_k), gates)

    def scale(self, weights: Weights, gates: Tensor) -> Tensor:
        return gates if self.factor == 1 else gates * self.factor


# Under transformers' names.
EXPERT_ACTIVATIONS = {"silu": SILU, "swish": SILU, "relu2": SQUARED_RELU}
EXPERT_ACTIVATIONS |= dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), GELU_TANH)


@dataclass(frozen=True)
class Mixture:
    """Routed experts, and beside them an MLP that every token goes through, if there is one."""

    hidden: int
    width: int
    router: Router
    shared: MLP | None = None
    scales_input: bool = False  # a gate scales what goes into its expert, not what comes out
    activation: Activation = Activation()  # noqa: RUF009  (a tuple)
    is_gated: bool = True  # an expert has a gate matrix beside its up matrix
    bias: bool = False  # on each of an expert's products
    gates_shared: bool = False  # a sigmoid of one more projection scales the shared MLP's result
    latent: int = 0  # if not 0, the experts work in a space of this size, between two projections
    latent_bias: bool = False
    ep_degree: int = 1  # sets of ranks that each hold some of the experts
    tp_degree: int = 1  # consecutive ranks in such a set

    def declare(self, name: str) -> Weights:
        expert = (GatedMLP if self.is_gated else MLP)(self.latent or self.hidden, self.width, "silu")
        each = [expert.declare(f"{name}.experts.{index}") for index in range(self.router.experts)]
        weights = {
            "router": self.router.declare(f"{name}.gate", self.hidden),
            "experts": [stack_weights(expert[kind]["weight"] for expert in each) for kind in each[0]],
            "shared": self.shared.declare(f"{name}.shared_experts") if self.shared else {},
        }
        if self.bias:
            weights["expert_biases"] = [
                stack_weights(
                    declare(f"{name}.experts.{index}.{kind}_proj.bias", float32=True, mlp=self.width)
                    for index in range(self.router.experts)
                )
                for kind in ("gate", "up")
            ]
            # A token's down biases, weighed by its gates, are one product.
            table = declare(f"{name}.down_biases", float32=True, hidden=self.hidden, experts=self.router.experts)
            weights["down_biases"] = {"weight": table}
        if self.gates_shared:
            gate = declare(f"{name}.shared_expert_gate.weight", float32=True, scalar=1, hidden=self.hidden)
            weights["shared_gate"] = {"weight": gate}
        if self.latent:
            bias, hidden = self.latent_bias, self.hidden
            weights["to_latent"] = declare_linear(f"{name}.fc1_latent_proj", bias, latent=self.latent, hidden=hidden)
            weights["from_latent"] = declare_linear(f"{name}.fc2_latent_proj", bias, hidden=hidden, latent=self.latent)
        return weights

    def __call__(self, weights: Weights, x: Tensor, capped: Capped | None = None) -> Tensor:
        """[tokens, hidden] -> [tokens, hidden]"""
        routed = self._routed(weights, x, x, capped)
        if self.shared is None:
            return routed
        shared = self.shared(weights["shared"], x)
        return routed + (shared * linear(weights["shared_gate"], x, 1).sigmoid() if self.gates_shared else shared)

    def _routed(self, weights: Weights, router_input: Tensor, x: Tensor, capped: Capped | None) -> Tensor:
        router, (gate, *up, down) = self.router, weights["experts"]
        logits = linear(weights["router"] | {"bias": None}, router_input, router.experts)  # a router adds its own
        chosen, gates = router.choose(weights["router"], logits)
        capacity, share = None, 1.0
        if capped:
            step, share = capped
            capacity = step.capacity
            chosen = ops.admit(chosen, step.offset, step.length, capacity, step.dropped)
        gates = router.scale(weights["router"], router.weigh(Choice(chosen, gates)))
        local = self._local_gates(weights, gates)
        sizing = self.width, min(router.top_k, local.shape[1]), int(self.scales_input), capacity, share
        activation = Activation(*self.activation[:3], *weights.get("expert_biases", ()))
        x = linear(weights["to_latent"], x, self.latent) if self.latent else x
        routed = routed_experts(x, local, gate, up[0] if up else None, down, *sizing, *activation)
        if self.bias:
            routed = routed + linear(weights["down_biases"], gates, self.hidden)
        return linear(weights["from_latent"], routed, self.hidden) if self.latent else routed

    def _local_gates(self, weights: Weights, gates: Tensor) -> Tensor:
        """[tokens, experts] -> [tokens, this rank's experts]"""
        if self.ep_degree == 1:
            return gates
        by_set = functional.pad(gates, (0, -self.router.experts % self.ep_degree)).unflatten(1, (self.ep_degree, -1))
        return by_set.index_select(1, quotient(weights["group"][:1], self.tp_degree)).flatten(1)
