"""What passes from a model to a back end: a pure function over the ops, and the shapes that it takes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..quantization.matrix import Quantized, describe
from ..quantization.scheme import Scheme

Weights = dict[str, Any]  # nested by layer, with tensors, or their descriptions, as leaves


@dataclass(frozen=True)
class Operand:
    """A tensor that a graph takes. A name in its shape is a size that changes from call to call."""

    shape: tuple[int | str, ...]
    dtype: torch.dtype
    packed: bool = False  # a weight matrix, or a stack of them, that the back end lays out as it likes
    scheme: Scheme | None = None  # if it is quantized. The shape and the dtype are then those that it stands for

    @property
    def portable(self) -> "Operand | Quantized[Operand]":
        """The tensors that the portable ops take for it."""
        if self.scheme is None:
            return self
        return replace(describe(self.scheme, self.sizes).map(lambda part: Operand(*part)), dtype=self.dtype)

    @property
    def nbytes(self) -> int:
        """Of those."""
        *rows, depth = self.sizes
        return math.prod(rows) * (self.scheme.row_bytes(depth) if self.scheme else depth * self.dtype.itemsize)

    @property
    def is_stack(self) -> bool:
        return len(self.shape) == 3

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape, if it has no names."""
        return tuple(map(int, self.shape))

    def sized(self, sizes: Mapping[str, int]) -> "Operand":
        return replace(self, shape=tuple(sizes[size] if isinstance(size, str) else size for size in self.shape))


@dataclass(frozen=True)
class Graph:
    """`function(weights, *inputs)` gives a tensor, or several. Its repr holds all that is traced, and nothing else."""

    name: str
    function: Callable[..., Any]
    weights: Weights
    inputs: tuple[Operand, ...]
    foreign_code: str = ""  # a digest of what is traced from other packages
