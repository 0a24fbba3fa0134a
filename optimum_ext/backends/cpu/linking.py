"""Linking a program into the records of interpreter.h, and placing its buffers in memory."""

import struct
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import chain

from ...ops.graph import Operand
from .arguments import ABSENT, INTEGER, REAL, TENSOR
from .fusion import Loop, fuse, row_pitch
from .program import (
    BY_ROW,
    CALL,
    CALLBACK,
    DTYPES,
    MOST_AXES,
    Argument,
    Instruction,
    Size,
    Traced,
    View,
    evaluate,
    product,
)
from .tracing import names_of

_GIVEN, _CONSTANT, _ARENA, _TILE = range(4)
_USUAL_SIZE = 64  # of each name, for telling which buffers are alike in size


def link(
    traced: Traced, operands: Sequence[Operand], kernel: Callable[[str], int], targets: Sequence[int]
) -> "array[int]":
    """Encode a program for the interpreter, given a kernel's address by its name and the addresses of its targets."""
    program, names = traced.program, names_of(operands)
    dtypes = [DTYPES.index(operand.dtype) for operand in operands] + [buffer.dtype for buffer in program.buffers]
    counts = [product(operand.shape) for operand in operands] + [buffer.elements for buffer in program.buffers]
    instructions = [_with_shapes(instruction, operands, targets) for instruction in program.instructions]
    loops = fuse(instructions, counts)

    given = [*range(len(operands)), *(result.buffer for result in program.results)]
    places = {buffer: (_GIVEN, index) for index, buffer in enumerate(given)}
    places |= {buffer: (_CONSTANT, tensor.data_ptr()) for buffer, tensor in traced.constants.items()}
    capacities, uses = list(counts), Counter(buffer for loop in loops for buffer in loop.touched)
    usual = dict.fromkeys(names, _USUAL_SIZE)

    def share_cells(storage: int, moments: Iterable[set[int]]) -> None:
        cells = _share_cells(list(moments), lambda at: evaluate(capacities[at], usual) * DTYPES[dtypes[at]].itemsize)
        places.update({buffer: (storage, cell) for buffer, cell in cells.items()})

    for loop in loops:
        if loop.rows:  # what only this loop touches is held a tile at a time
            in_tile = {buffer for buffer in loop.written - loop.across_rows - places.keys() if uses[buffer] == 1}
            for buffer in in_tile:
                capacities[buffer] = loop.tile_rows * (row_pitch(counts[buffer], loop.rows) or 0)
            share_cells(_TILE, (in_tile & {view.buffer for view in each.views} for each in loop.instructions))
    share_cells(_ARENA, [loop.touched - places.keys() for loop in loops])

    records = _Records(names, dtypes, kernel)
    for buffer, dtype in enumerate(dtypes):
        place = places.get(buffer, (_CONSTANT, 0))  # nothing touches it
        records.buffers.append((*place, dtype, records.size(counts[buffer]), records.size(capacities[buffer])))
    for loop in loops:
        records.add_loop(loop)
    return records.words(len(given))


def _with_shapes(instruction: Instruction, operands: Sequence[Operand], targets: Sequence[int]) -> Instruction:
    """Fill in the shape of each whole operand, and the address of a CALL's or a CALLBACK's target."""

    def shaped(view: Argument) -> Argument:
        if not isinstance(view, View) or view.sizes:
            return view
        shape = operands[view.buffer].shape
        strides = (product(shape[axis + 1 :]) for axis in range(len(shape)))
        return View(view.buffer, 0, tuple(product([size]) for size in shape), tuple(strides))

    arguments = [shaped(argument) for argument in instruction.arguments]
    if instruction.kernel in (CALL, CALLBACK):
        assert isinstance(arguments[0], int)
        arguments[0] = targets[arguments[0]]
    return Instruction(instruction.kernel, tuple(arguments))


def _share_cells(moments: Sequence[set[int]], size_of: Callable[[int], int]) -> dict[int, int]:
    """Assign a cell to each buffer, given those touched at each moment. Buffers not live together may share one."""
    last = {buffer: moment for moment, buffers in enumerate(moments) for buffer in buffers}
    cells: dict[int, int] = {}
    sizes: list[int] = []
    free: list[int] = []
    for moment, buffers in enumerate(moments):
        for buffer in sorted(buffers - cells.keys()):
            size = size_of(buffer)
            if not free:
                free.append(len(sizes))
                sizes.append(size)
            free.remove(cell := min(free, key=lambda cell: abs(sizes[cell] - size)))
            cells[buffer], sizes[cell] = cell, max(sizes[cell], size)
        free += sorted(cells[buffer] for buffer in buffers if last[buffer] == moment)
    return cells


class _Records:
    """The tables of a linked program, as interpreter.h declares them."""

    def __init__(self, names: Sequence[str], dtypes: Sequence[int], kernel: Callable[[str], int]) -> None:
        self._symbols = {name: number for number, name in enumerate(names, 1)}
        self._dtypes, self._kernel, self._sizes = dtypes, kernel, dict[Size, int]()
        self.buffers, self._operands, self._instructions, self._loops = (list[Sequence[int]]() for _ in range(4))

    def size(self, size: Size) -> int:
        """A size's index in the table of sizes."""
        return self._sizes.setdefault(size, len(self._sizes))

    def add_loop(self, loop: Loop) -> None:
        self._loops.append((len(self._instructions), len(loop.instructions), self.size(loop.rows or 0), loop.tile_rows))
        for kernel, arguments in loop.instructions:
            self._instructions.append((self._kernel(kernel), len(self._operands), len(arguments)))
            for at, argument in enumerate(arguments):
                self._operands.append(self._operand(argument, bool(loop.rows) and at not in BY_ROW[kernel]))

    def words(self, given: int) -> "array[int]":
        words = array("q", (len(self._symbols), given))
        sizes = [self._size_record(size) for size in self._sizes]
        for records in (sizes, self.buffers, self._operands, self._instructions, self._loops):
            words.append(len(records))
            words.extend(chain.from_iterable(records))
        return words

    def _size_record(self, size: Size) -> Sequence[int]:
        if isinstance(size, int):
            return size, 0, 0, 0
        return (size.shift, size.scale, *(self._symbols[name] for name in size.names), 0)[:4]

    def _operand(self, argument: Argument, is_by_row: bool) -> Sequence[int]:
        if isinstance(argument, View):
            buffer, offset, sizes, strides = argument
            padding = [0] * (MOST_AXES - len(sizes))
            axes = (*map(self.size, sizes), *padding, *map(self.size, strides), *padding)
            return buffer, is_by_row, TENSOR, self.size(offset), self._dtypes[buffer], len(sizes), *axes
        if isinstance(argument, float):
            kind, value = REAL, struct.unpack("q", struct.pack("d", argument))[0]
        else:
            kind, value = (ABSENT, 0) if argument is None else (INTEGER, self.size(argument))
        return 0, 0, kind, value, *[0] * (2 + 2 * MOST_AXES)
