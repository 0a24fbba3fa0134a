"""What passes from a model to a back end: a pure function over the ops, and the shapes that it takes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from ..quantization.matrix import Quantized, describe
from ..quantization.scheme import Scheme

Weights = dict[str, Any]  # nested by layer, with tensors, or their descriptions, as leaves


@dataclass(frozen=True)
class Operand:
    """A tensor that a graph takes. A name in its shape is a size that changes from call to call."""

    shape: tuple[int | str, ...]
    dtype: torch.dtype
    packed: bool = False  # a weight matrix, or a stack of them, in a layout that the back end chooses
    scheme: Scheme | None = None  # if it is quantized. The shape and the dtype are then those that it stands for

    @property
    def portable(self) -> "Operand | Quantized[Operand]":
        """The tensors that the portable ops take for this operand: itself, or a quantized matrix's parts."""
        if self.scheme is None:
            return self
        return replace(describe(self.scheme, self.sizes).map(lambda part: Operand(*part)), dtype=self.dtype)

    @property
    def nbytes(self) -> int:
        """The size of the tensors in `portable`."""
        *rows, depth = self.sizes
        return math.prod(rows) * (self.scheme.row_bytes(depth) if self.scheme else depth * self.dtype.itemsize)

    @property
    def is_stack(self) -> bool:
        return len(self.shape) == 3

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape as integers. It must have no named sizes."""
        return tuple(map(int, self.shape))

    def sized(self, sizes: Mapping[str, int]) -> "Operand":
        return replace(self, shape=tuple(sizes[size] if isinstance(size, str) else size for size in self.shape))


@dataclass(frozen=True)
class Graph:
    """A function to compile, called as `function(weights, *inputs)`. Its repr is all that a trace depends on."""

    name: str
    function: Callable[..., Any]
    weights: Weights
    inputs: tuple[Operand, ...]
    foreign_code: str = ""  # a digest of what is traced from other packages

    def flatten(
        self, layout: Callable[[Operand], Any] = lambda weight: weight.portable
    ) -> tuple[list[Operand], Callable[..., Any]]:
        """The graph's plain tensors, which are its weights in `layout` and then its inputs, and a function of them."""
        operands, structure = tree_flatten((tree_map(layout, self.weights), *self.inputs))
        return operands, lambda *tensors: self.function(*tree_unflatten(tensors, structure))
