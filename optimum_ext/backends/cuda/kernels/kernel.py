"""What every kernel has: a choice of tiles, a way to run, and a small input to be checked on."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


def is_near(actual: Tensor, expected: Tensor, _: Any = None, share: float | None = None) -> bool:
    """Whether two tensors are finite in the same places, and differ by at most a share of the largest value."""
    share = share or (1e-3 if expected.dtype == torch.float32 else 0.03)
    actual, expected = actual.float(), expected.float()
    is_finite = expected.isfinite()
    errors, sizes = (torch.where(is_finite, values, 0.0).abs() for values in (actual - expected, expected))
    return torch.equal(actual.isfinite(), is_finite) and bool(errors.max() <= share * sizes.max())


@dataclass(frozen=True)
class Kernel:
    """The tuned form of an op, on packed rows. Its result has the dtype of its first argument."""

    choose: Callable[..., Hashable]  # the op's arguments -> tiles
    run: Callable[..., Any]  # tiles, and the op's arguments. Any tiles are right for any number of tokens
    trial: Callable[..., tuple[Any, ...]]  # the op's arguments -> small ones that compile to the same code
    agrees: Callable[[Tensor, Tensor, Any], bool] = is_near  # its result, the portable form's, and the tiles
    takes: Callable[..., bool] = lambda *_: True  # the op's arguments -> whether the kernel computes that case
    second_choice: Callable[..., Hashable] = lambda *_: None  # tiles that failed, and the arguments -> others, or None


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *others: Any, **constants: Any) -> None:
    with torch.cuda.device_of(first):
        kernel[grid](first, *others, **constants)


def random_tensor(like: Tensor, *shape: int) -> Tensor:
    """Reproducible random floats on the device of `like`, which leave the user's generator alone."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), device="cpu")
    return values.to(like.device, like.dtype if like.is_floating_point() else torch.float32)


def int_tensor(like: Tensor, values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=like.device)
