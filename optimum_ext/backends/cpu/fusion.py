"""Fusing neighbouring instructions into loops over tiles of rows.

All of a loop's instructions run on one tile before the next, so what passes between them stays in a core's cache, and
the threads meet once. That joins a norm's steps, a residual add with what follows, and rotation with the KV write.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from .program import (
    BY_ROW,
    Instruction,
    Size,
    Variable,
    View,
    written_by,
)

_TILE_ELEMENTS = 8192  # in a tile of a loop's widest operand
_MOST_TILE_ROWS = 64


@dataclass
class Loop:
    """Instructions that run together on one tile of rows after another."""

    rows: Variable | None  # None for one instruction that runs whole
    instructions: list[Instruction] = field(default_factory=list)
    written: set[int] = field(default_factory=set)  # buffers
    touched: set[int] = field(default_factory=set)
    across_rows: set[int] = field(default_factory=set)  # buffers in which one tile may touch another's rows
    widest: int = 1

    @property
    def tile_rows(self) -> int:
        return min(max(_TILE_ELEMENTS // self.widest, 1), _MOST_TILE_ROWS) if self.rows else 0

    def conflicts(self, other: "Loop") -> set[int]:
        """The buffers that one of the two writes and the other touches."""
        return (self.written & other.touched) | (other.written & self.touched)

    def extend(self, other: "Loop") -> None:
        self.instructions += other.instructions
        self.written |= other.written
        self.touched |= other.touched
        self.across_rows |= other.across_rows
        self.widest = max(self.widest, other.widest)


def fuse(instructions: Sequence[Instruction], counts: Sequence[Size]) -> list[Loop]:
    """Group instructions into loops. `counts` has the number of elements in each buffer."""
    loops: list[Loop] = []
    for instruction in instructions:
        loop, last = _as_loop(instruction, counts), loops[-1] if loops and loops[-1].rows else None
        if last and loop.rows == last.rows and not last.conflicts(loop) & (last.across_rows | loop.across_rows):
            last.extend(loop)
        elif last and loop.rows is None and instruction.kernel in BY_ROW and not last.conflicts(loop):
            loops.insert(-1, loop)  # such as widening a norm's weight, which needn't end the loop
        else:
            loops.append(loop)
    return loops


def row_pitch(count: Size, rows: Variable) -> int | None:
    """The elements in each row of a buffer of `count` elements, or None if it doesn't consist of `rows` rows."""
    if isinstance(count, int) or count.names != rows.names or count.shift or rows.shift or count.scale % rows.scale:
        return None
    return count.scale // rows.scale


def _as_loop(instruction: Instruction, counts: Sequence[Size]) -> Loop:
    views = {at: value for at, value in enumerate(instruction.arguments) if isinstance(value, View)}
    loop = Loop(None, [instruction], touched={view.buffer for view in views.values()})
    if instruction.kernel not in BY_ROW:
        return loop
    loop.written = {views[at].buffer for at in written_by(instruction)}
    whole = {view.buffer for at, view in views.items() if at in BY_ROW[instruction.kernel]}
    sliced = [view for at, view in views.items() if at not in BY_ROW[instruction.kernel]]
    rows = sliced[0].sizes[0] if sliced else 0
    if isinstance(rows, int) or rows.scale < 1 or any(view.sizes[0] != rows for view in sliced):
        return loop
    scattered = {view.buffer for view in sliced if not _keeps_to_its_row(view, row_pitch(counts[view.buffer], rows))}
    if not loop.written & scattered:
        loop.rows, loop.across_rows = rows, whole | scattered
        loop.widest = max(math.prod(_or_large(size) for size in view.sizes[1:]) for view in sliced)
    return loop


def _keeps_to_its_row(view: View, pitch: int | None) -> bool:
    if pitch is None or view.strides[0] != pitch:
        return False
    reach = sum(
        (_or_large(size) - 1) * _or_large(stride) for size, stride in zip(view.sizes[1:], view.strides[1:], strict=True)
    )
    return _or_large(view.offset) + reach < pitch


def _or_large(size: Size) -> int:
    return size if isinstance(size, int) and size >= 0 else 1 << 62
