"""What a layer takes besides its weights: the inputs of one step, and the cache that it declares."""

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

    token_types: Tensor = _ABSENT  # [tokens] which of a pair's texts each belongs to

    is_image: Tensor = _ABSENT  # [tokens] 1 for those that stand for an image
    image_features: Tensor = _ABSENT  # [tokens, hidden] what the tower gave for those, and zeros for the others
    ahead: Tensor = _ABSENT  # [tokens] how many later tokens belong to the same image

    taps: Tensor = _ABSENT  # [tokens, width] earlier layers' hidden states, for a draft head
    features: Tensor = _ABSENT  # [tokens, width] in a draft head, those or its own output for the position before
    is_draft: Tensor = _ABSENT  # [tokens] 1 where they are its own

    offset: Tensor = _ABSENT  # [rows] the row's first token among the step's
    length: Tensor = _ABSENT  # [rows] its tokens in this step
    start: Tensor = _ABSENT  # [rows] the position of its first token
    capacity: Tensor = _ABSENT  # [rows] how many of its tokens one expert takes
    dropped: Tensor = _ABSENT  # [rows] counts its assignments beyond that

    cache: Mapping[str, Tensor] = field(default_factory=dict)  # the tensors of the layer's CacheSpec
    slots: Tensor = _ABSENT  # [tokens] page * page size + place in the page. Padding goes to page 0
    page_table: Tensor = _ABSENT  # [rows, pages] each sequence's pages by position, with 0 where it holds none
    source: Tensor = _ABSENT  # [rows] the slot of the row's recurrent state, as ops/recurrent.py has it
    save_after: Tensor = _ABSENT  # [rows, saves] counts of its tokens after which that state is saved
    save_to: Tensor = _ABSENT  # [rows, saves] the slots for those

    adapters: Tensor = _ABSENT  # [tokens] the slot of each one's LoRA adapter, counted from 1, or 0 for none
    lora: Mapping[str, Tensor] = field(default_factory=dict)  # the tensors of the block's LoraSlots

    sampling: Mapping[str, Tensor] = field(default_factory=dict)  # the fields of ops.sampling.SamplingTensors

    @classmethod
    def from_names(cls, names: Sequence[str], tensors: Sequence[Tensor]) -> "StepInputs":
        fields: dict[str, Any] = {}
        for name, tensor in zip(names, tensors, strict=True):
            mapping, _, key = name.rpartition(".")
            (fields.setdefault(mapping, {}) if mapping else fields)[key] = tensor
        return cls(**fields)


@dataclass(frozen=True)
class CacheSpec:
    """What one layer keeps between steps. This base class keeps nothing.

    The runner allocates it, and the engine hands out its pages or its slots.
    """

    @property
    def window(self) -> int:
        """Layers with the same window share a page table. With 0, a sequence keeps all its pages."""
        return 0

    @property
    def tensors(self) -> dict[str, Operand]:
        """The paged tensors by name. They have one dtype and one shape, ["pages", heads, "page_slots", size]."""
        return {}

    @property
    def states(self) -> dict[str, "State"]:
        """The tensors that have a slot for each sequence, by name."""
        return {}

    @property
    def operands(self) -> dict[str, Operand]:
        """All that is allocated for this layer."""
        return self.tensors | {name: state.operand for name, state in self.states.items()}

    @property
    def inputs(self) -> Inputs:
        """The tensors, and what tells a layer where a step's tokens lie in them."""
        inputs = {f"cache.{name}": operand for name, operand in self.operands.items()}
        if self.tensors:
            inputs |= {"slots": PER_TOKEN, "page_table": Operand(("rows", "table_width"), torch.int32)}
        if self.states:
            saves = Operand(("rows", "saves"), torch.int32)
            inputs |= {"source": PER_ROW, "save_after": saves, "save_to": saves}
        return inputs

    def page_bytes(self, slots: int) -> int:
        return sum(tensor.sized({"pages": 1, "page_slots": slots}).nbytes for tensor in self.tensors.values())

    @property
    def state_bytes(self) -> int:
        return sum(state.saved.nbytes for state in self.states.values())

    def saved(self, layer: int, length: int) -> dict[str, Operand]:
        """A sequence's cache as it is saved or sent, whatever the page size.

        "3" names layer 3's paged tensors, [tensors, heads, length, size], and "3.tails" its state of that name.
        """
        sizes = {"pages": len(self.tensors), "page_slots": length}
        paged = {str(layer): tensor.sized(sizes) for tensor in self.tensors.values()}
        return paged | {f"{layer}.{name}": state.saved for name, state in self.states.items()}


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


@dataclass(frozen=True)
class LatentCache(PagedCache):
    """One vector for each token, which is every head's key and its value."""

    @property
    def tensors(self) -> dict[str, Operand]:
        return {"latents": super().tensors["keys"]}


@dataclass(frozen=True)
class SharedCache(CacheSpec):
    """Nothing of its own: the layer reads the cache of an earlier one."""

    source: int  # that layer's index
    spec: CacheSpec

    @property
    def window(self) -> int:
        return self.spec.window

    @property
    def inputs(self) -> Inputs:
        return self.spec.inputs


@dataclass(frozen=True)
class State:
    """A float32 tensor with a slot for each sequence, [slots, lines, width]."""

    lines: int
    segments: tuple[tuple[str, int], ...]  # of the width: the axis that ranks split it along, and its size

    @property
    def saved(self) -> Operand:
        return Operand((self.lines, sum(size for _, size in self.segments)), torch.float32)

    @property
    def operand(self) -> Operand:
        return Operand(("states", *self.saved.shape), torch.float32)


@dataclass(frozen=True)
class RecurrentCache(CacheSpec):
    """A convolution's last inputs, and for linear attention a matrix for each head. No length makes it grow."""

    tails: State
    matrices: State | None = None

    @property
    def states(self) -> dict[str, State]:
        return {"tails": self.tails} | ({"matrices": self.matrices} if self.matrices else {})
