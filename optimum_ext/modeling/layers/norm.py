"""Normalisation."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ...ops.graph import Weights
from ..weights import Slice, declare
from .ranks import Ranks


@dataclass(frozen=True)
class Norm:
    """[tokens, width] -> [tokens, width]. This one, which stands where a model has none, changes nothing."""

    def declare(self, name: str) -> Weights:
        return {}

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        return x


@dataclass(frozen=True)
class PlainRMSNorm(Norm):
    """Over each `size` consecutive values, so over each head if that is a head's size. It has no weight."""

    size: int
    epsilon: float

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        groups = x.unflatten(1, (-1, self.size))
        return (groups * (groups.square().mean(-1, keepdim=True) + self.epsilon).rsqrt() * self._gain(weights)).flatten(
            1
        )

    def _gain(self, weights: Weights) -> Tensor | float:
        return 1.0


@dataclass(frozen=True)
class RMSNorm(PlainRMSNorm):
    offset: float = 0.0  # added to the weight

    def declare(self, name: str) -> Weights:
        return {"weight": declare(f"{name}.weight", norm=self.size)}

    def _gain(self, weights: Weights) -> Tensor:
        gain = weights["weight"].float()
        return gain + self.offset if self.offset else gain


@dataclass(frozen=True)
class LayerNorm(Norm):
    size: int
    epsilon: float
    optional_bias: bool = False

    def declare(self, name: str) -> Weights:
        return {
            "weight": declare(f"{name}.weight", norm=self.size),
            "bias": declare(f"{name}.bias", optional=self.optional_bias, norm=self.size),
        }

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        # Written out, since torch's layer_norm is lowered to StableHLO through float64.
        centred = x - x.mean(-1, keepdim=True)
        normed = centred * (centred.square().mean(-1, keepdim=True) + self.epsilon).rsqrt()
        return normed * weights["weight"].float() + weights["bias"].float()


@dataclass(frozen=True)
class AcrossRanks(Norm):
    """A norm over more heads than a rank has. Each rank applies it to all of them, and keeps its own."""

    norm: Norm
    ranks: Ranks
    columns: tuple[Slice, ...]  # each rank's

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        once = dict(
            zip(self.columns, self.ranks.gather_stacked(weights, x).unbind(), strict=True)
        )  # KV heads may be copies
        whole = self.norm(weights["norm"], torch.cat([own[:, : len(take)] for take, own in once.items()], dim=1))
        each = [functional.pad(whole[:, take.start : take.stop], (0, take.size - len(take))) for take in self.columns]
        return torch.stack(each).index_select(0, self.ranks.index(weights))[0]
