"""Mixers whose memory of earlier tokens has a fixed size: a short convolution, Gated DeltaNet and Mamba-2."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ... import ops
from ...ops.graph import Weights
from ..weights import as_floats, declare
from .linear import declare_linear, join_linear, linear
from .mixer import Mixer
from .mlp import ACTIVATIONS
from .norm import Norm, RMSNorm
from .step import PER_ROW, CacheSpec, Inputs, RecurrentCache, State, StepInputs

Channels = dict[str, tuple[str, int]]  # runs of a projection's columns by name, each with its axis and its width


@dataclass(frozen=True, kw_only=True)
class Recurrent(Mixer):
    """A mixer that begins with a depthwise causal convolution."""

    taps: int
    convolution_bias: bool = False
    bias: bool = False  # of the projections

    def cache(self, dtype: torch.dtype) -> CacheSpec:
        return RecurrentCache(self._tails)

    def inputs(self, dtype: torch.dtype) -> Inputs:
        return {"offset": PER_ROW, "length": PER_ROW, **self.cache(dtype).inputs}

    def operations(self, tokens: int, earlier: int) -> tuple[int, int]:
        return 2 * tokens * self.taps * _width(self._convolved), 0

    @property
    def _inner(self) -> int:
        return self.heads * self.head_size

    @property
    @abstractmethod
    def _convolved(self) -> Channels: ...

    @property
    def _tails(self) -> State:
        return State(self.taps - 1, tuple(self._convolved.values()))

    def _declare_around(self, name: str, projected: Channels) -> Weights:
        """Declare the input's projection, the convolution and the output's projection."""
        inputs = [
            declare_linear(f"{name}.{key}_proj", self.bias, **{axis: width}, hidden=self.hidden)
            for key, (axis, width) in projected.items()
        ]
        convolutions = []
        for key, (axis, width) in self._convolved.items():
            parts = {"weight": {axis: width, "taps": self.taps}} | (
                {"bias": {axis: width}} if self.convolution_bias else {}
            )
            convolutions.append(
                {
                    kind: declare(f"{name}.{key}_conv.{kind}", float32=True, optional=False, **axes)
                    for kind, axes in parts.items()
                }
            )
        return {
            "input": join_linear(*inputs),
            "convolution": join_linear(*convolutions),
            "output": declare_linear(f"{name}.out_proj", self.bias, hidden=self.hidden, heads=self._inner),
        }

    def _convolve(self, weights: Weights, x: Tensor, first: int, step: StepInputs) -> Tensor:
        weight, bias = weights["convolution"]["weight"], weights["convolution"].get("bias")
        return ops.causal_convolution(x, first, weight, bias, step.cache["tails"], *_rows(step))


@dataclass(frozen=True, kw_only=True)
class ShortConvolution(Recurrent):
    """LFM2's mixer: c * convolution(b * x), for three projections of the input. Its heads are only runs of channels."""

    module_name = "conv"

    def declare(self, name: str) -> Weights:
        return self._declare_around(name, dict.fromkeys("bcx", ("heads", self._inner)))

    def __call__(self, weights: Weights, x: Tensor, step: StepInputs) -> Tensor:
        b, c, x = linear(weights["input"], x, 3 * self._inner).split([self._inner] * 3, dim=1)
        return linear(weights["output"], c * self._convolve(weights, b * x, 0, step), self.hidden)

    @property
    def _convolved(self) -> Channels:
        return {"x": ("heads", self._inner)}


