"""Tensors and numbers as the Argument of kernel.h."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...errors import StepError
from .program import DTYPES, MOST_AXES

ABSENT, INTEGER, REAL, TENSOR = range(4)

_ARGUMENT = struct.Struct(f"{4 + 2 * MOST_AXES}q")
_REAL = struct.Struct(f"qd{_ARGUMENT.size - 16}x")


def pack_arguments(values: Sequence[Any]) -> bytes:
    return b"".join(map(_pack, values))


def _pack(value: Any) -> bytes:
    if isinstance(value, float):
        return _REAL.pack(REAL, value)
    if not isinstance(value, Tensor):
        return _ARGUMENT.pack(ABSENT if value is None else INTEGER, value or 0, *[0] * (2 + 2 * MOST_AXES))
    if not value.is_cpu or value.dtype not in DTYPES or value.dim() > MOST_AXES:
        raise StepError(f"A kernel takes tensors on the CPU, and not one of {value.dtype} on the {value.device.type}.")
    padding = [0] * (MOST_AXES - value.dim())
    axes = (*value.shape, *padding, *value.stride(), *padding)
    return _ARGUMENT.pack(TENSOR, value.data_ptr(), DTYPES.index(value.dtype), value.dim(), *axes)


def unpack_arguments(address: int, count: int) -> list[Any]:
    """Read a callback's arguments. Its tensors alias the caller's memory, and are valid until it returns."""
    data = ctypes.string_at(address, count * _ARGUMENT.size)
    return [_unpack(data, index * _ARGUMENT.size) for index in range(count)]


def _unpack(data: bytes, offset: int) -> Any:
    kind, value, dtype, rank, *axes = _ARGUMENT.unpack_from(data, offset)
    if kind != TENSOR:
        return {ABSENT: None, INTEGER: value, REAL: _REAL.unpack_from(data, offset)[1]}[kind]
    sizes, strides = axes[:rank], axes[MOST_AXES : MOST_AXES + rank]
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return tensor_at(value, span, DTYPES[dtype]).as_strided(sizes, strides)


def tensor_at(address: int, count: int, dtype: torch.dtype) -> Tensor:
    """View memory that something else allocated as a vector, with no copy."""
    return torch.frombuffer(_memory_at(address, count * dtype.itemsize, _WRITABLE), dtype=dtype)


_WRITABLE = 0x200
_memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
