"""embedding_on_disk: the embedding on the host, from a table that stays in its file."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..export.plan import Plan
from ..export.tensors import CheckedTensors
from ..modeling.weights import Stored
from ..quantization.matrix import Matrix


class HostEmbedding:
    """Every rank looks tokens up in the whole table, which the system holds at most once for all of them."""

    def __init__(self, plan: Plan, tensors: CheckedTensors, read: Callable[[Stored], Matrix]) -> None:
        """`read` also records a tensor's digest."""
        stage = plan.decoder.embedding
        parts = {name: weight.parts[0] for name, weight in stage.weights.items()}
        self._layer, self._others = stage.layer, {name: read(part) for name, part in parts.items()}
        del self._others["table"]  # with the mapping whose every page has just been touched
        self._rows = tensors.rows_of(parts["table"])

    def __call__(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """tokens[tokens], positions[tokens] -> [tokens, hidden], on their device"""
        weights, each = self._others | {"table": self._rows(tokens.cpu())}, torch.arange(len(tokens), device="cpu")
        return replace(self._layer, vocabulary=len(tokens))(weights, each, positions.cpu()).to(tokens.device)
