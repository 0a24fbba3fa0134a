"""Normalisation."""

from dataclasses import dataclass

from torch import Tensor

from ...ops.graph import Weights
from ..weights import declare


@dataclass(frozen=True)
class RMSNorm:
    hidden: int
    epsilon: float

    def declare(self, name: str) -> Weights:
        return {"weight": declare(f"{name}.weight", hidden=self.hidden)}

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, hidden]"""
        return x * (x.square().mean(-1, keepdim=True) + self.epsilon).rsqrt() * weights["weight"]
