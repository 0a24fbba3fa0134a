"""Joining graphs' programs into a step, which is one call into the library."""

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
from .kernels import Kernels, NativeHandle
from .linking import link
from .program import CALL, CALLBACK, Callback, Traced, evaluate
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
            results = [recorder.new(*like) for like in program.result_types(len(tensors), sizes)]
            recorder.emit_to(CALL, self, *sizes.values(), *map(recorder.contiguous, tensors), *results)
        return results[0] if len(results) == 1 else results

    def _sizes_of(self, tensors: Sequence[Tensor]) -> dict[str, int]:
        """The named sizes, in the order of `names_of`. Shapes are checked here: a call passes only addresses."""
        sizes: dict[str, int] = {}
        for operand, tensor in zip(self.operands, tensors, strict=True):
            named = zip(operand.shape, tensor.shape, strict=False)
            wanted = tuple(sizes.setdefault(size, actual) if isinstance(size, str) else size for size, actual in named)
            if (tensor.shape, tensor.dim(), tensor.dtype) != (wanted, len(operand.shape), operand.dtype):
                raise UntraceableError(f"the {self.name} graph is given a tensor that isn't {operand.shape}")
        return sizes


class Step:
    """A program that is linked into the library. It is called with its named sizes and the addresses of its inputs."""

    def __init__(self, source: Subprogram, targets: Sequence[Any], kernels: Kernels, arena: NativeHandle) -> None:
        self._referenced = source, targets  # the library holds addresses within these
        addresses = [target.handle.address if isinstance(target, Step) else id(target) for target in targets]
        self.handle: NativeHandle = kernels.new_program(
            source.name, link(source.traced, source.operands, kernels.find, addresses)
        )
        self._run = partial(kernels.run_program, self.handle, arena)
        self._names = names_of(source.operands)
        self._shapes = [result.sizes for result in source.traced.program.results]
        self._sized: tuple[list[int] | None, list[list[int]]] = None, []  # values of the names, and the shapes for them

    def __call__(
        self, sizes: Mapping[str, int], addresses: list[int], timer: AbstractContextManager[None]
    ) -> list[NDArray[np.float32]]:
        if (values := [sizes[name] for name in self._names]) != self._sized[0]:  # as a rule they are the last step's
            self._sized = values, [[evaluate(size, sizes) for size in shape] for shape in self._shapes]
        results = [np.empty(shape, np.float32) for shape in self._sized[1]]
        self._run(values, addresses + [addressof(c_char.from_buffer(result.data)) for result in results], timer)
        return results


class StepCompiler:
    """Traces and links functions that call Subprograms. Its steps share an arena, so they run one at a time."""

    def __init__(self, kernels: Kernels) -> None:
        self._kernels, self._arena = kernels, kernels.new_arena()
        self._linked: dict[Subprogram, Step] = {}

    def compile(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Operand]) -> Step:
        try:
            traced = trace(function, inputs)
            if any(traced.program.buffers[result.buffer - len(inputs)].dtype for result in traced.program.results):
                raise ValueError("a result isn't float32")
            return self._link(Subprogram("step", traced, inputs))
        except (UntraceableError, ValueError) as cause:
            raise CompilationError(f"The graphs can't be joined into a step, since {cause}.") from cause

    def call_back(self, function: Callable[..., None], *tensors: Tensor) -> None:
        with _disable_current_modes():
            active.get().emit_to(CALLBACK, lambda _, *values: function(*values), *tensors)

    def _link(self, source: Subprogram) -> Step:
        targets: list[Any] = []
        for target in source.traced.targets:
            if isinstance(target, Subprogram) and target not in self._linked:
                self._linked[target] = self._link(target)
            targets.append(self._linked.get(target) or partial(_call_back, target, self._kernels))
        return Step(source, targets, self._kernels, self._arena)


def _call_back(callback: Callback, kernels: Kernels, address: int, count: int) -> None:
    callback(kernels, *unpack_arguments(address, count))
