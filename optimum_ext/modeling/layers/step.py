"""What a layer takes besides its weights: the inputs of one step, and the cache that it declares."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...ops.graph import Operand

Inputs = dict[str, Operand]  # the fields of StepInputs that a layer reads. One of a mapping is named as "cache.keys"

PER_TOKEN, PER_ROW = Operand(("tokens",), torch.int32), Operand(("rows",), torch.int32)
_ABSENT: Any = None


@dataclass(frozen=True)
class StepInputs:
    """One step's tensors, as a layer sees them. Only the fields that the layer declares in `inputs` are set.

    The step's tokens lie flat, and a row is the run of them that belongs to one sequence. Indices are int32.
    """

    tokens: Tensor = _ABSENT  # [tokens] ids
    positions: Tensor = _ABSENT  # [tokens] each one's position in its sequence
    hidden: Tensor = _ABSENT  # [tokens, hidden] the previous layer's output
    position_table: Tensor = _ABSENT  # what the layer's position encoding computed for this step
    keep: Tensor = _ABSENT  # [kept] the tokens whose hidden states go on to the next layer
    local_tokens: Tensor = _ABSENT  # [local] 0, 1, 2, ... for this rank's share under sequence parallelism

    offset: Tensor = _ABSENT  # [rows] the row's first token among the step's
    length: Tensor = _ABSENT  # [rows] its tokens in this step
    start: Tensor = _ABSENT  # [rows] the position of its first token
    capacity: Tensor = _ABSENT  # [rows] how many of its tokens one expert takes
    dropped: Tensor = _ABSENT  # [rows] counts its assignments beyond that

    cache: Mapping[str, Tensor] = field(default_factory=dict)  # the tensors of the layer's CacheSpec
    slots: Tensor = _ABSENT  # [tokens] page * page size + place in the page. Padding goes to page 0
    page_table: Tensor = _ABSENT  # [rows, pages] each sequence's pages by position, with 0 where it holds none

    sampling: Mapping[str, Tensor] = field(default_factory=dict)  # the fields of ops.sampling.SamplingTensors

    @classmethod
    def from_names(cls, names: Sequence[str], tensors: Sequence[Tensor]) -> "StepInputs":
        fields: dict[str, Any] = {}
        for name, tensor in zip(names, tensors, strict=True):
            mapping, _, key = name.rpartition(".")
            (fields.setdefault(mapping, {}) if mapping else fields)[key] = tensor
        return cls(**fields)


class CacheSpec(ABC):
    """What one layer keeps between steps. The runner allocates it, and the engine hands out its pages."""

    window: int = 0  # layers with the same window share a page table. With 0, a sequence keeps all its pages

    @property
    @abstractmethod
    def tensors(self) -> dict[str, Operand]:
        """The cache's tensors by name. They have one dtype and one shape, ["pages", heads, "page_slots", size]."""

    @property
    def inputs(self) -> Inputs:
        """The tensors, and what tells a layer where a step's tokens lie in them."""
        addressing = {"slots": PER_TOKEN, "page_table": Operand(("rows", "table_width"), torch.int32)}
        return {f"cache.{name}": tensor for name, tensor in self.tensors.items()} | addressing

    def saved(self, length: int) -> Operand:
        """A sequence's cache as it is saved or sent: [tensors, heads, length, size], whatever the page size."""
        first, *_ = self.tensors.values()
        return first.sized({"pages": len(self.tensors), "page_slots": length})


@dataclass(frozen=True)
class PagedCache(CacheSpec):
    """Every token's key and value. They are two tensors, since Neuron's paged kernels take them so."""

    kv_heads: int
    size: int  # of a key or a value, with its scale if it is quantized
    dtype: torch.dtype

    @property
    def tensors(self) -> dict[str, Operand]:
        return dict.fromkeys(("keys", "values"), Operand(("pages", self.kv_heads, "page_slots", self.size), self.dtype))


@dataclass(frozen=True)
class WindowedCache(PagedCache):
    """A sliding layer's keys and values. A page is freed once it lies wholly before the last `window` positions."""

    window: int = 0
