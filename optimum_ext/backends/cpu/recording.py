"""Recording the kernel calls that a function makes, by running it on small example tensors.

Views need no instruction: an operand is written down as its buffer, with the offset and strides that torch gave it.
"""

import math
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ...ops.library import RESULTS
from .lowering import NoKernelError, lower, tensors_in
from .program import (
    BY_ROW,
    CALLBACK,
    DTYPES,
    MOST_AXES,
    OPS,
    Argument,
    Buffer,
    Callback,
    Instruction,
    Program,
    Result,
    Traced,
    View,
)

_MOST_RANDOM = 1 << 19  # elements. What is larger, or has four axes, is a matrix of weights that only our ops read

active: ContextVar["Recorder"] = ContextVar("recorder")


class UntraceableError(Exception):
    """No one list of kernel calls does what the function does. The message says why."""


def example(sizes: Sequence[int], dtype: torch.dtype, is_random: bool = False) -> Tensor:
    """An example tensor: zeros, which are valid indices and cost no memory until written, or else random floats."""
    tensor = torch.frombuffer(np.zeros(math.prod(sizes) * dtype.itemsize, np.uint8), dtype=dtype).view(sizes)
    if is_random and dtype.is_floating_point and tensor.dim() < 4 and tensor.numel() <= _MOST_RANDOM:
        tensor.uniform_(0.5, 1.5, generator=torch.Generator("cpu").manual_seed(0))
    return tensor


