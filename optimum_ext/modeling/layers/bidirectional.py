"""An encoder's self-attention."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ... import ops
from ...ops.graph import Operand, Weights
from ...ops.library import FLOAT_DTYPES
from ..weights import declare
from .attention import Attention
from .linear import linear
from .norm import Norm
from .positions import Positions
from .step import PER_ROW, CacheSpec, Inputs, StepInputs


@dataclass(frozen=True, eq=False)
class DistanceBuckets(Positions):
    """T5's and MPNet's relative positions: each head learns a bias for each bucket of distances to a key.

    Half of the buckets are for keys that lie ahead. In each half, the first half count single tokens, and the others
    widen geometrically up to `reach`.
    """

    buckets: int
    reach: int = 128

    @property
    def table_shape(self) -> tuple[int | str, ...]:
        return (2 * self.reach + 1,)

    def table(self, positions: Tensor, regimes: Tensor) -> Tensor:
        """The bucket of each key, from `reach` tokens ahead to as many behind."""
        half, exact = self.buckets // 2, self.buckets // 4

        def bucket(distance: int) -> int:
            if distance < exact:
                return distance
            return min(exact + int(math.log2(distance / exact) / math.log2(self.reach / exact) * exact), half - 1)

        buckets = [bucket(abs(behind)) + half * (behind < 0) for behind in range(-self.reach, self.reach + 1)]
        return torch.tensor(buckets, dtype=torch.float32, device="cpu").to(positions.device, non_blocking=True)


@dataclass(frozen=True)
class BidirectionalAttention(Attention):
    """Attention over a whole row at once, with no cache. A `window` reaches as far ahead as behind."""

    dtype: torch.dtype = torch.float32  # of its products

    @classmethod
    def like(cls, attention: Attention) -> "BidirectionalAttention":
        return cls(**vars(attention))

    def declare(self, name: str) -> Weights:
        weights = super().declare(name)
        if isinstance(self.positions, DistanceBuckets):  # all layers share it
            sizes = {"buckets": self.positions.buckets, "heads": self.heads}
            weights["distances"] = declare("model.relative_attention_bias.weight", None, True, False, **sizes)
        return weights

    def cache(self, dtype: torch.dtype) -> CacheSpec:
        return CacheSpec()

    def inputs(self, dtype: torch.dtype) -> Inputs:
        table = Operand(self.positions.table_shape, torch.float32)
        return {"position_table": table, "offset": PER_ROW, "length": PER_ROW}

    def operations(self, tokens: int, earlier: int) -> tuple[int, int]:
        seen = min(tokens, 2 * self.window - 1) if self.window else tokens
        return 4 * tokens * seen * self.heads * self.head_size, 0

    def __call__(self, weights: Weights, x: Tensor, step: StepInputs) -> Tensor:
        bias = None
        if isinstance(self.positions, DistanceBuckets):
            bias = weights["distances"].index_select(0, step.position_table.int()).T.contiguous()
        if (type(self.positions) in (Positions, DistanceBuckets)) and set(self._norms) == {Norm()}:
            qkv = linear(weights["qkv"], x, (self.heads + 2 * self.kv_heads) * self.head_size)
        else:
            queries, (keys, values), _ = self._project(weights, x)
            queries, rotated, _ = self.positions(queries, keys, step.position_table)
            assert rotated is not None
            qkv = torch.cat((queries, rotated, values), dim=1).flatten(1)
        scoring = self.scale or self.head_size**-0.5, self.window, FLOAT_DTYPES.index(self.dtype)
        attended = ops.bidirectional_attention(
            qkv, step.offset, step.length, bias, self.heads, self.head_size, *scoring
        )
        return self._output(weights, attended)
