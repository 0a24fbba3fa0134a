"""The three kinds of graph: the embedding, a decoder block and the head."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ... import ops
from ...ops.graph import Operand, Weights
from .attention import Attention
from .linear import linear
from .mlp import GatedMLP
from .norm import RMSNorm

_TOKENS = Operand(("tokens",), torch.int32)
_PER_ROW = Operand(("rows",), torch.int32)
_ROWS = (_TOKENS, _PER_ROW, _PER_ROW, _PER_ROW, Operand(("rows", "table_width"), torch.int32))


@dataclass(frozen=True)
class Embedding:
    vocabulary: int
    hidden: int

    def inputs(self, dtype: torch.dtype) -> tuple[Operand, ...]:
        return (_TOKENS,)

    def __call__(self, weights: Weights, tokens: Tensor) -> Tensor:
        """[tokens] -> [tokens, hidden]"""
        return ops.embed(tokens, weights["table"], self.vocabulary, self.hidden)


@dataclass(frozen=True)
class Block:
    norm: RMSNorm
    attention: Attention
    mlp: GatedMLP

    def declare(self, name: str) -> Weights:
        return {
            "attention_norm": self.norm.declare(f"{name}.input_layernorm"),
            "attention": self.attention.declare(f"{name}.self_attn"),
            "mlp_norm": self.norm.declare(f"{name}.post_attention_layernorm"),
            "mlp": self.mlp.declare(f"{name}.mlp"),
        }

    def inputs(self, dtype: torch.dtype) -> tuple[Operand, ...]:
        hidden = Operand(("tokens", self.norm.hidden), torch.float32)
        rotation = Operand(("tokens", 2, self.attention.rotary_size // 2), torch.float32)
        return (hidden, Operand(self.attention.state, dtype), rotation, Operand(("kept",), torch.int32), *_ROWS)

    def __call__(
        self, weights: Weights, x: Tensor, kv: Tensor, rotation: Tensor, keep: Tensor, *rows: Tensor
    ) -> Tensor:
        """[tokens, hidden] -> [kept, hidden]

        Every token's KV is written, but only the tokens in `keep` go on. In the last block those are the few whose
        logits are wanted, which spares a prompt most of that block's work.
        """
        normed = self.norm(weights["attention_norm"], x)
        x = x + self.attention(weights["attention"], normed, kv, rotation, ops.Rows(*rows))
        x = x.index_select(0, keep.clamp(0, x.shape[0] - 1))
        return x + self.mlp(weights["mlp"], self.norm(weights["mlp_norm"], x))


@dataclass(frozen=True)
class Head:
    norm: RMSNorm
    vocabulary: int

    def inputs(self, dtype: torch.dtype) -> tuple[Operand, ...]:
        return (Operand(("tokens", self.norm.hidden), torch.float32),)

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        """[tokens, hidden] -> [tokens, vocabulary]"""
        return linear(weights["output"], self.norm(weights["norm"], x), self.vocabulary)
