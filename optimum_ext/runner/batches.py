"""From the engine's rows to the tensors of a call: packed for symbolic shapes, or padded to a bucket."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from ..configs.resolved import ResolvedConfig
from ..configs.shapes import USUAL_LENGTH, default_buckets
from ..engine.executor import Row, Want
from ..ops import Rows
from .transfer import to_device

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
    drafts: int
    prompts_apart: bool  # a capped graph has no room for tokens that may not be dropped
    only_encodes: bool  # there is no token-generation graph

    @classmethod
    def of(cls, config: ResolvedConfig) -> "Buckets":
        context, generation = config.context_lengths, config.generation_lengths
        if not config.is_neuron:
            context, generation = _without_wide_gaps(context), _without_wide_gaps(generation)
        rules = config.speculation_length, config.capacity_factor is not None, config.role == "prefill"
        return cls(config.ctx_batch_size, context, config.tkg_batch_size, generation, *rules)

    def calls(self, rows: Sequence[Row]) -> Iterator[Call]:
        """Context encoding, then token generation or speculation, each in the smallest bucket that fits."""
        encoding: dict[bool, list[int]] = {False: [], True: []}
        generating: list[int] = []
        for index, row in enumerate(rows):
            is_capped = self.prompts_apart and row.is_prompt
            (generating if self._generates(row) else encoding[is_capped]).append(index)
        for members in (*_cut(encoding[True], self.context_rows), *_cut(encoding[False], self.context_rows)):
            stride = _smallest(self.context_encoding, max(len(rows[index].tokens) for index in members))
            from_start = all(rows[index].start == 0 for index in members)
            yield members, Shape(self.context_rows, stride, stride if from_start else self._reach(rows, members))
        for members in _cut(generating, self.generation_rows):
            yield members, self._generating(self.generation_rows, rows, members)

    def for_replay(self, rows: Sequence[Row], batch_size: int) -> Shape | None:
        """If all of them generate: a power of two of rows, or the whole batch."""
        if len(rows) > batch_size or not all(map(self._generates, rows)):
            return None
        return self._generating(min(1 << (len(rows) - 1).bit_length(), batch_size), rows, range(len(rows)))

    def _generates(self, row: Row) -> bool:
        must_encode = self.only_encodes or (self.prompts_apart and row.is_prompt)
        return len(row.tokens) == 1 + row.drafts and row.start > 0 and not must_encode

    def _generating(self, count: int, rows: Sequence[Row], members: Sequence[int]) -> Shape:
        drafts = max(rows[index].drafts for index in members)
        return Shape(count, 1 + (drafts and max(drafts, self.drafts)), self._reach(rows, members))

    def _reach(self, rows: Sequence[Row], members: Sequence[int]) -> int:
        return _smallest(self.token_generation, max(rows[index].end for index in members))


def _without_wide_gaps(buckets: tuple[int, ...]) -> tuple[int, ...]:
    """Add the powers of two from the usual length up, so that a short row is never padded to a long context."""
    return tuple(sorted({*buckets, *(size for size in default_buckets(buckets[-1]) if size >= USUAL_LENGTH)}))


def _cut(members: list[int], size: int) -> list[list[int]]:
    return [members[first : first + size] for first in range(0, len(members), size)]


def _smallest(buckets: Sequence[int], length: int) -> int:
    return next(bucket for bucket in buckets if bucket >= length)


class Batch(NamedTuple):
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    regimes: Tensor  # [tokens] of RoPE
    rows: Rows
    logit_index: Tensor  # [wanted] the tokens whose logits are computed
    every_token: Tensor  # [tokens] 0, 1, 2, ...
    logit_ranges: list[slice]  # each row's among them
    offsets: list[int]  # each row's first token among the call's


class Layout(NamedTuple):
    """A batch's tensors, one after another in one array."""

    words: "array[int]"
    lengths: list[int]
    sizes: dict[str, int]
    logit_ranges: list[slice]
    offsets: list[int]

    @property
    def addresses(self) -> list[int]:
        return list(accumulate([4 * length for length in self.lengths[:-1]], initial=self.words.buffer_info()[0]))

    def to(self, device: torch.device) -> Batch:
        """On the host, the tensors share this memory."""
        parts = to_device(torch.frombuffer(self.words, dtype=torch.int32), device).split_with_sizes(self.lengths)
        rows = Rows._make((*parts[3:7], parts[7].view(self.sizes["rows"], -1)))
        return Batch(parts[0], parts[1], parts[2], rows, parts[8], parts[9], self.logit_ranges, self.offsets)


