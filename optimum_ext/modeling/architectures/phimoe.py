"""Phi-3.5-MoE: Mixtral with LayerNorm and biases, the sparsemixer router, and LongRoPE with two given amplitudes."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.graph import Weights
from ..decoder import Decoder, ReferenceAdapter, stack
from ..hyperparameters import Hyperparameters
from ..layers.experts import Choice, Router
from ..layers.norm import LayerNorm
from ..layers.positions import Rope
from ..layout import STACKED_EXPERTS
from ..rope_scaling import ORIGINAL, read_rope, rope_section, rope_type
from ..standard import read_attention, read_blocks, read_head_size, read_mixture, read_routing
from .mixtral import DEFAULTS, LAYOUT

_LEFT_OUT = -1e30
_DEFAULTS = DEFAULTS | {"vocab_size": 32064, "intermediate_size": 6400, "num_local_experts": 16}


@dataclass(frozen=True)
class SparseMixer(Router):
    """The best expert, weighted by a softmax over those that come close to it; then the same without it."""

    jitter: float = 0.0

    def choose(self, weights: Weights, logits: Tensor) -> Choice:
        chosen = gates = torch.zeros_like(logits)
        left = logits
        for _ in range(self.top_k):
            best, top = self.best(left, 1), left.amax(-1, keepdim=True)
            is_far = (top - logits) / logits.abs().maximum(top) > 2 * self.jitter
            chosen, gates = chosen + best, gates + best * torch.where(is_far, _LEFT_OUT, left).softmax(-1)
            left = torch.where(best > 0, _LEFT_OUT, left)  # not by `chosen`: torch-mlir crashes on comparing its zeros
        return Choice(chosen, gates)


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**_DEFAULTS)
    config.only(num_experts_per_tok=2)
    rope, window = _read_rope(config), config.integer("sliding_window", 0, least=0)
    attention = read_attention(config, config.switch("attention_bias"), positions=rope, window=window)
    router = SparseMixer(*read_routing(config), jitter=config.number("router_jitter_noise", 0.01, or_zero=True))
    norm = LayerNorm(attention.hidden, config.number("rms_norm_eps"))
    return stack(
        config,
        read_blocks(config, attention, read_mixture(config, router), norm=norm),
        head_bias=config.switch("lm_head_bias"),
        layouts=[LAYOUT, STACKED_EXPERTS.then({r"mlp\.gate\.": "mlp.router."})],
        reference_adapter=ReferenceAdapter(config=partial(_for_transformers, rope.long_beyond)),
    )


def _read_rope(config: Hyperparameters) -> Rope:
    """Read RoPE, which under any scaling has one amplitude up to the original length, and another past it."""
    section = rope_section(config)
    rope = read_rope(config.with_values(**{ORIGINAL: None}), read_head_size(config))
    if rope_type(section) == "default":
        return rope
    options = Hyperparameters(section)
    return replace(
        rope,
        frequencies=rope.frequencies.expand(2, -1),
        amplitudes=torch.tensor([options.number("short_mscale"), options.number("long_mscale")]),
        long_beyond=options.integer(ORIGINAL, config.integer("max_position_embeddings")),
    )


def _for_transformers(long_beyond: int | None, values: dict[str, Any], length: int) -> dict[str, Any]:
    """Adapt the config for transformers, whose Phimoe uses the short factors at any length."""
    if long_beyond is None or length <= long_beyond:
        return values
    key = "rope_scaling" if values.get("rope_scaling") else "rope_parameters"
    section = values[key]
    return values | {key: section | {"short_factor": section["long_factor"]}} if "long_factor" in section else values
