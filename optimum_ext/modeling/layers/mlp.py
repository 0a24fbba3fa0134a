"""Feed-forward layers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.nn import functional

from ...ops import either
from ...ops.graph import Weights
from .linear import declare_linear, linear

# Under transformers' names.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "swish": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
}


@dataclass(frozen=True)
class MLP:
    hidden: int
    width: int
    activation: str
    bias: bool = False

    def declare(self, name: str) -> Weights:
        return {
            "up": declare_linear(f"{name}.up_proj", self.bias, mlp=self.width, hidden=self.hidden),
            "down": declare_linear(f"{name}.down_proj", self.bias, hidden=self.hidden, mlp=self.width),
        }

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, hidden]"""
        return linear(weights["down"], self._widen(weights, x), self.hidden)

    def _widen(self, weights: Weights, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](linear(weights["up"], x, self.width))


@dataclass(frozen=True)
class GatedMLP(MLP):
    def declare(self, name: str) -> Weights:
        gate = declare_linear(f"{name}.gate_proj", self.bias, mlp=self.width, hidden=self.hidden)
        return {"gate": gate} | super().declare(name)

    def _widen(self, weights: Weights, x: Tensor) -> Tensor:
        gate, up, activate = weights["gate"], weights["up"], ACTIVATIONS[self.activation]
        if activate is functional.silu and not self.bias:
            return either.swiglu(x, gate["weight"], up["weight"], self.width)
        return activate(linear(gate, x, self.width)) * linear(up, x, self.width)
