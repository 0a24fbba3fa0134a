"""The graphs at a model's two ends: the embedding and the head."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ... import ops
from ...ops.graph import Operand, Weights
from ...ops.sampling import RULED_OUT, SamplingTensors, pick_largest, sample_from_shards, sampling_operands
from ..weights import as_floats, declare
from .linear import declare_linear, embed, linear
from .mlp import ACTIVATIONS
from .norm import Norm
from .ranks import SINGLE_RANK, Ranks
from .step import PER_TOKEN, Inputs, StepInputs


@dataclass(frozen=True)
class Embedding:
    vocabulary: int
    hidden: int
    scale: float = 1.0
    learned_positions: int = 0  # rows of a second table, which is added; 0 is none
    ranks: Ranks = SINGLE_RANK  # that split the vocabulary
    # As in RoBERTa: this token has the row of its id in that table, and the others' positions count on from there.
    padding_token: int | None = None
    token_types: int = 0  # rows of a third table
    norm: Norm = Norm()  # noqa: RUF009  (frozen)

    @property
    def first_position(self) -> int:
        return 0 if self.padding_token is None else self.padding_token + 1

    def declare(self, tied_name: str | None) -> Weights:
        weights: Weights = {
            "table": declare("model.embed_tokens.weight", tied_name, vocab=self.vocabulary, hidden=self.hidden)
        }
        if self.learned_positions:
            name = "model.embed_positions.weight"
            weights["positions"] = declare(name, positions=self.learned_positions, hidden=self.hidden)
        if self.token_types:
            weights["types"] = as_floats(
                declare("model.embed_types.weight", types=self.token_types, hidden=self.hidden)
            )
        return weights | ({"norm": norm} if (norm := self.norm.declare("model.embed_norm")) else {})

    def inputs(self, dtype: torch.dtype) -> Inputs:
        return dict.fromkeys(("tokens", "positions", *["token_types"] * bool(self.token_types)), PER_TOKEN)

    def __call__(self, weights: Weights, step: StepInputs) -> Tensor:
        """[tokens] -> [tokens, hidden]"""
        x = self._look_up(weights, step.tokens) * self.scale
        if self.token_types:
            x = x + embed(step.token_types, weights["types"], self.token_types, self.hidden)
        if self.learned_positions:
            rows = step.positions + self.first_position if self.first_position else step.positions
            x = x + embed(rows, weights["positions"], self.learned_positions, self.hidden)
        return self.norm(weights.get("norm", {}), x)

    def _look_up(self, weights: Weights, tokens: Tensor) -> Tensor:
        if self.ranks.count == 1:
            return embed(tokens, weights["table"], self.vocabulary, self.hidden)
        size = self.ranks.shard_size(self.vocabulary)
        wanted = tokens - self.ranks.index(weights) * size
        clamped = wanted.clamp(0, size - 1)
        x = embed(clamped, weights["table"], size, self.hidden)
        return self.ranks.all_reduce(weights, torch.where((clamped == wanted)[:, None], x, 0.0))


@dataclass(frozen=True)
class Head:
    vocabulary: int
    hidden: int
    norm: Norm
    bias: bool = False
    scale: float = 1.0
    softcap: float | None = None  # logits are squeezed by a tanh to within this
    ranks: Ranks = SINGLE_RANK  # that split the vocabulary

    def declare(self) -> Weights:
        output = declare_linear("lm_head", self.bias, vocab=self.vocabulary, hidden=self.hidden)
        return {"norm": self.norm.declare("model.norm"), "output": output}

    def inputs(self, dtype: torch.dtype) -> Inputs:
        return {"hidden": Operand(("wanted", self.hidden), torch.float32)}

    def __call__(self, weights: Weights, step: StepInputs) -> Tensor:
        """[wanted, hidden] -> [wanted, vocabulary]"""
        logits = self.shard_logits(weights, step.hidden)
        if self.ranks.count == 1:
            return logits
        return self.ranks.gather_columns(weights, logits)[:, : self.vocabulary].contiguous()

    def shard_logits(self, weights: Weights, x: Tensor) -> Tensor:
        """[wanted, hidden] -> [wanted, this rank's shard of the vocabulary], with the shard's padding ruled out"""
        size = self.ranks.shard_size(self.vocabulary)
        logits = linear(weights["output"], self._features(weights, x), size)
        logits = logits if self.scale == 1 else logits * self.scale  # eagerly, that would be a copy of them all
        logits = logits if self.softcap is None else (logits / self.softcap).tanh() * self.softcap
        if self.vocabulary % self.ranks.count == 0:
            return logits
        return torch.where(self.ranks.shard_indices(weights, size) < self.vocabulary, logits, RULED_OUT)

    def _features(self, weights: Weights, x: Tensor) -> Tensor:
        return self.norm(weights["norm"], x)


@dataclass(frozen=True)
class HiddenStates:
    """The head of a model whose result is its last hidden states."""

    hidden: int
    norm: Norm

    def declare(self) -> Weights:
        return {"norm": self.norm.declare("model.norm")}

    def inputs(self, dtype: torch.dtype) -> Inputs:
        return {"hidden": Operand(("wanted", self.hidden), torch.float32)}

    def __call__(self, weights: Weights, step: StepInputs) -> Tensor:
        """[wanted, hidden] -> [wanted, hidden]"""
        return self.norm(weights["norm"], step.hidden) if weights["norm"] else step.hidden.clone()


@dataclass(frozen=True)
class MaskedTokenHead(Head):
    """An encoder's head for masked tokens, which has a dense layer and a second norm before its logits."""

    activation: str = "gelu"
    dense_bias: bool = True
    dense_norm: Norm = Norm()  # noqa: RUF009  (frozen)

    def declare(self) -> Weights:
        dense = declare_linear("lm_head.dense", self.dense_bias, width=self.hidden, hidden=self.hidden)
        dense["weight"] = as_floats(dense["weight"])
        return super().declare() | {"dense": dense, "dense_norm": self.dense_norm.declare("lm_head.norm")}

    def _features(self, weights: Weights, x: Tensor) -> Tensor:
        dense = linear(weights["dense"], super()._features(weights, x), self.hidden)
        return self.dense_norm(weights["dense_norm"], ACTIVATIONS[self.activation](dense))


@dataclass(frozen=True)
class SamplingHead:
    """A head that also samples, for on_device_sampling. It takes the head's weights, and gathers no logits."""

    head: Head
    max_topk: int
    with_logits: bool  # it also returns this rank's shard of the logits

    def inputs(self, dtype: torch.dtype) -> Inputs:
        sampling = zip(SamplingTensors._fields, sampling_operands("wanted", self.head.vocabulary), strict=True)
        return self.head.inputs(dtype) | {f"sampling.{name}": operand for name, operand in sampling}

    def __call__(self, weights: Weights, step: StepInputs) -> Tensor | tuple[Tensor, Tensor]:
        """[wanted, hidden] -> what `ops.sample_tokens` gives"""
        logits, ranks = self.head.shard_logits(weights, step.hidden), self.head.ranks
        sampling = SamplingTensors(**step.sampling)
        if ranks.count == 1:
            sampled = ops.sample_tokens(logits, *sampling, self.max_topk)
        else:
            first, gather = ranks.index(weights) * logits.shape[1], partial(ranks.gather_columns, weights)
            sampled = sample_from_shards(logits, sampling, self.max_topk, first, self.head.vocabulary, gather)
        return (sampled, logits) if self.with_logits else sampled


@dataclass(frozen=True)
class GreedyHead:
    """A sampling head for steps in which every row wants only its largest logit. It also returns its shard of those."""

    head: Head

    def inputs(self, dtype: torch.dtype) -> Inputs:
        return self.head.inputs(dtype)

    def __call__(self, weights: Weights, step: StepInputs) -> tuple[Tensor, Tensor]:
        logits, ranks, vocabulary = self.head.shard_logits(weights, step.hidden), self.head.ranks, self.head.vocabulary
        if ranks.count == 1:
            return pick_largest(logits, 0, vocabulary, lambda best: best), logits
        first = ranks.index(weights) * logits.shape[1]
        return pick_largest(logits, first, vocabulary, partial(ranks.gather_columns, weights)), logits
