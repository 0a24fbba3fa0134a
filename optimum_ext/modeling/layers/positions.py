"""Position encodings: how attention learns where tokens are.

An encoding computes a table once a step, outside the graphs, and every block that uses it takes the table as an input.
So what is left out of an encoding's repr, such as RoPE's frequencies, is no part of a graph.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..weights import Slice


class Encoded(NamedTuple):
    queries: Tensor  # [tokens, heads, head size]
    keys: Tensor | None  # None in a layer that reads another's
    slopes: Tensor | None = None  # [heads]


@dataclass(frozen=True, eq=False)
class Positions:
    """A position encoding. This base class encodes nothing, as when the embedding holds the positions."""

    # The longest sequence that a scaling is meant for, and the length past which it changes, at every position.
    longest: int = field(default=0, repr=False, kw_only=True)
    long_beyond: int | None = field(default=None, repr=False, kw_only=True)
    # The longest sequence for which the table is right, if the encoding changes with every length past that.
    limit: int | None = field(default=None, repr=False, kw_only=True)

    @property
    def table_shape(self) -> tuple[int | str, ...]:
        return (1,)

    def table(self, positions: Tensor, regimes: Tensor) -> Tensor:
        """Compute the table from positions[tokens] and regimes[tokens], which are 1 past `long_beyond` tokens."""
        return positions.new_zeros(1, dtype=torch.float32)

    def grid_table(self, positions: Tensor, regimes: Tensor, grid: Tensor) -> Tensor:
        """`table` for a pass with images. grid[tokens, 2] has each token's row and column in its image, or zeros."""
        return self.table(positions, regimes)

    def __call__(self, queries: Tensor, keys: Tensor | None, table: Tensor) -> Encoded:
        return Encoded(queries, keys)

    def for_heads(self, heads: Slice) -> "Positions":
        """The encoding for a rank that attends with only these heads."""
        return self


NO_POSITIONS = Positions()


@dataclass(frozen=True, eq=False)
class Rope(Positions):
    """RoPE on the first `size` values of each head. It pairs their two halves, or if `interleaved` neighbours."""

    size: int
    frequencies: Tensor = field(repr=False)  # [regimes, size / 2]
    amplitudes: Tensor = field(repr=False)  # [regimes]
    interleaved: bool = False
    # [2, size / 2], with 1 for each frequency that turns with an image's rows, and then with its columns.
    grid_axes: Tensor | None = field(default=None, repr=False)

    @property
    def table_shape(self) -> tuple[int | str, ...]:
        return ("tokens", 2, self.size // 2)

    def table(self, positions: Tensor, regimes: Tensor) -> Tensor:
        return self._table(positions[:, None], regimes)

    def grid_table(self, positions: Tensor, regimes: Tensor, grid: Tensor) -> Tensor:
        if self.grid_axes is None:
            return self.table(positions, regimes)
        follows = self.grid_axes.to(positions.device, non_blocking=True)
        return self._table(positions[:, None] + grid[:, :1] * follows[0] + grid[:, 1:] * follows[1], regimes)

    def _table(self, positions: Tensor, regimes: Tensor) -> Tensor:
        regimes = regimes.clamp(max=len(self.amplitudes) - 1)  # other layers' RoPE may have more regimes than this one
        angles = positions * self.frequencies.to(positions.device, non_blocking=True).index_select(0, regimes)
        amplitudes = self.amplitudes.to(positions.device, non_blocking=True).index_select(0, regimes)
        return torch.stack((angles.cos(), angles.sin()), dim=1) * amplitudes[:, None, None]

    def __call__(self, queries: Tensor, keys: Tensor | None, table: Tensor) -> Encoded:
        return Encoded(self._rotate(queries, table), None if keys is None else self._rotate(keys, table))

    def _rotate(self, x: Tensor, table: Tensor) -> Tensor:
        """Rotate x. Interleaved pairs come out as halves, which is harmless: queries and keys are reordered alike."""
        cos, sin, size = table[:, None, 0], table[:, None, 1], self.size
        first, second = (x[..., 0:size:2], x[..., 1:size:2]) if self.interleaved else x[..., :size].chunk(2, dim=-1)
        return torch.cat((first * cos - second * sin, second * cos + first * sin, x[..., size:]), dim=-1)


@dataclass(frozen=True, eq=False)
class Alibi(Positions):
    """ALiBi: a slope for each head, by which a score falls with the distance to its key."""

    heads: int
    bias_max: float = field(repr=False)
    shard: Slice | None = field(default=None, repr=False)  # the heads that this rank attends with

    @property
    def table_shape(self) -> tuple[int | str, ...]:
        return (self.heads if self.shard is None else self.shard.size,)

    def for_heads(self, heads: Slice) -> Positions:
        return replace(self, shard=heads)

    def table(self, positions: Tensor, regimes: Tensor) -> Tensor:
        """The slopes. If the heads aren't a power of two, every second slope of the next power comes first."""
        count = 2 ** math.ceil(math.log2(self.heads))
        slopes = [2 ** (-self.bias_max * (index + 1) / count) for index in range(count)]
        ordered = slopes if count == self.heads else (slopes[1::2] + slopes[::2])[: self.heads]
        if (shard := self.shard) is not None:
            ordered = ordered[shard.start : shard.stop] + [0.0] * (shard.size - len(shard))
        return torch.tensor(ordered, dtype=torch.float32, device="cpu").to(positions.device, non_blocking=True)

    def __call__(self, queries: Tensor, keys: Tensor | None, table: Tensor) -> Encoded:
        return Encoded(queries, keys, table)


@dataclass(frozen=True, eq=False)
class QueryGain(Positions):
    """Scales the queries by `gain` * (1 + `growth` * ln(1 + the whole periods up to and including the token))."""

    gain: float = field(default=1.0, repr=False)
    growth: float = field(default=0.0, repr=False)
    period: int = field(default=1, repr=False)

    @property
    def table_shape(self) -> tuple[int | str, ...]:
        return ("tokens",)

    def table(self, positions: Tensor, regimes: Tensor) -> Tensor:
        return self.gain * (1 + self.growth * ((positions + 1) // self.period).float().log1p())

    def __call__(self, queries: Tensor, keys: Tensor | None, table: Tensor) -> Encoded:
        return Encoded(queries * table[:, None, None], keys)
