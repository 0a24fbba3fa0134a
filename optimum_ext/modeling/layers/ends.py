"""The graphs at a model's two ends: the embedding and the head."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ... import ops
from ...ops.graph import Operand, Weights
from ...ops.sampling import RULED_OUT, SamplingTensors, pick_largest, sample_from_shards, sampling_operands
from ..weights import declare
from .linear import declare_linear, embed, linear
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

    def declare(self, tied_name: str | None) -> Weights:
        weights = {"table": declare("model.embed_tokens.weight", tied_name, vocab=self.vocabulary, hidden=self.hidden)}
        if self.learned_positions:
            name = "model.embed_positions.weight"
            weights["positions"] = declare(name, positions=self.learned_positions, hidden=self.hidden)
        return weights

    def inputs(self, dtype: torch.dtype) -> Inputs:
        return {"tokens": PER_TOKEN, "positions": PER_TOKEN}

    def __call__(self, weights: Weights, step: StepInputs) -> Tensor:
        """[tokens] -> [tokens, hidden]"""
        x = self._look_up(weights, step.tokens) * self.scale
        if self.learned_positions:
            x = x + embed(step.positions, weights["positions"], self.learned_positions, self.hidden)
        return x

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
        logits = linear(weights["output"], self.norm(weights["norm"], x), size)
        logits = logits if self.scale == 1 else logits * self.scale  # eagerly, that would be a copy of them all
        logits = logits if self.softcap is None else (logits / self.softcap).tanh() * self.softcap
        if self.vocabulary % self.ranks.count == 0:
            return logits
        return torch.where(self.ranks.shard_indices(weights, size) < self.vocabulary, logits, RULED_OUT)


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
