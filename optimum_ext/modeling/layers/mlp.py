"""Feed-forward layers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.nn import functional

from ...ops.graph import Weights
from .linear import declare_linear, linear, swiglu

_gelu_tanh = partial(functional.gelu, approximate="tanh")

# Under transformers' names: all of its activations that have no weights.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "swish": functional.silu,
    "gelu": functional.gelu,
    "gelu_python": functional.gelu,
    "gelu_new": _gelu_tanh,
    "gelu_fast": _gelu_tanh,
    "gelu_accurate": _gelu_tanh,
    "gelu_pytorch_tanh": _gelu_tanh,
    "gelu_python_tanh": _gelu_tanh,
    "gelu_10": lambda x: functional.gelu(x).clamp(-10, 10),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "relu": functional.relu,
    "relu2": lambda x: x.relu().square(),
    "relu6": functional.relu6,
    "leaky_relu": functional.leaky_relu,
    "hardswish": functional.hardswish,
    "mish": functional.mish,
    "laplace": lambda x: 0.5 + 0.5 * ((x - 0.707107) / (0.282095 * 2**0.5)).erf(),
    "sqrtsoftplus": lambda x: functional.softplus(x).sqrt(),
    "sigmoid": Tensor.sigmoid,
    "tanh": Tensor.tanh,
    "linear": lambda x: x,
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
        return linear(weights["down"], self._intermediate(weights, x), self.hidden)

    def _intermediate(self, weights: Weights, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.activation](linear(weights["up"], x, self.width))


@dataclass(frozen=True)
class GatedMLP(MLP):
    def declare(self, name: str) -> Weights:
        gate = declare_linear(f"{name}.gate_proj", self.bias, mlp=self.width, hidden=self.hidden)
        return {"gate": gate} | super().declare(name)

    def _intermediate(self, weights: Weights, x: Tensor) -> Tensor:
        gate, up, activate = weights["gate"], weights["up"], ACTIVATIONS[self.activation]
        if activate is functional.silu and not self.bias:
            return swiglu(gate, up, x, self.width)
        return activate(linear(gate, x, self.width)) * linear(up, x, self.width)
