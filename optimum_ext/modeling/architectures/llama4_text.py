"""Llama 4's text model: chunked attention with RoPE, full attention without, and a shared expert beside the routed."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...ops.graph import Weights
from ..decoder import Decoder, ReferenceAdapter, stack
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..layers.experts import Choice, Mixture, Router
from ..layers.norm import PlainRMSNorm
from ..layers.positions import QueryGain
from ..layout import STACKED_EXPERTS
from ..rope_scaling import read_rope
from ..standard import (
    FULL,
    by_layer_type,
    read_attention,
    read_blocks,
    read_head_size,
    read_layers,
    read_mixture,
    read_mlp,
    read_rope_layers,
    read_routing,
)

_CHUNKED = "chunked_attention"
_DEFAULTS = {
    "vocab_size": 202048,
    "hidden_size": 5120,
    "intermediate_size": 8192,
    "num_hidden_layers": 48,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_local_experts": 16,
    "num_experts_per_tok": 1,
    "max_position_embeddings": 131072,
    "rope_theta": 5e5,
    "rms_norm_eps": 1e-5,
    "attention_chunk_size": 8192,
}
_NAMES = {r"\.gate\.": ".router.", "shared_experts": "shared_expert", r"\.mlp\.": ".feed_forward."}
_LAYOUT = replace(STACKED_EXPERTS.then(_NAMES), transposed=r"\.experts\.")


@dataclass(frozen=True)
class SigmoidRouter(Router):
    def choose(self, weights: Weights, logits: Tensor) -> Choice:
        return Choice(self.best(logits, self.top_k), logits.sigmoid())


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**_DEFAULTS)
    layers = read_layers(config)
    step = config.integer("interleave_moe_layer_step", 1, least=0 if "moe_layers" in config else 1)
    sparse = config.integers("moe_layers", []) if "moe_layers" in config else layers[step - 1 :: step]
    dense = read_mlp(config, width=config.integer("intermediate_size_mlp", 16384))
    blocks = read_blocks(config, _attention(config), [_mixture(config) if i in sparse else dense for i in layers])
    return stack(config, blocks, layouts=[_LAYOUT], reference_adapter=ReferenceAdapter(config=_for_transformers))


def _mixture(config: Hyperparameters) -> Mixture:
    return read_mixture(config, SigmoidRouter(*read_routing(config)), shared=read_mlp(config), scales_input=True)


def _for_transformers(values: dict[str, Any], length: int) -> dict[str, Any]:
    return values | {"attn_temperature_tuning": _is_tuned(Hyperparameters(values))}


def _is_tuned(config: Hyperparameters) -> bool:
    return bool(config.get("attn_temperature_tuning", True))  # the first releases have a 4 here


def _attention(config: Hyperparameters) -> list[Attention]:
    bias, rope = config.switch("attention_bias"), read_rope(config, read_head_size(config), interleaved=True)
    rotating = read_attention(config, bias, positions=rope)
    if config.switch("use_qk_norm", True):
        # The model's norm comes after the rotation. That is the same as before it, but that it undoes an amplitude.
        norm = PlainRMSNorm(rotating.head_size, config.number("rms_norm_eps"))
        unit = replace(rope, amplitudes=torch.ones_like(rope.amplitudes))
        rotating = replace(rotating, positions=unit, query_norm=norm, key_norm=norm)
    growth = config.number("attn_scale", 0.1, or_zero=True) if _is_tuned(config) else 0.0
    unrotated = read_attention(
        config, bias, positions=QueryGain(growth=growth, period=config.integer("floor_scale", 8192))
    )

    rotates, size = read_rope_layers(config), config.integer("attention_chunk_size", 0, least=0)
    options = {FULL: 0, _CHUNKED: size} if size else {FULL: 0}
    chunks = by_layer_type(config, options, [_CHUNKED if flag and size else FULL for flag in rotates])
    return [replace(rotating if flag else unrotated, chunk=chunk) for flag, chunk in zip(rotates, chunks, strict=True)]
