"""The graphs at a model's two ends: the embedding and the head."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ... import ops
from ...ops import dispatch
from ...ops.graph import Operand, Weights
from ...ops.sampling import RULED_OUT, SamplingTensors, sample_from_shards, sampling_operands
from ..weights import declare
from .block import TOKENS
from .linear import declare_linear, linear
from .norm import Norm
from .ranks import ALONE, Ranks


@dataclass(frozen=True)
class Embedding:
    vocabulary: int
    hidden: int
    scale: float = 1.0
    learned_positions: int = 0  # rows of a second table, which is added; 0 is none
    ranks: Ranks = ALONE  # that split the vocabulary

    def declare(self, tied_name: str | None) -> Weights:
        weights = {"table": declare("model.embed_tokens.weight", tied_name, vocab=self.vocabulary, hidden=self.hidden)}
        if self.learned_positions:
            name = "model.embed_positions.weight"
            weights["positions"] = declare(name, positions=self.learned_positions, hidden=self.hidden)
        return weights

    def inputs(self, dtype: torch.dtype) -> tuple[Operand, ...]:
        return (TOKENS, TOKENS)

    def __call__(self, weights: Weights, tokens: Tensor, positions: Tensor) -> Tensor:
        """tokens[tokens], positions[tokens] -> [tokens, hidden]"""
        x = self._look_up(weights, tokens) * self.scale
        if self.learned_positions:
            x = x + dispatch.embed(positions, weights["positions"], self.learned_positions, self.hidden)
        return x

    def _look_up(self, weights: Weights, tokens: Tensor) -> Tensor:
        if self.ranks.count == 1:
            return dispatch.embed(tokens, weights["table"], self.vocabulary, self.hidden)
        share = self.ranks.share(self.vocabulary)
        wanted = tokens - self.ranks.index(weights) * share
        own = wanted.clamp(0, share - 1)
        x = dispatch.embed(own, weights["table"], share, self.hidden)
        return self.ranks.sum(weights, torch.where((own == wanted)[:, None], x, 0.0))


@dataclass(frozen=True)
class Head:
    vocabulary: int
    hidden: int
    norm: Norm
    bias: bool = False
    scale: float = 1.0
    softcap: float | None = None  # logits are squeezed by a tanh to within this
    ranks: Ranks = ALONE  # that split the vocabulary

    def declare(self) -> Weights:
        output = declare_linear("lm_head", self.bias, vocab=self.vocabulary, hidden=self.hidden)
        return {"norm": self.norm.declare("model.norm"), "output": output}

    def inputs(self, dtype: torch.dtype) -> tuple[Operand, ...]:
        return (Operand(("tokens", self.hidden), torch.float32),)

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, this rank's share of the vocabulary], with its padding ruled out"""
        share = self.ranks.share(self.vocabulary)
        logits = linear(weights["output"], self.norm(weights["norm"], x), share)
        logits = logits if self.scale == 1 else logits * self.scale  # eagerly, that would be a copy of them all
        logits = logits if self.softcap is None else (logits / self.softcap).tanh() * self.softcap
        if self.vocabulary % self.ranks.count == 0:
            return logits
        return torch.where(self.ranks.own(weights, share) < self.vocabulary, logits, RULED_OUT)


@dataclass(frozen=True)
class SamplingHead:
    """A head that draws its tokens itself. It takes the head's weights."""

    head: Head
    most: int  # of the best tokens that a draw chooses among
    with_logits: bool

    def inputs(self, dtype: torch.dtype) -> tuple[Operand, ...]:
        return (*self.head.inputs(dtype), *sampling_operands("tokens", self.head.vocabulary))

    def __call__(self, weights: Weights, x: Tensor, *draws: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """[tokens, hidden], and ops.sampling.Draws -> what `ops.sample_tokens` gives"""
        logits, ranks = self.head(weights, x), self.head.ranks
        if ranks.count == 1:
            drawn = ops.sample_tokens(logits, *draws, self.most)  # type: ignore[call-arg,arg-type]
        else:
            first, join = ranks.index(weights) * logits.shape[1], partial(ranks.side_by_side, weights)
            drawn = sample_from_shards(logits, SamplingTensors(*draws), self.most, first, self.head.vocabulary, join)
        return (drawn, logits) if self.with_logits else drawn
