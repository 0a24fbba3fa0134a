"""GPT-NeoX and Pythia: attention beside the MLP, LayerNorm, a partial rotation, and QKV fused head by head."""

from typing import Any

from ..decoder import Decoder, ReferenceAdapter, stack
from ..hyperparameters import Hyperparameters
from ..layers.mlp import ACTIVATIONS, MLP
from ..layers.norm import LayerNorm
from ..layout import Layout
from ..standard import (
    read_attention,
    read_blocks,
)

_DEFAULTS = {
    "vocab_size": 50432,
    "hidden_size": 6144,
    "intermediate_size": 24576,
    "num_hidden_layers": 44,
    "num_attention_heads": 64,
}
_OLDER_NAMES = {"partial_rotary_factor": "rotary_pct", "rope_theta": "rotary_emb_base"}
_NAMES = {
    r"model\.embed_tokens": "model.embed_in",
    r"model\.norm": "model.final_layer_norm",
    r"self_attn\.[qkv]_proj": "attention.query_key_value",
    r"self_attn\.o_proj": "attention.dense",
    "up_proj": "dense_h_to_4h",
    "down_proj": "dense_4h_to_h",
}


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**_DEFAULTS, rotary_pct=0.25, rotary_emb_base=10000)
    config = config.with_aliases(**_OLDER_NAMES)
    config = config.with_values(num_key_value_heads=None, head_dim=None)
    attention = read_attention(config, config.switch("attention_bias", True))
    hidden, activation = attention.hidden, config.choice("hidden_act", ACTIVATIONS, "gelu")
    mlp = MLP(hidden, config.integer("intermediate_size"), activation, bias=True)
    norm, is_parallel = (
        LayerNorm(hidden, config.number("layer_norm_eps", 1e-5)),
        config.switch("use_parallel_residual", True),
    )
    layout = Layout(_NAMES, interleaved={"query_key_value": attention.heads})
    named = layout.then({r"^model\.": "gpt_neox."})
    return stack(
        config,
        read_blocks(config, attention, mlp, norm=norm, is_parallel=is_parallel),
        layouts=[named.then({"lm_head": "embed_out"}), named, layout],
        unused=["*.attention.bias", "*.attention.masked_bias"],  # masks
        reference_adapter=ReferenceAdapter(config=_for_transformers),
    )


def _for_transformers(values: dict[str, Any], length: int) -> dict[str, Any]:
    """Adapt a config that transformers 5 saved for version 4, which knows RoPE's options by other names."""
    rope = values.get("rope_parameters") or {}
    return values | {older: rope[name] for name, older in _OLDER_NAMES.items() if name in rope}
