"""The ops that stand for collectives in a traced graph, until a route puts the SDK's in their place."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from ... import ops
from ...ops.library import declare

# Each collective takes x[n, width] and the size of its group, and keeps the dtype. Any padding is done outside it.
summed = declare("summed(Tensor x, int ranks) -> Tensor", lambda x, ranks: x.new_empty(x.shape))
gathered = declare(
    "gathered(Tensor x, int ranks) -> Tensor", lambda x, ranks: x.new_empty((x.shape[0] * ranks, x.shape[1]))
)
scattered = declare(
    "scattered(Tensor x, int ranks) -> Tensor", lambda x, ranks: x.new_empty((x.shape[0] // ranks, x.shape[1]))
)
COLLECTIVES = (summed, gathered, scattered)


def replica_groups(world: int, ranks: int) -> list[list[int]]:
    """List every group of `ranks` consecutive ranks. A program names them all, since all ranks run it."""
    return [list(range(first, first + ranks)) for first in range(0, world, ranks)]


def _all_reduce(x: Tensor, group: Tensor, ranks: int) -> Tensor:
    return summed(x.contiguous(), ranks).float()


def _all_gather(x: Tensor, group: Tensor, ranks: int, rows: int) -> Tensor:
    return gathered(x.contiguous(), ranks)[:rows].float()


def _reduce_scatter(x: Tensor, group: Tensor, ranks: int, rows: int) -> Tensor:
    padding = ranks * rows - x.shape[0]
    return scattered(functional.pad(x, (0, 0, 0, padding)) if padding else x.contiguous(), ranks).float()


FORMS: dict[Any, Callable[..., Tensor]] = {
    ops.all_reduce: _all_reduce,
    ops.all_gather: _all_gather,
    ops.reduce_scatter: _reduce_scatter,
}
