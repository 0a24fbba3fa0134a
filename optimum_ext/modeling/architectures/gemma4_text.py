"""Gemma 4: sliding and full layers of different shapes, last layers that share KV, and an embedding for each layer."""

from dataclasses import replace
from typing import Any

from ..decoder import Decoder, stack
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..layers.ends import Embedding
from ..layers.experts import RENORMALISED
from ..layers.mlp import ACTIVATIONS
from ..layers.norm import Norm, PlainRMSNorm
from ..layers.paired_mixture import PairedMixture, PairedNorm, ScaledRouter
from ..layers.per_layer import PerLayerEmbedding
from ..layout import STACKED_EXPERTS, Layout
from ..rope_scaling import with_rope_section
from ..standard import (
    FULL,
    SLIDING,
    by_layer_type,
    read_attention,
    read_blocks,
    read_head_size,
    read_layers,
    read_mixture,
    read_mlp,
    read_norm,
    read_routing,
)
from .gemma2 import LAYOUT

_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "hidden_size_per_layer_input": 256,
}
_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
}
_NAMES = {
    r"layers\.\d+\.per_layer_table": "embed_tokens_per_layer",
    r"layers\.\d+\.per_layer_context": "per_layer_model_projection",
    r"mlp\.shared_norm": "pre_feedforward_layernorm",
    r"mlp\.experts_norm": "pre_feedforward_layernorm_2",
    r"mlp\.gate\.weight": "router.proj.weight",
    r"mlp\.gate\.": "router.",
    r"mlp\.experts\.": "experts.",
    r"mlp\.shared_experts\.": "mlp.",
}
_LAYOUTS = [
    replace(each.then({**LAYOUT.renames, **_NAMES}), side_by_side="embed_tokens_per_layer")
    for each in (STACKED_EXPERTS, Layout())
]


def build(config: Hyperparameters) -> Decoder:
    activation = config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
    config = config.with_defaults(**_DEFAULTS).with_values(hidden_act=activation)
    config.only(use_bidirectional_attention="vision")
    norm, attentions, per_layer = read_norm(config), _attentions(config), _per_layer(config, activation)
    widens = config.switch("use_double_wide_mlp")
    widths = (
        config.integer("intermediate_size") * (1 + (widens and each.kv_source is not None)) for each in attentions
    )
    mlps: list[Any] = [read_mlp(config, width=width) for width in widths]
    mlp_norms = None
    if config.switch("enable_moe_block"):
        router = ScaledRouter(*read_routing(config.with_aliases(num_experts_per_tok="top_k_experts")), RENORMALISED)
        plain = read_mixture(config, router, config.integer("moe_intermediate_size"))
        mlps = [PairedMixture(**vars(plain) | {"shared": mlp}) for mlp in mlps]
        mlp_norms = PlainRMSNorm(norm.size, norm.epsilon), PairedNorm(norm)
    sharing = [index for index, each in enumerate(attentions) if each.kv_source is not None]
    return stack(
        config,
        read_blocks(
            config, attentions, mlps, output_norm=norm, mlp_norms=mlp_norms, per_layer=per_layer, is_scaled=True
        ),
        embedding_scale=norm.size**0.5,
        logit_softcap=config.number("final_logit_softcapping", 0, or_zero=True) or None,
        layouts=_LAYOUTS,
        unused=[f"*layers.{index}.self_attn.[kv]_*" for index in sharing],
    )


def _attentions(config: Hyperparameters) -> list[Attention]:
    default = [SLIDING if (layer + 1) % 6 else FULL for layer in read_layers(config)]
    kinds = [*by_layer_type(config, {FULL: FULL, SLIDING: SLIDING}, default)[:-1], FULL]  # as transformers forces it
    unshared = kinds[: max(0, len(kinds) - config.integer("num_kv_shared_layers", 0, least=0))]
    if set(unshared) != set(kinds):
        config.reject("num_kv_shared_layers", "few enough to leave a layer of each kind that has its own KV")
    layers = {
        kind: _attention(config, kind, [at for at, each in enumerate(kinds) if each == kind]) for kind in set(kinds)
    }
    sources = {kind: index for index, kind in enumerate(unshared)}
    sharing = (replace(layers[kind], kv_source=sources[kind], key_norm=Norm()) for kind in kinds[len(unshared) :])
    return [*(layers[kind] for kind in unshared), *sharing]


def _attention(config: Hyperparameters, kind: str, layers: list[int]) -> Attention:
    """The attention of these layers, which are of one kind."""
    values_from_keys = kind == FULL and config.switch("attention_k_eq_v")
    if config.get("per_layer_config") is not None:  # how transformers 5 saves the full layers' sizes
        listed = {key.lstrip("0") or "0": value for key, value in config.section("per_layer_config").items()}
        sizes, *others = (Hyperparameters(listed).section(str(layer)) for layer in layers)
        if any(other != sizes for other in others) or sizes.keys() - {"head_dim", "num_key_value_heads"}:
            config.reject("per_layer_config", "one head_dim and num_key_value_heads for each kind of layer")
        config = config.with_values(**sizes)
    elif kind == FULL:
        config = config.with_defaults(global_head_dim=512).with_aliases(head_dim="global_head_dim")
        config = config.with_aliases(num_key_value_heads="num_global_key_value_heads") if values_from_keys else config
    norm, rope = read_norm(config, read_head_size(config)), Hyperparameters(config.section("rope_parameters") or _ROPES)
    return read_attention(
        with_rope_section(config, rope.section(kind)).with_values(rope_theta=None, partial_rotary_factor=None),
        config.switch("attention_bias"),
        scale=1.0,
        window=config.integer("sliding_window", 512) if kind == SLIDING else 0,
        query_norm=norm,
        key_norm=norm,
        value_norm=PlainRMSNorm(norm.size, norm.epsilon),
        values_from_keys=values_from_keys,
    )


def _per_layer(config: Hyperparameters, activation: str) -> PerLayerEmbedding | None:
    if not (width := config.integer("hidden_size_per_layer_input", 0, least=0)):
        return None
    norm, vocabulary = read_norm(config), config.integer("vocab_size")
    embedding, rows = (
        Embedding(vocabulary, norm.size, norm.size**0.5),
        config.integer("vocab_size_per_layer_input", 262144, vocabulary),
    )
    return PerLayerEmbedding(embedding, config.switch("tie_word_embeddings"), rows, width, activation, norm.epsilon)
