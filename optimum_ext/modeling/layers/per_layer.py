"""Gemma 4's per-layer embeddings: a second table, a slice of which feeds each block."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ...ops.graph import Weights
from ..weights import declare
from .ends import Embedding
from .linear import declare_linear, embed, linear
from .mlp import ACTIVATIONS
from .norm import RMSNorm
from .step import StepInputs


@dataclass(frozen=True)
class PerLayerEmbedding:
    """What a block adds for a token's id. It looks the token up in both tables itself, so any pipeline stage can."""

    embedding: Embedding  # the model's own
    is_tied: bool
    vocabulary: int  # rows of the second table
    width: int
    activation: str
    epsilon: float
    sees_images: bool = False  # an image's features take the place of its tokens' embeddings

    def declare(self, name: str) -> Weights:
        hidden, width = self.embedding.hidden, self.width
        return {
            "embedding": self.embedding.declare("lm_head.weight" if self.is_tied else None)["table"],
            "table": declare(f"{name}.per_layer_table.weight", vocab=self.vocabulary, width=width),
            "context": declare_linear(f"{name}.per_layer_context", False, width=width, hidden=hidden),
            "context_norm": RMSNorm(width, self.epsilon).declare("model.per_layer_projection_norm"),
            "gate": declare_linear(f"{name}.per_layer_input_gate", False, width=width, hidden=hidden),
            "output": declare_linear(f"{name}.per_layer_projection", False, hidden=hidden, width=width),
            "norm": RMSNorm(hidden, self.epsilon).declare(f"{name}.post_per_layer_input_norm"),
        }

    def __call__(self, weights: Weights, x: Tensor, step: StepInputs, select: Callable[[Tensor], Tensor]) -> Tensor:
        """[kept, hidden] -> [kept, hidden]. `select` takes those tokens' part of what the step has for each."""
        hidden, width, tokens = self.embedding.hidden, self.width, select(step.tokens)
        embedded = embed(tokens, weights["embedding"], self.embedding.vocabulary, hidden)
        if self.sees_images:
            features = select(step.image_features) / self.embedding.scale
            embedded = torch.where(select(step.is_image)[:, None] > 0, features, embedded)
        context = linear(weights["context"], embedded, width) * (self.embedding.scale * hidden**-0.5)
        looked_up = embed(tokens, weights["table"], self.vocabulary, width) * width**0.5
        given = (RMSNorm(width, self.epsilon)(weights["context_norm"], context) + looked_up) * 0.5**0.5
        gated = ACTIVATIONS[self.activation](linear(weights["gate"], x, width)) * given
        return RMSNorm(hidden, self.epsilon)(weights["norm"], linear(weights["output"], gated, hidden))
