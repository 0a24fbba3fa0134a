"""Falling back from a kernel to its op's portable form, and the portable forms for rows that are packed."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .kernels.kernel import Kernel


class VerifiedKernel:
    """Runs a kernel only where it has matched its portable form, and runs the portable form otherwise.

    Each variant that Triton compiles is tested on a small input at its first call, on each device.
    """

    def __init__(self, name: str, kernel: Kernel, portable: Callable[..., Any]) -> None:
        self.name, self.kernel, self._portable = name, kernel, portable
        self._verdicts: dict[Hashable, bool] = {}
        self._reported: set[str] = set()
        self.fault: str | None = None  # describes the first variant that failed

    def __call__(self, *arguments: Any) -> Any:
        if not self.kernel.takes(*arguments):
            return self.portable(*arguments)
        tiles = self.kernel.choose(*arguments)
        if not self.verify(tiles, *arguments):
            tiles = self.kernel.second_choice(tiles, *arguments)
            if tiles is None or not self.verify(tiles, *arguments):
                return self.portable(*arguments)
        return self.kernel.run(tiles, *arguments)

    def portable(self, first: Tensor, *others: Any) -> Any:
        """Call the portable form with the kernel's dtypes. A cache tensor, which is written to, isn't cast."""
        result = self._portable(first if first.dim() == 4 else first.float(), *others)
        return None if result is None else result.to(first.dtype)

    def verify(self, tiles: Hashable, first: Tensor, *others: Any) -> bool:
        """Whether the variant for these arguments matches the portable form. Each new kind of failure warns."""
        key = first.device, first.dtype, first.shape[1:], tiles, *map(_compiled_in, others)
        if key not in self._verdicts:
            problem = self._problem(tiles, (first, *others))
            if problem:
                self._report(problem, tiles, first, *others)
            self._verdicts[key] = problem is None
        return self._verdicts[key]

    def _report(self, problem: str, tiles: Hashable, first: Tensor, *others: Any) -> None:
        variant = str(first.dtype).removeprefix("torch.") + (f", through {tiles}" if isinstance(tiles, str) else "")
        fault = f"The CUDA kernel for {self.name} {problem} in {variant}."
        self.fault = self.fault or fault
        if fault not in self._reported:
            has_second = self.kernel.second_choice(tiles, first, *others) is not None
            instead = (
                "The Triton kernel, which is slower," if has_second else "Its portable form, which is much slower,"
            )
            warnings.warn(f"{fault} {instead} runs instead. require_compiled=True makes this an error.", stacklevel=3)
            self._reported.add(fault)

    def _problem(self, tiles: Hashable, arguments: tuple[Any, ...]) -> str | None:
        first, *others = self.kernel.trial(*arguments)
        for_kernel, for_portable = first.clone(), first.clone()
        expected = self.portable(for_portable, *others)
        try:
            actual = self.kernel.run(tiles, for_kernel, *others)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton and the compilers that it calls have no error in common
            return f"failed ({(str(error).strip().splitlines() or [repr(error)])[-1]})"
        agrees = self.kernel.agrees(*((for_kernel, for_portable) if actual is None else (actual, expected)), tiles)
        return None if agrees else "gave a wrong result on a small input"


def _compiled_in(argument: Any) -> Hashable:
    """The properties of an argument that Triton specialises a kernel on."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.shape[1:] if argument.dim() > 2 else None
    return argument


def admit_packed(chosen: Tensor, offset: Tensor, length: Tensor, capacity: Tensor, dropped: Tensor) -> Tensor:
    """`ops.admit` for rows that are packed."""
    token = torch.arange(len(chosen), dtype=torch.int32, device=chosen.device)
    row = torch.searchsorted(offset, token, right=True) - 1
    chosen = torch.where((token - offset[row] < length[row])[:, None], chosen, 0.0)
    before = chosen.cumsum(0) - chosen
    admitted = chosen * (before - before[offset[row]] < capacity[row, None])
    dropped.index_add_(0, row, (chosen - admitted).sum(1).int())
    return admitted


def row_by_row(attend: Callable[..., Tensor], queries: Tensor, *others: Any) -> Tensor:
    """Run a portable attention op on each row alone. That reads the offsets on the host."""
    if queries.is_cuda and torch.cuda.is_current_stream_capturing():  # a recorded step's rows have a fixed stride
        return attend(queries, *others)
    caches, by_row, options = others[:2], others[2:6], others[6:]
    results = [
        attend(piece, *caches, *(tensor[row : row + 1] for tensor in by_row), *options)
        for row, piece in enumerate(queries.tensor_split(by_row[0][1:].tolist()))
    ]
    return torch.cat(results)


def lookahead_by_row(attend: Callable[..., Tensor], queries: Tensor, *others: Any) -> Tensor:
    """As `row_by_row`, for an op whose last argument has a value for each token too."""
    aheads = iter(others[-1].tensor_split(others[2][1:].tolist()))
    return row_by_row(lambda *arguments: attend(*arguments, next(aheads)), queries, *others[:-1])


def bidirectional_by_row(
    attend: Callable[..., Tensor], qkv: Tensor, offset: Tensor, length: Tensor, *options: Any
) -> Tensor:
    rows = zip(qkv.tensor_split(offset[1:].tolist()), length.split(1), strict=True)
    return torch.cat([attend(piece, offset[:1], count, *options) for piece, count in rows])


def recurrent_by_row(portable: Callable[..., Tensor], per_token: int, *arguments: Any) -> Tensor:
    """As `row_by_row`, for an op of ops/recurrent.py whose first `per_token` arguments have a line for each token."""
    tokens, others, by_row = arguments[:per_token], arguments[per_token:-5], arguments[-5:]
    if tokens[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return portable(*arguments)
    cuts = by_row[0][1:].tolist()
    if cuts == list(range(stride := len(tokens[0]) // len(by_row[0]), len(tokens[0]), stride)):
        return portable(*arguments)
    rows = enumerate(zip(*(tensor.tensor_split(cuts) for tensor in tokens), strict=True))
    return torch.cat([portable(*pieces, *others, *(each[row : row + 1] for each in by_row)) for row, pieces in rows])
