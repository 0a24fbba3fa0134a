"""embedding_on_disk: the embedding on the host, from a table that stays in its file."""

import sys
import warnings
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..backends.memory import forget_pages, is_mapped
from ..export.plan import Plan
from ..export.tensors import CheckedTensors
from ..modeling.weights import Stored
from ..quantization.matrix import Matrix
from ..quantization.rounding import quantize


class HostEmbedding:
    """Every rank looks tokens up in the whole table, which the system holds at most once for all of them."""

    def __init__(self, plan: Plan, tensors: CheckedTensors, read: Callable[[Stored], Matrix]) -> None:
        """`read` also records a tensor's digest."""
        stage = plan.decoder.embedding
        parts = {name: weight.parts[0] for name, weight in stage.weights.items()}
        self._layer, self._others = stage.layer, {name: read(part) for name, part in parts.items()}
        del self._others["table"]  # with the mapping whose every page has just been touched
        self._table, self._scheme = tensors.as_stored(parts["table"]), parts["table"].scheme
        self._dtype, leaves = plan.dtype_of(parts["table"]), tree_leaves(self._table)
        self._mapped = list(filter(is_mapped, leaves))
        if len(self._mapped) < len(leaves) and sys.platform == "linux":
            warnings.warn(
                f"embedding_on_disk saves no memory with {plan.source.label}, whose table has to be converted. It "
                "does once that is exported.",
                stacklevel=2,
            )

    def __call__(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """tokens[tokens], positions[tokens] -> [tokens, hidden], on their device"""
        rows = self._table[tokens.cpu()]
        for mapped in self._mapped:
            forget_pages(mapped)
        if isinstance(rows, Tensor):
            rows = quantize(rows.to(self._dtype), self._scheme) if self._scheme else rows.to(self._dtype)
        weights, each = self._others | {"table": rows}, torch.arange(len(tokens), device="cpu")
        return replace(self._layer, vocabulary=len(tokens))(weights, each, positions.cpu()).to(tokens.device)
