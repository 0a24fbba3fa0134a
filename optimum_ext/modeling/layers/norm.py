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
    """A norm, [tokens, width] -> [tokens, width]. This base class is the identity, for where a model has no norm."""

    def declare(self, name: str) -> Weights:
        return {}

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        return x


@dataclass(frozen=True)
class PlainRMSNorm(Norm):
    """RMSNorm with no weight, over each `size` consecutive values, so over each head if that is a head's size."""

    size: int
    epsilon: float

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        groups = x.unflatten(1, (-1, self.size))
        normed = groups * (groups.square().mean(-1, keepdim=True) + self.epsilon).rsqrt()
        return (normed * self._gain(weights)).flatten(1)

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
    """A norm over more heads than a rank has. Each rank gathers them all, applies it, and keeps its shard."""

    norm: Norm
    ranks: Ranks
    columns: tuple[Slice, ...]  # that each rank holds

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        # Keyed by their columns, replicated KV heads count once.
        shards = dict(zip(self.columns, self.ranks.gather_stacked(weights, x).unbind(), strict=True))
        whole = self.norm(weights["norm"], torch.cat([shard[:, : len(span)] for span, shard in shards.items()], dim=1))
        each = [functional.pad(whole[:, span.start : span.stop], (0, span.size - len(span))) for span in self.columns]
        return torch.stack(each).index_select(0, self.ranks.index(weights))[0]
