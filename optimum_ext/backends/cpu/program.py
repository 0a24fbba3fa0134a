"""A compiled graph as data: a flat list of kernel calls on numbered buffers, whose sizes may depend on named ones."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ops import quantized  # noqa: F401  (declares its ops)
from ...ops.library import PORTABLE, declare
from ...ops.sampling import RANKED

MOST_AXES = 6  # as in kernel.h
# In the order of dtypes.h. Only callbacks into torch compute with the last four.
DTYPES = (
    *(torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool),
    *(torch.int16, torch.float64, torch.complex64, torch.complex128),
)
KERNEL_DTYPES = DTYPES[:-4]


class Variable(NamedTuple):
    """shift + scale * the product of one or two named sizes, such as the number of tokens."""

    scale: int
    names: tuple[str, ...]
    shift: int = 0


Size = int | Variable


class Buffer(NamedTuple):
    dtype: int  # its index in DTYPES
    elements: Size
    is_constant: bool = False  # a tensor that the traced code held


class View(NamedTuple):
    """Elements of a buffer. With no sizes it is a whole weight or input, in the shape that the back end holds."""

    buffer: int
    offset: Size = 0
    sizes: tuple[Size, ...] = ()
    strides: tuple[Size, ...] = ()


Argument = View | Variable | int | float | None


class Instruction(NamedTuple):
    kernel: str
    arguments: tuple[Argument, ...]  # the results come last

    @property
    def views(self) -> list[View]:
        return [argument for argument in self.arguments if isinstance(argument, View)]


class Result(NamedTuple):
    buffer: int
    sizes: tuple[Size, ...]


class Program(NamedTuple):
    buffers: tuple[Buffer, ...]  # their numbers follow those of the graph's weights and inputs
    instructions: tuple[Instruction, ...]
    results: tuple[Result, ...]
    callbacks: tuple[str, ...] = ()  # what torch computes, for lack of a kernel

    def result_types(self, given: int, sizes: Mapping[str, int]) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """Each result's shape and dtype at these sizes. `given` counts the graph's weights and inputs."""
        return [
            (tuple(evaluate(size, sizes) for size in shape), DTYPES[self.buffers[buffer - given].dtype])
            for buffer, shape in self.results
        ]


class Traced(NamedTuple):
    """A program, with the tensors and functions that it refers to, which no file can hold."""

    program: Program
    constants: Mapping[int, Tensor] = {}  # by buffer
    # The first argument of CALL or CALLBACK is an index here: of another program, or of a Python function.
    targets: Sequence[Any] = ()


Callback = Callable[..., None]  # takes the loaded kernels, and then the instruction's other arguments

CALL, CALLBACK = "call", "callback"

# `ops.sample_tokens` with any top_k, from the rows of logits at `places`. `most` is the number of log-probabilities.
SAMPLE_ROWS = declare(
    "sample_rows(Tensor logits, Tensor settings, Tensor counts, Tensor history, Tensor biased, Tensor biases, "
    "Tensor noise, Tensor? places, int most) -> Tensor",
    lambda logits, settings, *others: logits.new_empty((settings.shape[0], RANKED + 2 * others[-1])),
)
OPS = {op._opname: op for op in (*PORTABLE, SAMPLE_ROWS)}  # each has a kernel of the same name and arguments

ELEMENTWISE = frozenset(
    """copy add sub mul div abs maximum minimum eq ne lt le where div_trunc div_floor remainder sqrt rsqrt exp log log1p
    cos sin erf tanh sigmoid silu gelu gelu_tanh softplus mish leaky_relu hardswish""".split()  # noqa: SIM905
)
# Kernels that can run on some of their arguments' rows at a time, each with the arguments that it needs whole.
BY_ROW: dict[str, tuple[int, ...]] = {
    **dict.fromkeys((*ELEMENTWISE, "sum", "mean", "amax", "amin", "softmax", "topk", "gather", "scatter_add"), ()),
    **dict.fromkeys(("take", "write_kv", "write_scaled_kv"), (0,)),
}
KERNELS = frozenset((*BY_ROW, *OPS, "iota"))


def written_by(instruction: Instruction) -> list[int]:
    """The positions of the arguments that one of KERNELS writes."""
    last = len(instruction.arguments) - 1
    if (op := OPS.get(instruction.kernel)) is None:
        return [last - 1, last] if instruction.kernel == "topk" else [last]
    changed = [at for at, formal in enumerate(op._schema.arguments) if formal.alias_info]
    return [*changed, last] if op._schema.returns else changed


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    return size if isinstance(size, int) else size.shift + size.scale * math.prod(values[name] for name in size.names)


def product(sizes: Iterable[Size | str]) -> Size:
    """Multiply sizes. Raises ValueError if no Variable can express the result."""
    factors = [Variable(1, (size,)) if isinstance(size, str) else size for size in sizes]
    scale = math.prod(factor for factor in factors if isinstance(factor, int))
    if not (variables := [factor for factor in factors if isinstance(factor, Variable)]):
        return scale
    names = tuple(sorted(name for variable in variables for name in variable.names))
    if len(names) > 2 or (len(variables) > 1 and any(variable.shift for variable in variables)):
        raise ValueError("a size depends on too many others")
    return Variable(scale * math.prod(variable.scale for variable in variables), names, scale * variables[0].shift)
