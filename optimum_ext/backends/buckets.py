"""Dividing a step's rows into passes: packed for symbolic shapes, or padded to a bucket for static ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..configs.resolved import ResolvedConfig
from ..configs.shapes import USUAL_LENGTH, default_buckets
from ..engine.executor import Row

_BATCH_RATIO = 4  # between one batch bucket and the next. A decode step's time grows slowly with its rows
_PACKED_TOKENS = 1024  # enough for the kernels' full speed; more would only take memory


class Shape(NamedTuple):
    """The shape of a static pass: `rows` of `stride` tokens, which attend over `positions`."""

    rows: int
    stride: int
    positions: int


Division = Iterator[tuple[list[int], Shape | None]]  # for each pass, the indices of its rows and the shape to pad to


def pack_rows(rows: Sequence[Row]) -> Division:
    """Put rows end to end with no padding, so that prompts and decodes share a pass over the weights."""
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
    """The static shapes that a config allows."""

    config: ResolvedConfig
    context_lengths: tuple[int, ...]
    generation_lengths: tuple[int, ...]

    @classmethod
    def exact(cls, config: ResolvedConfig) -> "Buckets":
        """Only the configured buckets, for a device where each shape is compiled."""
        return cls(config, config.context_lengths, config.generation_lengths)

    @classmethod
    def dense(cls, config: ResolvedConfig) -> "Buckets":
        """The configured buckets and those between them, for a device where a shape costs no compiling."""
        return cls(config, _without_wide_gaps(config.context_lengths), _without_wide_gaps(config.generation_lengths))

    def divide(self, rows: Sequence[Row]) -> Division:
        """Divide rows into context encoding passes and then generation passes, each in its smallest bucket."""
        if not self.config.generates:
            yield from self._divide_texts(rows)
            return
        capped, encoding, generating = list[int](), list[int](), list[int]()
        for index, row in enumerate(rows):
            if self._generates(row):
                generating.append(index)
            else:
                (capped if self._is_capped(row) else encoding).append(index)
        size = self.config.ctx_batch_size
        for members in (*_batched(capped, size), *_batched(encoding, size)):
            chosen = [rows[index] for index in members]
            stride = _smallest(self.context_lengths, max(len(row.tokens) for row in chosen))
            yield members, Shape(size, stride, self._positions(chosen) if any(row.start for row in chosen) else stride)
        for members in _batched(generating, size := self.config.tkg_batch_size):
            yield members, self._generation_shape(size, [rows[index] for index in members])

    def replay_shape(self, rows: Sequence[Row], batch_size: int) -> Shape | None:
        """The bucket for rows that all generate: a power of two of rows, or the whole batch. Otherwise None."""
        if len(rows) > batch_size or not all(map(self._generates, rows)):
            return None
        return self._generation_shape(min(1 << (len(rows) - 1).bit_length(), batch_size), rows)

    def _divide_texts(self, rows: Sequence[Row]) -> Division:
        """For a task that generates nothing: rows that have the same bucket run together."""
        by_bucket: dict[tuple[int, int], list[int]] = {}
        for index, row in enumerate(rows):
            stride = _smallest(self.context_lengths, len(row.tokens))
            by_bucket.setdefault((stride, self._positions([row]) if row.start else stride), []).append(index)
        for bucket, indices in by_bucket.items():
            for members in _batched(indices, self.config.batch_size):
                yield members, Shape(_smallest(batch_buckets(self.config.batch_size), len(members)), *bucket)

    def _is_capped(self, row: Row) -> bool:
        """Whether a capacity factor applies. A capped graph may drop any token, so other rows run apart."""
        return self.config.capacity_factor is not None and row.is_prompt

    def _generates(self, row: Row) -> bool:
        must_encode = self.config.role == "prefill" or self._is_capped(row) or row.images or not self.config.generates
        return len(row.tokens) == 1 + row.drafts and row.start > 0 and not must_encode

    def _generation_shape(self, count: int, rows: Sequence[Row]) -> Shape:
        drafts = max(row.drafts for row in rows)
        return Shape(count, 1 + (drafts and max(drafts, self.config.speculation_length)), self._positions(rows))

    def _positions(self, rows: Sequence[Row]) -> int:
        return _smallest(self.generation_lengths, max(row.end for row in rows))


def batch_buckets(batch_size: int) -> list[int]:
    """1, 4, 16 and so on, leaving out one that lies just below `batch_size`, and then `batch_size`."""
    powers = (_BATCH_RATIO**power for power in range(batch_size.bit_length()))
    return [*(rows for rows in powers if 2 * rows <= batch_size), batch_size]


def _without_wide_gaps(buckets: tuple[int, ...]) -> tuple[int, ...]:
    """Add the powers of two from the usual length up, so that a short row isn't padded to a long context."""
    return tuple(sorted({*buckets, *(size for size in default_buckets(buckets[-1]) if size >= USUAL_LENGTH)}))


def _batched(members: list[int], size: int) -> list[list[int]]:
    return [members[first : first + size] for first in range(0, len(members), size)]


def _smallest(buckets: Sequence[int], length: int) -> int:
    return next(bucket for bucket in buckets if bucket >= length)
