"""Gemma 3: sliding and full layers with a RoPE each, norms before and after every layer, and weights stored less 1."""

from dataclasses import replace
from typing import Any

from ..decoder import Decoder, stack
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..layers.mlp import ACTIVATIONS
from ..layout import Layout
from ..rope_scaling import ORIGINAL, with_rope_section
from ..standard import (
    FULL,
    SLIDING,
    by_layer_type,
    read_attention,
    read_blocks,
    read_head_size,
    read_layers,
    read_mlp,
    read_norm,
)

_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
_LAYOUT = Layout(
    {
        "post_attention_layernorm": "pre_feedforward_layernorm",
        "self_attn_output_norm": "post_attention_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    }
)


def build(config: Hyperparameters) -> Decoder:
    activation = config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")
    config = config.with_defaults(**_DEFAULTS).with_values(hidden_act=activation)
    config.only(use_bidirectional_attention=False)
    full, local = _with_each_rope(config)
    kinds = {FULL: _attention(full, 0), SLIDING: _attention(local, config.integer("sliding_window", 4096))}
    period = config.integer("sliding_window_pattern", 6)
    attention = by_layer_type(config, kinds, [SLIDING if (i + 1) % period else FULL for i in read_layers(config)])
    norm = replace(read_norm(config), offset=1.0)
    return stack(
        config,
        read_blocks(config, attention, read_mlp(config), norm=norm, output_norm=norm),
        embedding_scale=norm.size**0.5,
        logit_softcap=config.number("final_logit_softcapping") if "final_logit_softcapping" in config else None,
        layouts=[_LAYOUT],
    )


def _with_each_rope(config: Hyperparameters) -> tuple[Hyperparameters, Hyperparameters]:
    """The configs of the full and the sliding layers, each with its RoPE options as transformers reads them.

    Unlike other families, Gemma merges `rope_scaling` into the full layers' section, takes the original length from a
    section alone, and takes YaRN's `truncate` from beside the sections.
    """
    ropes = Hyperparameters(config.section("rope_parameters"))
    ropes.only(factor=None)  # a scaling here wouldn't say which layers it is for

    def options(kind: str, scaling: dict[str, Any]) -> Hyperparameters:
        section = (
            (ropes.section(kind) or {"rope_type": "default"}) | scaling | {"truncate": ropes.get("truncate", True)}
        )
        return with_rope_section(config, section).with_values(**{ORIGINAL: None})

    local = options(SLIDING, {}).with_values(rope_theta=config.number("rope_local_base_freq", 1e4))
    return options(FULL, config.section("rope_scaling")), local


def _attention(config: Hyperparameters, window: int) -> Attention:
    norm = replace(read_norm(config, read_head_size(config)), offset=1.0)
    bias, scale = config.switch("attention_bias"), config.number("query_pre_attn_scalar", 256) ** -0.5
    return read_attention(config, bias, scale=scale, window=window, query_norm=norm, key_norm=norm)
