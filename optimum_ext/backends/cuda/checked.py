"""A kernel that runs only once it has given what its portable form gives."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .kernels.kernel import Kernel


class Checked:
    """Each variant that Triton compiles is tried when it is first called for, on each device."""

    def __init__(self, name: str, kernel: Kernel, portable: Callable[..., Any]) -> None:
        self.name, self.kernel, self._portable = name, kernel, portable
        self._verdicts: dict[Hashable, bool] = {}
        self.fault: str | None = None  # the first

    def __call__(self, *arguments: Any) -> Any:
        tiles = self.kernel.choose(*arguments)
        return self.kernel.run(tiles, *arguments) if self.is_sound(tiles, *arguments) else self.portable(*arguments)

    def portable(self, first: Tensor, *others: Any) -> Any:
        """With a kernel's dtypes. A cache tensor, which is written to, stays as it is."""
        result = self._portable(first if first.dim() == 4 else first.float(), *others)
        return None if result is None else result.to(first.dtype)

    def is_sound(self, tiles: Hashable, first: Tensor, *others: Any) -> bool:
        key = first.device, first.dtype, first.shape[1:], tiles, *map(_compiled_in, others)
        if key not in self._verdicts:
            problem = self._problem(tiles, (first, *others))
            if problem and all(self._verdicts.values()):
                self.fault = f"The CUDA kernel for {self.name} {problem}."
                warnings.warn(f"{self.fault} Its portable form, which is slower, runs instead.", stacklevel=2)
            self._verdicts[key] = problem is None
        return self._verdicts[key]

    def _problem(self, tiles: Hashable, arguments: tuple[Any, ...]) -> str | None:
        first, *others = self.kernel.trial(*arguments)
        ours, theirs = first.clone(), first.clone()
        expected = self.portable(theirs, *others)
        try:
            actual = self.kernel.run(tiles, ours, *others)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton and the compilers that it calls have no error in common
            return f"failed ({(str(error).strip().splitlines() or [repr(error)])[-1]})"
        agrees = self.kernel.agrees(*((ours, theirs) if actual is None else (actual, expected)), tiles)
        return None if agrees else "gave a wrong result on a small input"


def _compiled_in(argument: Any) -> Hashable:
    if isinstance(argument, Tensor):
        return argument.dtype, argument.shape[1:] if argument.dim() > 2 else None
    return argument
