"""The ranks that a layer is split over. Such a layer finds their group among its weights, under "group"."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ... import ops
from ...ops.graph import Weights


@dataclass(frozen=True)
class Ranks:
    count: int = 1
    dtype: torch.dtype = torch.float32  # of a sum

    def index(self, weights: Weights) -> Tensor:
        """This rank's among them, [1]."""
        return weights["group"][:1]

    def share(self, size: int) -> int:
        """What each takes of so many, the last ones with padding."""
        return -(-size // self.count)

    def own(self, weights: Weights, share: int) -> Tensor:
        """Where this rank's share lies in the whole, [share]."""
        index = self.index(weights)
        return index * share + torch.arange(share, dtype=torch.int32, device=index.device)

    def sum(self, weights: Weights, x: Tensor) -> Tensor:
        return x if self.count == 1 else ops.all_reduce(x.to(self.dtype), weights["group"], self.count)

    def sum_own(self, weights: Weights, x: Tensor, rows: int) -> Tensor:
        """[tokens, width] -> this rank's [rows, width] of the sum"""
        return ops.reduce_scatter(x.to(self.dtype), weights["group"], self.count, rows)

    def join(self, weights: Weights, x: Tensor, rows: int) -> Tensor:
        """[share of rows, width] -> [rows, width]"""
        return ops.all_gather(x.contiguous(), weights["group"], self.count, rows)

    def each(self, weights: Weights, x: Tensor) -> Tensor:
        """[n, width] -> [ranks, n, width]"""
        return self.join(weights, x, self.count * x.shape[0]).view(self.count, x.shape[0], x.shape[1])

    def side_by_side(self, weights: Weights, x: Tensor) -> Tensor:
        """[n, width] -> [n, ranks * width]"""
        return torch.cat(self.each(weights, x).unbind(), dim=1)


ALONE = Ranks()
