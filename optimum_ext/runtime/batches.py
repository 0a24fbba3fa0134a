"""From the engine's rows to the tensors of a call: packed for symbolic shapes, or padded to a bucket."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..configs.neuron_config import NeuronConfig
from ..engine.executor import Row, Want
from ..ops import Rows

_PACKED_TOKENS = 1024  # enough rows for the kernels' full speed; more would only take memory


class Shape(NamedTuple):
    """A static graph's: `rows` of `stride` tokens, which attend over `positions`."""

    rows: int
    stride: int
    positions: int


Call = tuple[list[int], Shape | None]  # which of the step's rows, and the shape to pad them to


def packed_calls(rows: Sequence[Row]) -> Iterator[Call]:
    """Prompts and decodes share a pass over the weights."""
    members: list[int] = []
    tokens = 0
    for index, row in enumerate(rows):
        if members and tokens + len(row.tokens) > _PACKED_TOKENS:
            yield members, None
            members, tokens = [], 0
        members.append(index)
        tokens += len(row.tokens)
    yield members, None


@dataclass(frozen=True)
class Buckets:
    context_rows: int
    context_encoding: tuple[int, ...]
    generation_rows: int
    token_generation: tuple[int, ...]

    @classmethod
    def of(cls, config: NeuronConfig) -> "Buckets":
        def reaching(buckets: tuple[int, ...] | None, longest: int) -> tuple[int, ...]:
            return buckets if buckets and buckets[-1] >= longest else (*(buckets or ()), longest)

        context = reaching(config.context_encoding_buckets, config.max_context_length)
        generation = reaching(config.token_generation_buckets, config.sequence_length)
        return cls(config.ctx_batch_size, context, config.tkg_batch_size, generation)

    def calls(self, rows: Sequence[Row]) -> Iterator[Call]:
        """Context encoding, then token generation, each in the smallest bucket that fits."""
        generating = [index for index, row in enumerate(rows) if len(row.tokens) == 1 and row.start > 0]
        encoding = [index for index in range(len(rows)) if index not in generating]
        for first in range(0, len(encoding), self.context_rows):
            members = encoding[first : first + self.context_rows]
            stride = _smallest(self.context_encoding, max(len(rows[index].tokens) for index in members))
            from_start = all(rows[index].start == 0 for index in members)
            yield members, Shape(self.context_rows, stride, stride if from_start else self.token_generation[-1])
        if generating:
            positions = _smallest(self.token_generation, max(rows[index].start + 1 for index in generating))
            yield generating, Shape(self.generation_rows, 1, positions)


def _smallest(buckets: Sequence[int], length: int) -> int:
    return next(bucket for bucket in buckets if bucket >= length)


class Batch(NamedTuple):
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    regimes: Tensor  # [tokens] of RoPE
    rows: Rows
    logit_index: Tensor  # [wanted] the tokens whose logits are computed
    logit_ranges: list[slice]  # each row's among them


def build_batch(
    rows: Sequence[Row], shape: Shape | None, page_size: int, long_beyond: int | None, device: torch.device
) -> Batch:
    if shape is None:
        shape = Shape(len(rows), 0, max(row.start + len(row.tokens) for row in rows))
    count = shape.rows * shape.stride or sum(len(row.tokens) for row in rows)
    tokens, positions, regimes, slots = np.zeros((4, count), np.int32)
    offset, length, start = np.zeros((3, shape.rows), np.int32)
    table = np.zeros((shape.rows, -(-shape.positions // page_size)), np.int32)
    offset[:] = np.arange(shape.rows) * shape.stride
    wanted: list[int] = []
    ranges, first = [], 0
    for index, row in enumerate(rows):
        size = len(row.tokens)
        own, pages = slice(first, first + size), row.pages[: table.shape[1]]
        offset[index], length[index], start[index], table[index, : len(pages)] = first, size, row.start, pages
        tokens[own], positions[own] = row.tokens, range(row.start, row.start + size)
        regimes[own] = long_beyond is not None and row.total > long_beyond
        slots[own] = table[index, positions[own] // page_size] * page_size + positions[own] % page_size
        logits = 0 if row.want is Want.NOTHING else size if row.want is Want.ALL_LOGITS else 1
        ranges.append(slice(len(wanted), len(wanted) + logits))
        wanted += range(own.stop - logits, own.stop)
        first += shape.stride or size
    if shape.stride:
        wanted += [0] * ((shape.rows if len(wanted) <= shape.rows else count) - len(wanted))

    def tensor(values: "np.ndarray | list[int]") -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    layout = Rows(*map(tensor, (slots, offset, length, start, table)))
    return Batch(tensor(tokens), tensor(positions), tensor(regimes), layout, tensor(wanted), ranges)
