"""Programs as files. One from a cache or an artifact is checked before it runs, since it may be anyone's."""

import json
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

import torch
from pydantic import TypeAdapter

from ...ops.graph import Operand
from .program import (
    KERNEL_DTYPES,
    KERNELS,
    MOST_AXES,
    OPS,
    Instruction,
    Program,
    Size,
    Variable,
    View,
    product,
    written_by,
)

_MOST_BYTES = 1 << 20
_LARGEST = 1 << 31  # of any integer
# The elements that a program may hold and touch for a token, as multiples of the graph's widest axis.
_MOST_MEMORY, _MOST_WORK = 128, 1024


def write_program(program: Program) -> bytes:
    return json.dumps(program, separators=(",", ":")).encode()


def parse_program(path: Path) -> Program:
    """Read a program, or raise ValueError or OSError. It isn't safe to run until it has passed `check_program`."""
    with path.open("rb") as file:
        return _adapter().validate_json(file.read(_MOST_BYTES), strict=True)


@cache
def _adapter() -> TypeAdapter[Program]:
    return TypeAdapter(Program)


def check_program(program: Program, weights: Sequence[Operand], inputs: Sequence[Operand]) -> None:
    """Raise ValueError unless a program is self-contained, and safe to run on a graph's weights and inputs.

    A file may come from anywhere, so this checks all that the interpreter relies on. The interpreter itself holds each
    operand to the bounds of its buffer, and each kernel checks its shapes and indices.
    """
    given = len(weights) + len(inputs)
    temporaries = range(given, given + len(program.buffers))
    _require(not program.callbacks, "it calls back into torch")
    for buffer in program.buffers:
        _require(not buffer.is_constant and buffer.dtype in range(len(KERNEL_DTYPES)), "a buffer can't be made")
    _check_sizes(program, weights, inputs)
    filled = set(range(given))
    for instruction in program.instructions:
        written = _check_instruction(instruction, weights, given, temporaries)
        read = [view.buffer for view in instruction.views]
        _require(filled.issuperset(set(read) - written), "it reads a buffer that nothing has written")
        _require(all(read.count(buffer) == 1 for buffer in written), "a kernel reads what it writes")
        filled |= written
    results = [result.buffer for result in program.results]
    _require(0 < len(results) == len(filled.intersection(results, temporaries)), "a result is missing")
    for result in program.results:
        elements = program.buffers[result.buffer - given].elements
        _require(elements == product(result.sizes), "a result has the wrong size")


def _check_instruction(
    instruction: Instruction, weights: Sequence[Operand], given: int, temporaries: range
) -> set[int]:
    """Check one instruction, and return the buffers that it writes."""
    kernel, arguments = instruction
    _require(kernel in KERNELS and len(arguments) > (kernel == "topk"), "it calls an unknown kernel")
    for operand in instruction.views:
        _require(operand.buffer in range(temporaries.stop if operand.sizes else given), "an operand has no buffer")
    formals = OPS[kernel]._schema.arguments if kernel in OPS else []
    _require(len(arguments) >= len(formals), "a kernel lacks arguments")
    for formal, view in zip(formals, arguments, strict=False):
        if formal.name == "group":  # it holds addresses, so it must be one that the back end made
            groups = [View(at) for at, weight in enumerate(weights) if weight.dtype == torch.int32]
            _require(view in groups, "a collective has no group")
    written = set()
    for position in written_by(instruction):
        # An op may change an input, such as the KV cache. Any other result goes to a temporary.
        allowed = range(len(weights), given) if position < len(formals) else temporaries
        view = arguments[position]
        _require(isinstance(view, View) and view.buffer in allowed, "it writes where it may not")
        written.add(view.buffer)  # type: ignore[union-attr]
    return written


def _check_sizes(program: Program, weights: Sequence[Operand], inputs: Sequence[Operand]) -> None:
    """Check that work and memory grow in proportion to a step's tokens and rows, and not with the KV cache."""
    names = {operand.shape[0] for operand in inputs if isinstance(operand.shape[0], str) and len(operand.shape) <= 3}
    for size in _sizes_in(program):
        _require(isinstance(size, int) or (len(size.names) == 1 and size.names[0] in names), "a size has a wrong name")
        _require(_magnitude(size) < _LARGEST, "a size is out of range")
    views = [view for instruction in program.instructions for view in instruction.views]
    _require(all(len(result.sizes) <= MOST_AXES for result in program.results), "a result has too many axes")
    _require(all(len(view.sizes) == len(view.strides) <= MOST_AXES for view in views), "an operand has the wrong rank")
    counts = [buffer.elements for buffer in program.buffers] + [product(view.sizes) for view in views]
    _require(all(isinstance(count, int) or len(count.names) == 1 for count in counts), "it grows with a square")
    widest = max(size for operand in (*weights, *inputs) for size in (*operand.shape, 1) if isinstance(size, int))
    memory = sum(_magnitude(buffer.elements) for buffer in program.buffers)
    _require(memory <= _MOST_MEMORY * widest, "it takes too much memory")
    _require(sum(map(_magnitude, counts)) <= _MOST_WORK * widest, "it does too much work")


def _magnitude(size: Size) -> int:
    """An upper bound on a size, for each token."""
    return abs(size) if isinstance(size, int) else abs(size.scale) + abs(size.shift)


def _sizes_in(program: Program) -> Iterator[Size]:
    yield from (buffer.elements for buffer in program.buffers)
    yield from (size for result in program.results for size in result.sizes)
    for instruction in program.instructions:
        for argument in instruction.arguments:
            if isinstance(argument, View):
                yield from (argument.offset, *argument.sizes, *argument.strides)
            elif isinstance(argument, Variable | int):
                yield argument


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise ValueError(problem)
