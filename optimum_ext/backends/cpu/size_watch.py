"""Noticing when another package's layer does in Python what a recording can't see."""

import sys
from collections.abc import Callable
from functools import reduce
from operator import mul
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .recording import UntraceableError

_SHAPES = (Tensor.shape.__get__, Tensor.size)  # type: ignore[attr-defined]
_COUNTS = (Tensor.__len__, Tensor.numel, Tensor.nelement, torch.numel)
_VALUES = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.data_ptr, Tensor.__dlpack__)
_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow", "and", "or", "lshift", "rshift")
_OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "bool", "hash", "neg", "int", "float", "str", "format")


class SizeWatch(TorchFunctionMode):
    """Collects in `seen` each size that another package's Python computes with, other than by passing it to torch.

    A branch on the number of tokens would be recorded as the small examples take it, and be wrong for a long prompt.
    """

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[int] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _VALUES:
            raise UntraceableError("its Python reads a tensor's values")
        result = function(*args, **(kwargs or {}))
        if function not in (*_SHAPES, *_COUNTS) or not _is_called_from_another_package():
            return result
        if function in _COUNTS:
            self.seen.append(result)
            return result
        return self._watched(result) if isinstance(result, int) else _Shape(map(self._watched, result))

    def _watched(self, size: int) -> int:
        watched = _WatchedSize(size)
        watched.seen = self.seen
        return watched


class _Shape(tuple[int, ...]):
    """Stands in for torch.Size, whose `numel` would multiply sizes unseen."""

    def __getitem__(self, index: Any) -> Any:
        return _Shape(tuple(self)[index]) if isinstance(index, slice) else tuple(self)[index]

    def __add__(self, other: Any) -> "_Shape":
        return _Shape((*self, *other))

    def numel(self) -> int:
        return reduce(mul, self, 1)


class _WatchedSize(int):
    seen: list[int]


def _noting(operator: Callable[..., Any]) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        for operand in operands:
            if isinstance(operand, _WatchedSize):
                operand.seen.append(operand.real)
        return operator(*operands)

    return method


for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS):
    setattr(_WatchedSize, f"__{_name}__", _noting(getattr(int, f"__{_name}__")))


def _is_called_from_another_package() -> bool:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "torch":
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").partition(".")[0] != "optimum_ext"
