"""The layers of a draft head, and those through which a model hands it hidden states."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...ops.graph import Operand, Weights
from .attention import Attention
from .block import Block
from .ends import Embedding, Head
from .linear import declare_linear, linear
from .norm import Norm
from .step import PER_TOKEN, Inputs, StepInputs


def _floats(width: int) -> Operand:
    return Operand(("tokens", width), torch.float32)


@dataclass(frozen=True)
class Tap:
    """Put every token's hidden state beside the `earlier` columns that this pipeline stage has taken."""

    hidden: int
    earlier: int

    def inputs(self, dtype: torch.dtype) -> Inputs:
        return {"hidden": _floats(self.hidden)} | ({"taps": _floats(self.earlier)} if self.earlier else {})

    def __call__(self, weights: Weights, step: StepInputs) -> Tensor:
        """[tokens, hidden] -> [tokens, earlier + hidden]"""
        return torch.cat((step.taps, step.hidden), dim=1) if self.earlier else step.hidden.clone()


@dataclass(frozen=True)
class KeepWanted:
    """Select the tokens whose logits are wanted, after a last block that had to give them all to a `Tap`."""

    hidden: int

    def inputs(self, dtype: torch.dtype) -> Inputs:
        return {"hidden": _floats(self.hidden), "keep": Operand(("wanted",), torch.int32)}

    def __call__(self, weights: Weights, step: StepInputs) -> Tensor:
        return step.hidden.index_select(0, step.keep)


@dataclass(frozen=True, kw_only=True)
class DraftInput(Embedding):
    """A draft head's first graph. It takes each token with the features of the position before it.

    Those are the model's taps, or after a draft token the head's own output, in the first columns.
    """

    width: int  # of the taps
    input_norm: Norm

    def inputs(self, dtype: torch.dtype) -> Inputs:
        return super().inputs(dtype) | {"features": _floats(self.width), "is_draft": PER_TOKEN}

    def _previous(self, from_taps: Tensor, step: StepInputs) -> Tensor:
        return torch.where(step.is_draft[:, None] > 0, step.features[:, : self.hidden], from_taps)


@dataclass(frozen=True, kw_only=True)
class PredictionInput(DraftInput):
    """As in DeepSeek-V3: one projection of the embedding and of the model's last hidden state, after its final norm."""

    final_norm: Norm

    def declare_own(self, name: str) -> Weights:
        norms = {key: self.input_norm.declare(f"{name}.{key}") for key in ("enorm", "hnorm")}
        return norms | {"eh_proj": declare_linear(f"{name}.eh_proj", False, width=self.hidden, hidden=2 * self.hidden)}

    def __call__(self, weights: Weights, step: StepInputs) -> Tensor:
        """[tokens] -> [tokens, hidden]"""
        previous = self._previous(self.final_norm(weights["final_norm"], step.features), step)
        embedded = self.input_norm(weights["enorm"], super().__call__(weights, step))
        both = torch.cat((embedded, self.input_norm(weights["hnorm"], previous)), dim=1)
        return linear(weights["eh_proj"], both, self.hidden)


@dataclass(frozen=True, kw_only=True)
class EagleInput(DraftInput):
    """As in EAGLE-3: the embedding, beside one projection of all the taps."""

    norm_names: tuple[str, ...]  # of the norms before that: none, one for all the taps, or one for each

    def declare_own(self, name: str) -> Weights:
        norms = [self.input_norm.declare(f"{name}.{each}") for each in self.norm_names]
        return {"tap_norms": norms, "fc": declare_linear(f"{name}.fc", False, width=self.hidden, hidden=self.width)}

    def __call__(self, weights: Weights, step: StepInputs) -> Tensor:
        """[tokens] -> [tokens, 2 * hidden]"""
        taps = step.features
        if count := len(self.norm_names):
            pairs = zip(weights["tap_norms"], taps.split(self.width // count, dim=1), strict=True)
            taps = torch.cat([self.input_norm(*pair) for pair in pairs], dim=1)
        previous = self._previous(linear(weights["fc"], taps, self.hidden), step)
        return torch.cat((super().__call__(weights, step), previous), dim=1)


@dataclass(frozen=True)
class EagleBlock(Block):
    """EAGLE-3's first block, whose attention takes both halves of what `EagleInput` gives."""

    norm_before_residual: bool = False

    def declare(self, name: str) -> Weights:
        assert isinstance(self.mixer, Attention)
        weights, wide = super().declare(name), replace(self.mixer, hidden=2 * self.hidden)
        weights["mixer"]["layer"]["qkv"] = wide.declare(f"{name}.{wide.module_name}")["qkv"]
        return weights | {"hidden_norm": self.norm.declare(f"{name}.hidden_norm")}

    def inputs(self, dtype: torch.dtype) -> Inputs:
        return super().inputs(dtype) | {"hidden": _floats(2 * self.hidden)}

    def __call__(self, weights: Weights, step: StepInputs) -> Tensor:
        """[tokens, 2 * hidden] -> [kept, hidden]"""
        assert self.mixer is not None
        embedded, previous = step.hidden.split(self.hidden, dim=1)
        normed = self.norm(weights["hidden_norm"], previous)
        both = torch.cat((self.norm(weights["mixer"]["norm"], embedded), normed), dim=1)
        x = (normed if self.norm_before_residual else previous) + self.mixer(weights["mixer"]["layer"], both, step)
        return Block(self.norm, None, self.mlp)(weights, replace(step, hidden=x))


@dataclass(frozen=True)
class DraftOutput(Head):
    """A draft head's last graph. Beside the logits it gives the features for the token that is sampled from them."""

    feeds_normed: bool = True

    def __call__(self, weights: Weights, step: StepInputs) -> Tensor:
        """[wanted, hidden] -> [wanted, vocabulary + hidden]"""
        features = self.norm(weights["norm"], step.hidden) if self.feeds_normed else step.hidden
        return torch.cat((super().__call__(weights, step), features), dim=1)
