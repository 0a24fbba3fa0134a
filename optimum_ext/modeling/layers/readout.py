"""`Readout`: from one text's last hidden states to a task's result. It is little work, so it runs on the host."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map

from ...ops.graph import Weights
from ..weights import Weight
from .linear import declare_linear
from .mlp import ACTIVATIONS
from .norm import Norm


def _weighted_mean(states: Tensor, first: int) -> Tensor:
    weights = torch.arange(first + 1, first + len(states) + 1, dtype=torch.float32, device=states.device)
    return weights @ states / weights.sum()


# Under sentence-transformers' names. Each takes states[tokens, hidden] and the first one's position.
POOLINGS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.amax(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / math.sqrt(len(states)),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, _: states[-1],
}


@dataclass(frozen=True)
class Dense:
    """A linear layer and its activation, with the layer's input added if it `is_residual`."""

    name: str
    inputs: int
    outputs: int
    bias: bool = True
    activation: str = "linear"
    is_residual: bool = False
    other_name: str | None = None  # that some families' checkpoints have it under

    def declare(self) -> Weights:
        weights = declare_linear(self.name, self.bias, outputs=self.outputs, inputs=self.inputs)
        if self.other_name:
            for kind, weight in weights.items():
                weights[kind] = Weight((replace(weight.parts[0], tied_name=f"{self.other_name}.{kind}"),))
        if self.is_residual and self.inputs != self.outputs:
            name = f"{self.name.rpartition('.')[0]}.residual"
            weights["residual"] = declare_linear(name, False, outputs=self.outputs, inputs=self.inputs)["weight"]
        return weights

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        y = ACTIVATIONS[self.activation](functional.linear(x, weights["weight"], weights.get("bias")))
        if not self.is_residual:
            return y
        return y + (functional.linear(x, weights["residual"]) if "residual" in weights else x)


@dataclass(frozen=True)
class NamedNorm:
    name: str
    norm: Norm

    def declare(self) -> Weights:
        return self.norm.declare(self.name)

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        return self.norm(weights, x)


@dataclass(frozen=True)
class UnitLength:
    def declare(self) -> Weights:
        return {}

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        return functional.normalize(x, dim=-1)


ReadoutLayer = Dense | NamedNorm | UnitLength


@dataclass(frozen=True)
class Readout:
    """Pool a text's tokens in each of these ways, side by side, and apply the layers to that or else to each token."""

    pooling: tuple[str, ...]
    layers: tuple[ReadoutLayer, ...] = ()
    is_optional: bool = False  # a checkpoint may lack its weights
    trailing_token: int | None = None  # that is no part of a text at its end, as transformers' decoders take padding

    def declare(self) -> Weights:
        def on_host(weight: Weight) -> Weight:
            (part,) = weight.parts
            optional, keeps_name = part.optional or self.is_optional, not part.name.startswith("model.")
            return Weight((replace(part, float32=True, optional=optional, keeps_name=keeps_name),))

        return {"layers": tree_map(on_host, [layer.declare() for layer in self.layers])}

    def outputs(self, hidden: int) -> int:
        widths = [layer.outputs for layer in self.layers if isinstance(layer, Dense)]
        return widths[-1] if widths else hidden * max(len(self.pooling), 1)

    def pool(self, states: Tensor, skipped: int = 0) -> Tensor:
        """[tokens, hidden] -> [1 or tokens, width]. The first `skipped` tokens don't count, unless they are all."""
        if not self.pooling:
            return states
        first = skipped if skipped < len(states) else 0
        return torch.cat([POOLINGS[name](states[first:], first) for name in self.pooling])[None]

    def __call__(self, weights: Weights, pooled: Tensor) -> Tensor:
        """[n, width] -> [n, outputs]"""
        for layer, layer_weights in zip(self.layers, weights["layers"], strict=True):
            pooled = layer(layer_weights, pooled)
        return pooled
