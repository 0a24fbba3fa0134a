"""The ranks that a layer is split over, and its collectives. It finds their group among its weights, under "group"."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ... import ops
from ...ops.graph import Weights


@dataclass(frozen=True)
class Ranks:
    count: int = 1
    dtype: torch.dtype = torch.float32  # in which the ranks' parts are summed

    def index(self, weights: Weights) -> Tensor:
        """This rank's index in the group, [1]."""
        return weights["group"][:1]

    def shard_size(self, size: int) -> int:
        """How much of an axis each rank holds. The last ranks' shards may be padded."""
        return -(-size // self.count)

    def shard_indices(self, weights: Weights, shard_size: int) -> Tensor:
        """Where this rank's shard lies on the whole axis, [shard size]."""
        index = self.index(weights)
        return index * shard_size + torch.arange(shard_size, dtype=torch.int32, device=index.device)

    def all_reduce(self, weights: Weights, x: Tensor) -> Tensor:
        return x if self.count == 1 else ops.all_reduce(x.to(self.dtype), weights["group"], self.count)

    def reduce_scatter(self, weights: Weights, x: Tensor, rows: int) -> Tensor:
        """[tokens, width] -> this rank's [rows, width] of the sum"""
        return ops.reduce_scatter(x.to(self.dtype), weights["group"], self.count, rows)

    def gather_rows(self, weights: Weights, x: Tensor, rows: int) -> Tensor:
        """[this rank's share of the rows, width] -> [rows, width]"""
        return ops.all_gather(x.contiguous(), weights["group"], self.count, rows)

    def gather_stacked(self, weights: Weights, x: Tensor) -> Tensor:
        """[n, width] -> [ranks, n, width]"""
        return self.gather_rows(weights, x, self.count * x.shape[0]).view(self.count, x.shape[0], x.shape[1])

    def gather_columns(self, weights: Weights, x: Tensor) -> Tensor:
        """[n, width] -> [n, ranks * width]"""
        return torch.cat(self.gather_stacked(weights, x).unbind(), dim=1)


SINGLE_RANK = Ranks()
