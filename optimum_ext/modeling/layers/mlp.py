"""The feed-forward layer."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from torch.nn import functional

from ... import ops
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
class GatedMLP:
    hidden: int
    width: int
    activation: str
    bias: bool = False

    def declare(self, name: str) -> Weights:
        return {
            "gate": declare_linear(f"{name}.gate_proj", self.bias, mlp=self.width, hidden=self.hidden),
            "up": declare_linear(f"{name}.up_proj", self.bias, mlp=self.width, hidden=self.hidden),
            "down": declare_linear(f"{name}.down_proj", self.bias, hidden=self.hidden, mlp=self.width),
        }

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, hidden]"""
        gate, up, activate = weights["gate"], weights["up"], ACTIVATIONS[self.activation]
        if activate is functional.silu and not self.bias:
            inner = ops.swiglu(x, gate["weight"], up["weight"], self.width)
        else:
            inner = activate(linear(gate, x, self.width)) * linear(up, x, self.width)
        return linear(weights["down"], inner, self.hidden)
