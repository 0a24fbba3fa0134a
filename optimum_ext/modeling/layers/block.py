"""A decoder block: the graph that nearly all of a model's time goes to."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...ops.graph import Operand, Weights
from .attention import Attention
from .experts import Mixture
from .mlp import MLP
from .norm import Norm
from .positions import Positions
from .ranks import SINGLE_RANK, Ranks
from .step import PER_ROW, PER_TOKEN, CacheSpec, Inputs, StepInputs


@dataclass(frozen=True)
class Block:
    """A token mixer and then an MLP, each as x + residual_scale * output_norm(layer(norm(x)))."""

    norm: Norm
    attention: Attention
    mlp: MLP | Mixture
    output_norm: Norm = Norm()  # noqa: RUF009  (frozen)
    residual_scale: float = 1.0
    ranks: Ranks = SINGLE_RANK  # whose attentions and MLPs each give a part of a sum
    sequence_parallel: bool = False  # between those layers, a rank holds only its share of the tokens
    expert_share: float | None = None  # under a capacity factor, the share of a row's tokens that an expert takes

    @property
    def hidden(self) -> int:
        return self.attention.hidden

    @property
    def positions(self) -> Positions:
        return self.attention.positions

    def cache(self, dtype: torch.dtype) -> CacheSpec:
        return self.attention.cache(dtype)

    def declare(self, name: str) -> Weights:
        def with_norms(kind: str, layer: Attention | MLP | Mixture, norm_name: str) -> Weights:
            return {
                "norm": self.norm.declare(f"{name}.{norm_name}"),
                "layer": layer.declare(f"{name}.{kind}"),
                "output_norm": self.output_norm.declare(f"{name}.{kind}_output_norm"),
            }

        return {
            "attention": with_norms("self_attn", self.attention, "input_layernorm"),
            "mlp": with_norms("mlp", self.mlp, "post_attention_layernorm"),
        }

    def inputs(self, dtype: torch.dtype) -> Inputs:
        hidden = Operand(("local" if self.sequence_parallel else "tokens", self.hidden), torch.float32)
        inputs = {"hidden": hidden, "keep": Operand(("kept",), torch.int32), **self.attention.inputs(dtype)}
        return inputs if self.expert_share is None else inputs | {"capacity": PER_ROW, "dropped": PER_ROW}

    def __call__(self, weights: Weights, step: StepInputs) -> Tensor:
        """[tokens, hidden] -> [kept, hidden]

        Every token enters the cache, but only those in `keep` go on. In the last block they are the few whose logits
        are wanted, which spares a prompt most of that block's work.
        """
        x = self._residual(weights["attention"], step.hidden, partial(self.attention, step=step), step)
        if self.expert_share is None:
            return self._residual(weights["mlp"], _select(x, step.keep), self.mlp, step)
        assert isinstance(self.mlp, Mixture)
        capped = partial(self.mlp, capped=(step, self.expert_share))  # every token counts against the capacity
        return _select(self._residual(weights["mlp"], x, capped, step), step.keep)

    def _residual(
        self, weights: Weights, x: Tensor, layer: Callable[[Weights, Tensor], Tensor], step: StepInputs
    ) -> Tensor:
        normed, ranks = self.norm(weights["norm"], x), self.ranks
        if self.sequence_parallel:
            part = layer(weights["layer"], ranks.gather_rows(weights, normed, step.slots.shape[0]))
            output = ranks.reduce_scatter(weights, part, x.shape[0])
        else:
            output = ranks.all_reduce(weights, layer(weights["layer"], normed))
        output = self.output_norm(weights["output_norm"], output)
        return x + (output if self.residual_scale == 1 else self.residual_scale * output)


@dataclass(frozen=True)
class ScatterTokens:
    """Take this rank's slice of the tokens. Where they don't divide, the last token fills the rest."""

    hidden: int
    ranks: Ranks

    def inputs(self, dtype: torch.dtype) -> Inputs:
        hidden = Operand(("tokens", self.hidden), torch.float32)
        return {"hidden": hidden, "local_tokens": Operand(("local",), torch.int32)}

    def __call__(self, weights: Weights, step: StepInputs) -> Tensor:
        """[tokens, hidden] -> [local, hidden]"""
        return _select(step.hidden, self.ranks.index(weights) * step.local_tokens.shape[0] + step.local_tokens)


@dataclass(frozen=True)
class GatherTokens:
    """Gather every rank's slice of the tokens into the whole sequence."""

    hidden: int
    ranks: Ranks

    def inputs(self, dtype: torch.dtype) -> Inputs:
        return {"hidden": Operand(("local", self.hidden), torch.float32), "positions": PER_TOKEN}

    def __call__(self, weights: Weights, step: StepInputs) -> Tensor:
        """[local, hidden] -> [tokens, hidden]"""
        return self.ranks.gather_rows(weights, step.hidden, step.positions.shape[0])


def _select(x: Tensor, keep: Tensor) -> Tensor:
    return x.index_select(0, keep.clamp(0, x.shape[0] - 1))
