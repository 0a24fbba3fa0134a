"""Gemma 4's feed-forward layer with experts: a dense MLP beside them, and a norm before and after each of the two."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...ops.graph import Weights
from ..weights import declare
from .experts import Capped, Mixture, Router
from .norm import Norm


@dataclass(frozen=True)
class ScaledRouter(Router):
    """A router with a learned scale for each expert's gate."""

    def declare(self, name: str, hidden: int) -> Weights:
        scales = declare(f"{name}.per_expert_scale", float32=True, experts=self.experts)
        return super().declare(name, hidden) | {"scales": scales}

    def scale(self, weights: Weights, gates: Tensor) -> Tensor:
        return gates * weights["scales"]


@dataclass(frozen=True)
class PairedMixture(Mixture):
    """Its input is normed with no weight, and the MLP, the router and the experts each apply their own.

    The MLP's and the experts' results stay side by side, for the ranks to sum before `PairedNorm` takes them.
    """

    def declare(self, name: str) -> Weights:
        names = "shared_norm.weight", "gate.scale", "experts_norm.weight"
        return super().declare(name) | {"gains": [declare(f"{name}.{each}", norm=self.hidden) for each in names]}

    def __call__(self, weights: Weights, x: Tensor, capped: Capped | None = None) -> Tensor:
        """[tokens, hidden] -> [tokens, 2 * hidden]"""
        assert self.shared is not None
        for_shared, for_router, for_experts = (x * gain.float() for gain in weights["gains"])
        routed = self._routed(weights, for_router * self.hidden**-0.5, for_experts, capped)
        return torch.cat((self.shared(weights["shared"], for_shared), routed), dim=1)


@dataclass(frozen=True)
class PairedNorm(Norm):
    """Norms each half of its input, and then their sum: [tokens, 2 * width] -> [tokens, width]"""

    norm: Norm

    def declare(self, name: str) -> Weights:
        return {key: self.norm.declare(name + key) for key in ("_1", "_2", "")}

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=1)
        return self.norm(weights[""], self.norm(weights["_1"], first) + self.norm(weights["_2"], second))