@dataclass(frozen=True, kw_only=True)
class LinearAttention(Recurrent):
    """A mixer that also keeps a matrix for each head, [key_size, head_size], which decays at a rate that tokens set."""

    key_size: int
    activation: str = "silu"  # after the convolution

    def cache(self, dtype: torch.dtype) -> CacheSpec:
        return RecurrentCache(self._tails, State(1, (("heads", self._inner * self.key_size),)))

    def operations(self, tokens: int, earlier: int) -> tuple[int, int]:
        return super().operations(tokens, earlier)[0] + 4 * tokens * self._inner * self.key_size, 0

    @property
    def _keys(self) -> tuple[str, int]:
        return "kv_heads", self.kv_heads * self.key_size

    def _declare_rates(self, name: str, projections: list[str], vectors: list[str]) -> Weights:
        """Declare what has a number for each head. These set how fast a state decays, so they stay precise."""
        rates = join_linear(
            *(
                declare_linear(f"{name}.{key}_proj", self.bias, heads=self.heads, hidden=self.hidden)
                for key in projections
            )
        )
        per_head = {key: declare(f"{name}.{key}", float32=True, heads=self.heads) for key in vectors}
        return {"rates": rates | {"weight": as_floats(rates["weight"])}, **per_head}

    def _split_convolved(self, weights: Weights, x: Tensor, first: int, step: StepInputs) -> list[Tensor]:
        parts = self._convolve(weights, x, first, step).split([width for _, width in self._convolved.values()], dim=1)
        return list(map(ACTIVATIONS[self.activation], parts))

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, logs: Tensor, rates: Tensor, delta: bool, step: StepInputs
    ) -> Tensor:
        queries, keys = (x.unflatten(1, (self.kv_heads, -1)).contiguous() for x in (queries, keys))
        values, matrices = values.unflatten(1, (self.heads, -1)).contiguous(), step.cache["matrices"]
        return ops.linear_attention(queries, keys, values, logs, rates, int(delta), matrices, *_rows(step))


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(LinearAttention):
    """Qwen3.5's mixer. Each token replaces a share of what the matrix holds for its key."""

    module_name = "linear_attn"

    epsilon: float

    def declare(self, name: str) -> Weights:
        weights = self._declare_around(name, self._convolved | {"z": ("heads", self._inner)})
        norm = RMSNorm(self.head_size, self.epsilon).declare(f"{name}.norm")
        return weights | self._declare_rates(name, ["b", "a"], ["dt_bias", "A_log"]) | {"norm": norm}

    def __call__(self, weights: Weights, x: Tensor, step: StepInputs) -> Tensor:
        b, a = linear(weights["rates"], x, 2 * self.heads).split([self.heads] * 2, dim=1)
        projected = linear(weights["input"], x, _width(self._convolved) + self._inner)
        queries, keys, values = self._split_convolved(weights, projected, 0, step)
        queries, keys = self._of_length(queries, self.key_size**-0.5), self._of_length(keys, 1.0)
        logs = functional.softplus(a + weights["dt_bias"]) * -weights["A_log"].exp()
        attended = self._attend(queries, keys, values, logs, b.sigmoid(), True, step)
        normed = RMSNorm(self.head_size, self.epsilon)(weights["norm"], attended)
        return linear(weights["output"], normed * functional.silu(projected[:, -self._inner :]), self.hidden)

    @property
    def _convolved(self) -> Channels:
        return {"q": self._keys, "k": self._keys, "v": ("heads", self._inner)}

    def _of_length(self, x: Tensor, length: float) -> Tensor:
        """Scale each head to this Euclidean length."""
        heads = x.unflatten(1, (self.kv_heads, -1))
        return (heads * ((heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt() * length)).flatten(1)


@dataclass(frozen=True, kw_only=True)
class Mamba2(LinearAttention):
    """Mamba-2 as linear attention: C is the query, B the key and x the value. A KV head is one of its groups."""

    module_name = "mamba"

    norm: Norm  # over each group's heads, with no weight
    least_step: float = 0.0
    most_step: float | None = None

    def declare(self, name: str) -> Weights:
        weights = self._declare_around(name, {"z": ("heads", self._inner)} | self._convolved)
        gain = declare(f"{name}.norm.weight", heads=self._inner)
        return weights | self._declare_rates(name, ["dt"], ["dt_bias", "A_log", "D"]) | {"norm": {}, "gain": gain}

    def __call__(self, weights: Weights, x: Tensor, step: StepInputs) -> Tensor:
        steps = functional.softplus(linear(weights["rates"], x, self.heads) + weights["dt_bias"])
        steps = steps.clamp(self.least_step, self.most_step)
        projected = linear(weights["input"], x, self._inner + _width(self._convolved))
        values, keys, queries = self._split_convolved(weights, projected, self._inner, step)
        attended = self._attend(queries, keys, values, steps * -weights["A_log"].exp(), steps, False, step)
        skipped = (values.unflatten(1, (self.heads, -1)) * weights["D"][:, None]).flatten(1)
        gated = (attended + skipped) * functional.silu(projected[:, : self._inner])
        return linear(weights["output"], self.norm(weights["norm"], gated) * weights["gain"].float(), self.hidden)

    @property
    def _convolved(self) -> Channels:
        return {"x": ("heads", self._inner), "b": self._keys, "c": self._keys}


def _width(channels: Channels) -> int:
    return sum(width for _, width in channels.values())


def _rows(step: StepInputs) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    return step.offset, step.length, step.source, step.save_after, step.save_to
