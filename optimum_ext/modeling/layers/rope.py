"""Rotary positions.

A step's cosines and sines are worked out once and handed to every block, so a block's graph is the same under every
scaling of the frequencies.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor  # [regimes, rotary size / 2]
    amplitude: float = 1.0
    long_beyond: int | None = None  # a longer sequence uses the second regime, at every position

    @property
    def size(self) -> int:
        return 2 * self.frequencies.shape[1]

    def rotation(self, positions: Tensor, regimes: Tensor) -> Tensor:
        """positions[tokens], regimes[tokens] -> cosines and sines, [tokens, 2, rotary size / 2]"""
        angles = positions[:, None] * self.frequencies.to(positions.device).index_select(0, regimes)
        return torch.stack((angles.cos(), angles.sin()), dim=1) * self.amplitude


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Turn the leading part of each head, pairing its two halves. x is [tokens, heads, head size]."""
    half = rotation.shape[2]
    cos, sin = rotation[:, None, 0], rotation[:, None, 1]
    first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat((first * cos - second * sin, second * cos + first * sin, rest), dim=-1)