class Recorder(TorchDispatchMode):
    """Turns the ops that a function dispatches into instructions."""

    def __init__(self, operands: Sequence[Tensor], is_random: bool) -> None:
        """`is_random` fills the examples with random floats, for code that zeros might upset, as by a division."""
        super().__init__()
        self._is_random = is_random
        self.instructions: list[Instruction] = []
        self._operands, self._buffers = {id(tensor): at for at, tensor in enumerate(operands)}, list[Buffer]()
        self._tensors = list(operands)  # by buffer, so that no two ever have the same address
        self._numbers = {_storage(tensor): at for at, tensor in enumerate(operands)}
        self._constants: dict[int, Tensor] = {}
        self._targets: list[Any] = []
        self._callbacks: dict[str, None] = {}
        self._blank: set[int] = set()  # buffers from `torch.empty` that no instruction has touched
        self.overrun: list[int] = []  # the size of each axis that a slice ran past. At another size it might not

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would spend seconds importing its compiler, to keep it out of here

    def record(self, function: Callable[..., Any], *operands: Tensor) -> Traced:
        token = active.set(self)
        try:
            with self:
                returned = tree_leaves(function(*operands))
        finally:
            active.reset(token)
        self._check_filled(returned)
        results: list[Result] = []
        for tensor in returned:
            results.append(Result(self._as_result(tensor, [result.buffer for result in results]), tuple(tensor.shape)))
        program = Program(tuple(self._buffers), tuple(self.instructions), tuple(results), tuple(self._callbacks))
        return Traced(program, self._constants, self._targets)

    def new(self, sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._adopt(example(sizes, dtype, self._is_random))

    def contiguous(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.is_contiguous() else self._copy(tensor)

    def emit(self, kernel: str, *values: Any) -> None:
        whole = BY_ROW.get(kernel, range(len(values)))
        arguments = (self._argument(value, at in whole) for at, value in enumerate(values))
        self.instructions.append(Instruction(kernel, tuple(arguments)))

    def emit_to(self, kernel: str, target: Any, *values: Any) -> None:
        """Emit a CALL of another program, or a CALLBACK."""
        self.emit(kernel, len(self._targets), *values)
        self._targets.append(target)

    def call_back(self, name: str, callback: Callback, *values: Any) -> None:
        self._callbacks[name] = None
        self.emit_to(CALLBACK, callback, *values)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if OPS.get(op._opname) is op:
            return self._emit_op(op, args)
        kwargs = kwargs or {}
        if _reads_values(op, args):
            raise UntraceableError(f"{op} depends on a tensor's values")
        self.overrun += _overrun(op, *args)
        result = args[0].clone() if op is torch.ops.aten.lift_fresh.default else op(*args, **kwargs)
        given = {_storage(tensor) for tensor in tensors_in((args, kwargs))}
        fresh = [
            self._adopt(tensor) for tensor in tensors_in(result) if tensor.numel() and _storage(tensor) not in given
        ]
        if "empty" in op._opname:
            self._blank.update(self._numbers[_storage(tensor)] for tensor in fresh)
        elif fresh or (op._schema.is_mutable and torch.Tag.inplace_view not in op.tags):
            self._check_filled((args, kwargs), is_written=op._schema.is_mutable)
            before = len(self.instructions)
            try:
                lower(self, op, result, args, kwargs)
            except NoKernelError:
                del self.instructions[before:]
                self._call_torch(op, args, kwargs, result, fresh)
        return result

    def _check_filled(self, args: Any, is_written: bool = False) -> None:
        """Refuse to read a `torch.empty` that no op has filled: something unseen did, such as a C extension."""
        blank = self._blank.intersection(self._numbers.get(_storage(tensor)) for tensor in tensors_in(args))
        if blank and not is_written:
            raise UntraceableError("something other than torch fills a tensor")
        self._blank -= blank

    def _emit_op(self, op: Any, args: Sequence[Any]) -> Tensor | None:
        self._check_filled(args)
        like = RESULTS[op](*args)
        results = [] if like is None else [self.new(like.shape, like.dtype)]
        self.emit(op._opname, *(self.contiguous(arg) if isinstance(arg, Tensor) else arg for arg in args), *results)
        return results[0] if results else None

    def _call_torch(self, op: Any, args: Any, kwargs: Any, result: Any, fresh: list[Tensor]) -> None:
        leaves, structure = tree_flatten((args, kwargs))
        places = [at for at, leaf in enumerate(leaves) if type(leaf) in (int, float) or _has_elements(leaf)]
        outputs = [at for at, tensor in enumerate(tensors_in(result)) if any(tensor is other for other in fresh)]
        values = [leaves[at] for at in places]
        for at in places:
            leaves[at] = isinstance(leaves[at], Tensor) and leaves[at].dim() == 0
        self.call_back(str(op), partial(_run_in_torch, op, leaves, structure, places, outputs), *values, *fresh)

    def _adopt(self, tensor: Tensor, is_constant: bool = False) -> Tensor:
        if tensor.dtype not in DTYPES or tensor.device.type != "cpu":
            raise UntraceableError(f"it computes in {tensor.dtype} on the {tensor.device.type}")
        count = tensor.numel() if is_constant else tensor.untyped_storage().nbytes() // tensor.element_size()
        self._buffers.append(Buffer(DTYPES.index(tensor.dtype), count, is_constant))
        if is_constant:
            self._constants[len(self._tensors)] = tensor
        else:
            self._numbers[_storage(tensor)] = len(self._tensors)
        self._tensors.append(tensor)
        return tensor

    def _argument(self, value: Any, may_be_whole: bool) -> Argument:
        if not isinstance(value, Tensor):
            if not isinstance(value, int | float | None):
                raise NoKernelError
            return int(value) if isinstance(value, int) else value
        if may_be_whole and id(value) in self._operands:
            return View(self._operands[id(value)])
        if value.dim() > MOST_AXES:
            raise UntraceableError(f"a tensor has more than {MOST_AXES} axes")
        sizes = tuple(value.shape) or (1,)
        strides = tuple(stride * (size > 1) for size, stride in zip(sizes, value.stride() or (0,), strict=True))
        if (buffer := self._numbers.get(_storage(value))) is None:  # a constant, of which only this span is stored
            span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
            self._adopt(value.as_strided((span,), (1,)), is_constant=True)
            return View(len(self._tensors) - 1, 0, sizes, strides)
        if value.dtype != self._tensors[buffer].dtype:
            raise UntraceableError("it reads a tensor's bytes as another dtype")
        return View(buffer, int(value.storage_offset()), sizes, strides)

    def _copy(self, tensor: Tensor) -> Tensor:
        self.emit("copy", tensor, copy := self.new(tensor.shape, tensor.dtype))
        return copy

    def _as_result(self, tensor: Tensor, taken: list[int]) -> int:
        """The number of a temporary buffer that holds this tensor and nothing else, copying it if need be."""
        buffer = self._numbers.get(_storage(tensor), -1)
        is_whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
        if is_whole and buffer >= len(self._operands) and buffer not in taken:
            return buffer
        return self._numbers[_storage(self._copy(tensor))]


def _run_in_torch(
    op: Any, leaves: list[Any], structure: Any, places: list[int], outputs: list[int], kernels: Any, *values: Any
) -> None:
    """The callback for an op with no kernel. `values` are its arguments at `places`, then its `outputs`' buffers.

    At each of `places`, `leaves` says whether the argument is a tensor with no axes.
    """
    leaves = leaves.copy()
    for at, value in zip(places, values, strict=False):
        leaves[at] = value[0] if leaves[at] else value
    args, kwargs = tree_unflatten(leaves, structure)
    results = tensors_in(op(*args, **kwargs))
    for at, target in zip(outputs, values[len(places) :], strict=True):
        target.copy_(results[at])


def _overrun(op: Any, x: Any = None, *args: Any) -> list[int]:
    """The size of the axis, if the op slices or splits past its end."""
    if op is torch.ops.aten.slice.Tensor and args:
        axis, *bounds = args[:3]
    elif op is torch.ops.aten.split.Tensor:
        bounds, axis = [args[0]], (*args, 0)[1]
    else:
        return []
    size = x.shape[axis]
    return [size] if any(size < abs(bound or 0) < sys.maxsize for bound in bounds) else []


def _reads_values(op: Any, args: Sequence[Any]) -> bool:
    """Whether the op gives Python a value, or a tensor whose shape follows from values."""
    if op is torch.ops.aten.index.Tensor:
        return any(tensor.dtype in (torch.bool, torch.uint8) for tensor in tensors_in(args[1]))
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _has_elements(value: Any) -> bool:
    return isinstance(value, Tensor) and value.numel() > 0
