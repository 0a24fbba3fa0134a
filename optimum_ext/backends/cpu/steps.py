"""A whole step as one program, which calls each stage's program in turn."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from ctypes import addressof, c_char
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ...errors import CompilationError
from ...ops.graph import Operand
from .arguments import unpack_arguments
from .kernels import Kernels, Native
from .linking import link
from .program import CALL, CALLBACK, DTYPES, Callback, Traced, evaluate
from .recording import UntraceableError, active
from .tracing import names_of, trace


@dataclass(frozen=True, eq=False)
class Subprogram:
    """A graph's program. Calling it while a step is traced records the call."""

    name: str
    traced: Traced
    operands: Sequence[Operand]

    def __call__(self, *tensors: Tensor) -> Any:
        recorder, program, sizes = active.get(), self.traced.program, self._sizes_of(tensors)
        with _disable_current_modes():
            results = [
                recorder.new(
                    [evaluate(size, sizes) for size in shape], DTYPES[program.buffers[at - len(tensors)].dtype]
                )
                for at, shape in program.results
            ]
            recorder.emit_to(CALL, self, *sizes.values(), *map(recorder.contiguous, tensors), *results)
        return results[0] if len(results) == 1 else results

    def _sizes_of(self, tensors: Sequence[Tensor]) -> dict[str, int]:
        """In the order of `names_of`. The interpreter passes on bare addresses, so the shapes are checked here."""
        sizes: dict[str, int] = {}
        for operand, tensor in zip(self.operands, tensors, strict=True):
            named = zip(operand.shape, tensor.shape, strict=False)
            wanted = tuple(sizes.setdefault(size, own) if isinstance(size, str) else size for size, own in named)
            if (tensor.shape, tensor.dim(), tensor.dtype) != (wanted, len(operand.shape), operand.dtype):
                raise UntraceableError(f"the {self.name} graph is given a tensor that isn't {operand.shape}")
        return sizes


class StepCompiler:
    """Its steps share an arena, so they run one at a time."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels, self._arena = kernels, kernels.new_arena()
        self._linked: dict[Subprogram, _Linked] = {}

    def compile(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Operand]) -> "Step":
        try:
            traced = trace(function, inputs)
            return Step(self._link(Subprogram("step", traced, inputs)), self._kernels, self._arena)
        except (UntraceableError, ValueError) as cause:
            raise CompilationError(f"The graphs can't be joined into a step, since {cause}.") from cause

    def call_back(self, function: Callable[..., None], *tensors: Tensor) -> None:
        with _disable_current_modes():
            active.get().emit_to(CALLBACK, lambda _, *values: function(*values), *tensors)

    def _link(self, source: Subprogram) -> "_Linked":
        targets: list[Any] = []
        for target in source.traced.targets:
            if isinstance(target, Subprogram) and target not in self._linked:
                self._linked[target] = self._link(target)
            targets.append(self._linked.get(target) or partial(_call_back, target, self._kernels))
        addresses = [own.native.address if isinstance(own, _Linked) else id(own) for own in targets]
        words = link(source.traced, source.operands, self._kernels.find, addresses)
        return _Linked(source, self._kernels.new_program(source.name, words), targets)


@dataclass(frozen=True)
class _Linked:
    """A program in the library, with everything that it holds an address of."""

    source: Subprogram
    native: Native
    targets: Sequence[Any]


def _call_back(callback: Callback, kernels: Kernels, address: int, count: int) -> None:
    callback(kernels, *unpack_arguments(address, count))


class Step:
    def __init__(self, linked: _Linked, kernels: Kernels, arena: Native) -> None:
        self._linked, self._run = linked, partial(kernels.run_program, linked.native, arena)
        program, inputs = linked.source.traced.program, linked.source.operands
        self._names, self._shapes = names_of(inputs), [result.sizes for result in program.results]
        self._sized: tuple[list[int] | None, list[list[int]]] = None, []  # values of the names, and the shapes for them
        if any(program.buffers[result.buffer - len(inputs)].dtype for result in program.results):
            raise ValueError("a result isn't float32")

    def __call__(
        self, sizes: Mapping[str, int], addresses: list[int], timer: AbstractContextManager[None]
    ) -> list[NDArray[np.float32]]:
        if (values := [sizes[name] for name in self._names]) != self._sized[0]:  # as a rule they are the last step's
            self._sized = values, [[evaluate(size, sizes) for size in shape] for shape in self._shapes]
        results = [np.empty(shape, np.float32) for shape in self._sized[1]]
        self._run(values, addresses + [addressof(c_char.from_buffer(own.data)) for own in results], timer)
        return results
