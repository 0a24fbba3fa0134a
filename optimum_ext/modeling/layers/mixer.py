"""`Mixer`: the part of a block in which a token sees earlier ones."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ...ops.graph import Weights
from .step import CacheSpec, Inputs, StepInputs


@dataclass(frozen=True)
class Mixer(ABC):
    """Ranks split a mixer by its heads: each weight along its axis "heads" or "kv_heads", and their results are summed.

    Consecutive heads share a KV head.
    """

    module_name: ClassVar[str]  # within a block

    hidden: int
    heads: int
    kv_heads: int
    head_size: int

    @abstractmethod
    def declare(self, name: str) -> Weights: ...

    @abstractmethod
    def cache(self, dtype: torch.dtype) -> CacheSpec:
        """The cache of a model in this dtype."""

    @abstractmethod
    def inputs(self, dtype: torch.dtype) -> Inputs: ...

    @abstractmethod
    def operations(self, tokens: int, earlier: int) -> tuple[int, int]:
        """Beside its weights' products: the FLOPs of a row after `earlier` tokens, and the positions that it reads."""

    @abstractmethod
    def __call__(self, weights: Weights, x: Tensor, step: StepInputs) -> Tensor:
        """[tokens, hidden] -> [tokens, hidden]"""