def build_batch(
    rows: Sequence[Row], shape: Shape | None, page_size: int, long_beyond: int | None, device: torch.device
) -> Batch:
    return lay_out_batch(rows, shape, page_size, long_beyond).to(device)


def lay_out_batch(rows: Sequence[Row], shape: Shape | None, page_size: int, long_beyond: int | None) -> Layout:
    # In lists, then one array: after a pass over the weights the caches are cold, and each call into a library is slow.
    row_count, stride, reach = shape or (len(rows), 0, max(row.end for row in rows))
    width = -(-reach // page_size)
    columns: list[list[int]] = [[] for _ in range(9)]
    tokens, positions, regimes, slots, offset, length, start, table, wanted = columns
    ranges = []
    for row in rows:
        first, size, pages = len(tokens), len(row.tokens), row.pages[0][:width]
        span, padding = range(row.start, row.start + size), [0] * (stride - size)
        tokens += [*row.tokens, *padding]
        positions += [*span, *padding]
        regimes += [int(long_beyond is not None and row.total > long_beyond)] * size + padding
        slots += [pages[position // page_size] * page_size + position % page_size for position in span] + padding
        offset.append(first)
        length.append(size)
        start.append(row.start)
        table += [*pages, *[0] * (width - len(pages))]
        logits = 0 if row.want is Want.NOTHING else size if row.want is Want.ALL_LOGITS else 1 + row.drafts
        ranges.append(slice(len(wanted), len(wanted) + logits))
        wanted += range(first + size - logits, first + size)
    for _ in range(row_count - len(rows)):
        offset.append(len(tokens))
        for column, size in zip(
            (tokens, positions, regimes, slots, length, start, table), [stride] * 4 + [1, 1, width], strict=True
        ):
            column += [0] * size
    wants_many = any(row.drafts or row.want is Want.ALL_LOGITS for row in rows)
    least_wanted = 1 if shape is None else len(tokens) if wants_many else row_count
    wanted += [0] * (least_wanted - len(wanted))
    columns.append(list(range(len(tokens))))
    sizes = {"tokens": len(tokens), "rows": row_count, "table_width": width, "wanted": len(wanted)}
    return Layout(array("i", chain(*columns)), list(map(len, columns)), sizes, ranges, offset[: len(rows)])


def is_capped(rows: Sequence[Row], capacity: Callable[[int], int] | None) -> bool:
    """Whether the call encodes a prompt under a capacity factor."""
    return capacity is not None and any(row.is_prompt for row in rows)


def wants_logits(rows: Sequence[Row], samples: bool) -> bool:
    """Whether the host needs them. `samples` says that the device draws the tokens."""
    return any(row.want is not Want.NOTHING and not (samples and row.want is Want.TOKEN) for row in rows)


def build_capacities(rows: Sequence[Row], count: int, capacity: Callable[[int], int] | None) -> Tensor:
    """How many tokens of each row an expert takes, padded to `count` rows. Only a prompt's are ever dropped."""
    each = [capacity(len(row.tokens)) if capacity and row.is_prompt else len(row.tokens) for row in rows]
    return torch.tensor(each + [0] * (count - len(rows)), dtype=torch.int32, device="cpu")
