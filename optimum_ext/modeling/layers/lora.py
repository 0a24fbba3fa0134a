"""The slots in which a block's linear layers hold LoRA adapters, and attaching those to the layers' weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...ops.graph import Operand, Weights
from ...ops.lora import MOST_PARTS
from ..weights import Weight
from .step import Inputs, StepInputs

Path = tuple[str, ...]  # of keys, from a block's weights to a linear layer's


def linear_layers(weights: Weights, path: Path = ()) -> Iterator[tuple[Path, Weight]]:
    """The layers that an adapter can change without being merged, each with its matrix."""
    for key, value in weights.items():
        if isinstance(value, dict):
            yield from linear_layers(value, (*path, key))
        elif key == "weight" and _is_linear(value):
            yield path, value


def _is_linear(weight: Weight) -> bool:
    return weight.is_matrix and len(weight.parts) <= MOST_PARTS and weight.parts[0].name.endswith(".weight")


@dataclass(frozen=True)
class LoraSlots:
    """One linear layer's room for adapters. Its tensors are inputs of the graph, as `ops.add_lora` takes them."""

    path: Path
    widths: tuple[int, ...]  # of the layers that are joined in this one
    depth: int
    slots: int
    rank: int

    @property
    def names(self) -> list[str]:
        return ["/".join((*self.path, tensor)) for tensor in ("down", "up", "ranks")]

    def inputs(self, dtype: torch.dtype) -> Inputs:
        slots, parts = self.slots, len(self.widths)
        down, up = (slots, parts * self.rank, self.depth), (slots, self.rank, sum(self.widths))
        operands = Operand(down, dtype), Operand(up, dtype), Operand((slots, parts), torch.int32)
        return {f"lora.{name}": operand for name, operand in zip(self.names, operands, strict=True)}

    def __call__(self, step: StepInputs, adapters: Tensor, product: Tensor, x: Tensor) -> Tensor:
        edges = accumulate((*self.widths, *[0] * MOST_PARTS)[: MOST_PARTS - 1])
        down, up, ranks = (step.lora[name] for name in self.names)
        return ops.add_lora(product, x.contiguous(), adapters, down, up, ranks, *edges)


def with_adapters(weights: Weights, layers: Sequence[LoraSlots], step: StepInputs, adapters: dict[str, Tensor]) -> Any:
    """A block's weights with a function under "lora" in each layer's, which `linear` applies.

    `adapters` has the slots of the tokens that each part of the block sees.
    """

    def attach(node: Weights, path: Path, function: Any) -> Weights:
        return node | ({path[0]: attach(node[path[0]], path[1:], function)} if path else {"lora": function})

    for layer in layers:
        weights = attach(weights, layer.path, partial(layer, step, adapters[layer.path[0]]))
    return weights
