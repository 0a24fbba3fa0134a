"""Ops between ranks. A group is an input, so all ranks, and all models in a process, share a compiled graph.

A group's tensor holds GROUP_WORDS int32. The first is this rank's index in the group, and the rest are the back end's.
`ranks` is the group's size, and its members are consecutive ranks.
"""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from .library import op

GROUP_WORDS = 8


class Collectives(Protocol):
    """The collectives of a group of `size` ranks, which all make the same calls with the same shapes and dtypes."""

    index: int
    size: int

    def sum(self, x: Tensor) -> Tensor: ...

    def gather(self, x: Tensor) -> Tensor:
        """[n, width] -> [size * n, width]"""

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """[size * n, width] -> this rank's [n, width] of the sum"""


def group_tensor(collectives: Collectives, device: torch.device) -> Tensor:
    """Make the tensor that stands for a group. The portable ops find `collectives` as its attribute."""
    group: Any = torch.tensor([collectives.index] + [0] * (GROUP_WORDS - 1), dtype=torch.int32, device=device)
    group.collectives = collectives
    return group


def collectives_of(group: Any) -> Collectives:
    return group.collectives


def _with_rows(x: Tensor, group: Tensor, ranks: int, rows: int) -> Tensor:
    return x.new_empty((rows, x.shape[1]), dtype=torch.float32)


@op(lambda x, *_: torch.empty_like(x, dtype=torch.float32))
def all_reduce(x: Tensor, group: Tensor, ranks: int) -> Tensor:
    """x[n, width], summed over the ranks in x's dtype -> [n, width] in float32"""
    return collectives_of(group).sum(x).float()


@op(_with_rows)
def all_gather(x: Tensor, group: Tensor, ranks: int, rows: int) -> Tensor:
    """x[n, width] -> the first `rows` of all the ranks' in order, [rows, width]"""
    return collectives_of(group).gather(x)[:rows].float()


@op(_with_rows)
def reduce_scatter(x: Tensor, group: Tensor, ranks: int, rows: int) -> Tensor:
    """x[n, width], padded with zeros to ranks * rows and summed in x's dtype -> this rank's [rows, width]"""
    return collectives_of(group).reduce_scatter(functional.pad(x, (0, 0, 0, ranks * rows - x.shape[0]))).float()
