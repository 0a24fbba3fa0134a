"""Gemma 2: sliding and full layers by turns, norms before and after every layer, and soft caps on scores and logits."""

from dataclasses import replace
from typing import Any

from ..decoder import Decoder, ReferenceAdapter, stack
from ..hyperparameters import Hyperparameters
from ..layers.mlp import ACTIVATIONS
from ..layout import Layout
from ..standard import (
    read_attention,
    read_blocks,
    read_layers,
    read_norm,
    sliding_where,
)

_DEFAULTS = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50,
    "final_logit_softcapping": 30,
}
LAYOUT = Layout(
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
    scale, softcap = (
        config.number("query_pre_attn_scalar", 256) ** -0.5,
        config.number("attn_logit_softcapping", 0, True),
    )
    attention = read_attention(config, config.switch("attention_bias"), scale=scale, softcap=softcap)
    window, norm = config.integer("sliding_window", 0, least=0), replace(read_norm(config), offset=1.0)
    attentions = sliding_where(config, attention, window, [layer % 2 == 0 for layer in read_layers(config)])
    return stack(
        config,
        read_blocks(config, attentions, norm=norm, output_norm=norm),
        embedding_scale=norm.size**0.5,
        logit_softcap=config.number("final_logit_softcapping", 0, or_zero=True) or None,
        layouts=[LAYOUT],
        reference_adapter=ReferenceAdapter(config=_for_transformers),
    )


def _for_transformers(values: dict[str, Any], length: int) -> dict[str, Any]:
    """Adapt the config for transformers, whose SDPA ignores the cap on scores."""
    return values | {"attn_implementation": "eager"}
