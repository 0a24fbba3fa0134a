"""A decoder block: the graph that most of a model's stages run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ... import ops
from ...ops.graph import Operand, Weights
from .attention import Attention
from .experts import Cap, Mixture
from .mlp import MLP
from .norm import Norm
from .ranks import ALONE, Ranks

TOKENS = Operand(("tokens",), torch.int32)
_PER_ROW = Operand(("rows",), torch.int32)
_ROWS = (TOKENS, _PER_ROW, _PER_ROW, _PER_ROW, Operand(("rows", "table_width"), torch.int32))


@dataclass(frozen=True)
class Block:
    """Twice x + residual_scale * output_norm(layer(norm(x))), for attention and then the MLP."""

    norm: Norm
    attention: Attention
    mlp: MLP | Mixture
    output_norm: Norm = Norm()  # noqa: RUF009  (frozen)
    residual_scale: float = 1.0
    ranks: Ranks = ALONE  # whose attentions and MLPs each give a part of a sum
    by_position: bool = False  # between those, a rank has only its own run of the tokens

    def declare(self, name: str) -> Weights:
        def around(kind: str, layer: Attention | MLP | Mixture, norm_name: str) -> Weights:
            return {
                "norm": self.norm.declare(f"{name}.{norm_name}"),
                "layer": layer.declare(f"{name}.{kind}"),
                "output_norm": self.output_norm.declare(f"{name}.{kind}_output_norm"),
            }

        return {
            "attention": around("self_attn", self.attention, "input_layernorm"),
            "mlp": around("mlp", self.mlp, "post_attention_layernorm"),
        }

    def inputs(self, dtype: torch.dtype) -> tuple[Operand, ...]:
        hidden = Operand(("own" if self.by_position else "tokens", self.attention.hidden), torch.float32)
        table = Operand(self.attention.positions.table_shape, torch.float32)
        return (hidden, self.attention.state(dtype), table, Operand(("kept",), torch.int32), *_ROWS)

    def __call__(self, weights: Weights, x: Tensor, kv: Tensor, table: Tensor, keep: Tensor, *rows: Tensor) -> Tensor:
        """[tokens, hidden] -> [kept, hidden]

        Every token's KV is written, but only the tokens in `keep` go on. In the last block those are the few whose
        logits are wanted, which spares a prompt most of that block's work.
        """
        layout = ops.Rows(*rows)
        x = self.add(weights["attention"], x, partial(self.attention, kv=kv, table=table, rows=layout), layout)
        return self.add(weights["mlp"], _select(x, keep), self.mlp, layout)

    def add(self, weights: Weights, x: Tensor, layer: Callable[[Weights, Tensor], Tensor], rows: ops.Rows) -> Tensor:
        normed, ranks = self.norm(weights["norm"], x), self.ranks
        if self.by_position:
            part = layer(weights["layer"], ranks.join(weights, normed, rows.slots.shape[0]))
            output = ranks.sum_own(weights, part, x.shape[0])
        else:
            output = ranks.sum(weights, layer(weights["layer"], normed))
        output = self.output_norm(weights["output_norm"], output)
        return x + (output if self.residual_scale == 1 else self.residual_scale * output)


@dataclass(frozen=True)
class CappedBlock:
    """A block with experts, as it encodes prompts under a capacity factor. It takes the block's weights."""

    block: Block
    share: float  # of a row's tokens that an expert takes

    def inputs(self, dtype: torch.dtype) -> tuple[Operand, ...]:
        return (*self.block.inputs(dtype), _PER_ROW, _PER_ROW)

    def __call__(self, weights: Weights, x: Tensor, kv: Tensor, table: Tensor, keep: Tensor, *rest: Tensor) -> Tensor:
        """After the rows come their capacities, and their counts of what is dropped. Every token is routed."""
        block, rows = self.block, ops.Rows(*rest[:-2])
        assert isinstance(block.mlp, Mixture)
        x = block.add(weights["attention"], x, partial(block.attention, kv=kv, table=table, rows=rows), rows)
        x = block.add(weights["mlp"], x, partial(block.mlp, cap=Cap(rows, rest[-2], rest[-1], self.share)), rows)
        return _select(x, keep)


@dataclass(frozen=True)
class Scatter:
    """From all tokens to a rank's own run of them. Where they don't divide, the last token fills the rest."""

    hidden: int
    ranks: Ranks

    def inputs(self, dtype: torch.dtype) -> tuple[Operand, ...]:
        return (Operand(("tokens", self.hidden), torch.float32), Operand(("own",), torch.int32))

    def __call__(self, weights: Weights, x: Tensor, own_tokens: Tensor) -> Tensor:
        """[tokens, hidden], and 0, 1, 2, ... for each of a rank's tokens -> [own, hidden]"""
        return _select(x, self.ranks.index(weights) * own_tokens.shape[0] + own_tokens)


@dataclass(frozen=True)
class Rejoin:
    """Gather every rank's run of the tokens into the whole sequence."""

    hidden: int
    ranks: Ranks

    def inputs(self, dtype: torch.dtype) -> tuple[Operand, ...]:
        return (Operand(("own", self.hidden), torch.float32), TOKENS)

    def __call__(self, weights: Weights, x: Tensor, slots: Tensor) -> Tensor:
        """[own, hidden] -> [tokens, hidden]"""
        return self.ranks.join(weights, x, slots.shape[0])


def _select(x: Tensor, keep: Tensor) -> Tensor:
    return x.index_select(0, keep.clamp(0, x.shape[0] - 1))
