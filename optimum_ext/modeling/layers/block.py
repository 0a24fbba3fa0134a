"""A decoder block: the graph that nearly all of a model's time goes to."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ...ops.graph import Operand, Weights
from ..weights import declare
from .attention import Attention
from .experts import Mixture
from .images import image_inputs
from .lora import LoraSlots, with_adapters
from .mixer import Mixer
from .mlp import MLP
from .norm import Norm
from .per_layer import PerLayerEmbedding
from .positions import NO_POSITIONS, Positions
from .ranks import SINGLE_RANK, Ranks
from .step import PER_ROW, PER_TOKEN, CacheSpec, Inputs, StepInputs


@dataclass(frozen=True)
class Block:
    """A token mixer and then an MLP, each as x + residual_scale * output_norm(layer(norm(x))). One may be absent."""

    norm: Norm
    mixer: Mixer | None
    mlp: MLP | Mixture | None
    output_norm: Norm = Norm()  # noqa: RUF009  (frozen)
    residual_scale: float = 1.0
    is_post_norm: bool = False  # as in BERT, `norm` applies to each sum, and not to the layer's input
    mlp_norms: tuple[Norm, Norm] | None = None  # before and after the MLP, if those aren't the mixer's
    is_parallel: bool = False  # the MLP takes the block's input, and not the mixer's result
    per_layer: PerLayerEmbedding | None = None  # a third residual
    is_scaled: bool = False  # a learned number scales the block's output
    ranks: Ranks = SINGLE_RANK  # whose mixers and MLPs each give a part of a sum
    sequence_parallel: bool = False  # between those layers, a rank holds only its share of the tokens
    expert_share: float | None = None  # under a capacity factor, the share of a row's tokens that an expert takes
    lora: tuple[LoraSlots, ...] = ()  # under max_loras

    @property
    def hidden(self) -> int:
        layer = self.mixer or self.mlp
        assert layer is not None
        return layer.hidden

    @property
    def positions(self) -> Positions:
        return self.mixer.positions if isinstance(self.mixer, Attention) else NO_POSITIONS

    def with_images(self, looks_ahead: bool) -> "Block":
        """The block for a pass in which some tokens stand for images."""
        mixer = replace(self.mixer, looks_ahead=looks_ahead) if isinstance(self.mixer, Attention) else self.mixer
        return replace(self, mixer=mixer, per_layer=self.per_layer and replace(self.per_layer, sees_images=True))

    def cache(self, dtype: torch.dtype) -> CacheSpec:
        return self.mixer.cache(dtype) if self.mixer else CacheSpec()

    def declare(self, name: str) -> Weights:
        def with_norms(key: str, kind: str, layer: Mixer | MLP | Mixture, norm_name: str) -> Weights:
            before, after = self._norms(key)
            norm, inner = before.declare(f"{name}.{norm_name}"), layer.declare(f"{name}.{kind}")
            return {key: {"norm": norm, "layer": inner, "output_norm": after.declare(f"{name}.{kind}_output_norm")}}

        weights: Weights = {}
        if self.mixer:
            weights |= with_norms("mixer", self.mixer.module_name, self.mixer, "input_layernorm")
        if self.mlp:
            weights |= with_norms("mlp", "mlp", self.mlp, "post_attention_layernorm")
        if self.per_layer:
            weights["per_layer"] = self.per_layer.declare(name)
        if self.is_scaled:
            weights["scale"] = declare(f"{name}.layer_scalar", float32=True, scalar=1)
        return weights

    def inputs(self, dtype: torch.dtype) -> Inputs:
        hidden = Operand(("local" if self.sequence_parallel else "tokens", self.hidden), torch.float32)
        inputs = {"hidden": hidden, "keep": Operand(("kept",), torch.int32)}
        if self.mixer:
            inputs |= self.mixer.inputs(dtype)
        if self.sequence_parallel or self.per_layer:
            inputs["tokens"] = PER_TOKEN
        if self.per_layer and self.per_layer.sees_images:
            inputs |= image_inputs(self.hidden)
        if self.expert_share is not None:
            inputs |= dict.fromkeys(("offset", "length", "capacity", "dropped"), PER_ROW)
        for layer in self.lora:
            inputs |= {"adapters": PER_TOKEN, **layer.inputs(dtype)}
        return inputs

    def __call__(self, weights: Weights, step: StepInputs) -> Tensor:
        """[tokens, hidden] -> [kept, hidden]

        Every token enters the cache, but only those in `keep` go on. In the last block they are the few whose logits
        are wanted, which spares a prompt most of that block's work.
        """
        x = step.hidden
        if self.lora:
            weights = self._with_adapters(weights, step)
        if self.mixer:
            x = self._post_norm(
                "mixer", weights, x + self._branch("mixer", weights, x, partial(self.mixer, step=step), step)
            )
        mlp_input, x = step.hidden if self.is_parallel else x, _select(x, step.keep)
        if self.expert_share is not None:  # every token counts against the capacity
            assert isinstance(self.mlp, Mixture)
            capped = partial(self.mlp, capped=(step, self.expert_share))
            x = x + _select(self._branch("mlp", weights, mlp_input, capped, step), step.keep)
        elif self.mlp:
            x = x + self._branch(
                "mlp", weights, _select(mlp_input, step.keep) if self.is_parallel else x, self.mlp, step
            )
            x = self._post_norm("mlp", weights, x)
        if self.per_layer:
            x = x + self.per_layer(weights["per_layer"], x, step, partial(_select, keep=self._kept(weights, step)))
        return x * weights["scale"] if self.is_scaled else x

    def _kept(self, weights: Weights, step: StepInputs) -> Tensor:
        """The places, among all of the step's tokens, of those that this rank keeps."""
        if not self.sequence_parallel:
            return step.keep
        return step.keep + self.ranks.index(weights["mlp" if self.mlp else "mixer"]) * step.keep.shape[0]

    def _with_adapters(self, weights: Weights, step: StepInputs) -> Weights:
        every, kept = step.adapters, _select(step.adapters, self._kept(weights, step))
        mlp = every if self.sequence_parallel or self.expert_share is not None else kept
        return with_adapters(weights, self.lora, step, {"mixer": every, "mlp": mlp, "per_layer": kept})

    def _norms(self, key: str) -> tuple[Norm, Norm]:
        return (self.mlp_norms if key == "mlp" else None) or (self.norm, self.output_norm)

    def _post_norm(self, key: str, weights: Weights, x: Tensor) -> Tensor:
        return self.norm(weights[key]["norm"], x) if self.is_post_norm else x

    def _branch(
        self, key: str, weights: Weights, x: Tensor, layer: Callable[[Weights, Tensor], Tensor], step: StepInputs
    ) -> Tensor:
        """What the mixer or the MLP adds to the residual stream."""
        (before, after), weights, ranks = self._norms(key), weights[key], self.ranks
        normed = x if self.is_post_norm else before(weights["norm"], x)
        if self.sequence_parallel:
            part = layer(weights["layer"], ranks.gather_rows(weights, normed, step.tokens.shape[0]))
            output = ranks.reduce_scatter(weights, part, x.shape[0])
        else:
            output = ranks.all_reduce(weights, layer(weights["layer"], normed))
        output = after(weights["output_norm"], output)
        return output if self.residual_scale == 1 else self.residual_scale * output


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
