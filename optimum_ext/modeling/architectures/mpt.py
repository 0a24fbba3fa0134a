"""MPT and replit-code: ALiBi, LayerNorm, an MLP with no gate, and one matrix for QKV whose KV heads may be grouped."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.graph import Weights
from ..decoder import Decoder, ReferenceAdapter, stack
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..layers.mlp import MLP
from ..layers.norm import LayerNorm, Norm
from ..layers.positions import Alibi
from ..layout import Layout
from ..standard import read_attention, read_blocks

_KEYS = {"hidden_size": "d_model", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"}
_DEFAULTS = {"vocab_size": 50368, "d_model": 2048, "n_heads": 16, "n_layers": 24, "tie_word_embeddings": True}
_BARE = Layout(
    {
        r"model\.embed_tokens": "wte",
        r"model\.norm": "norm_f",
        r"model\.layers": "blocks",
        "input_layernorm": "norm_1",
        "post_attention_layernorm": "norm_2",
        r"self_attn\.[qkv]_proj": "attn.Wqkv",
        r"self_attn\.o_proj": "attn.out_proj",
        r"\.mlp\.": ".ffn.",
    }
)


@dataclass(frozen=True)
class Clip(Norm):
    limit: float

    def __call__(self, weights: Weights, x: Tensor) -> Tensor:
        return x.clamp(-self.limit, self.limit)


def build(config: Hyperparameters) -> Decoder:
    config = (
        config.with_defaults(**_DEFAULTS).with_fallbacks(**_KEYS).with_aliases(max_position_embeddings="max_seq_len")
    )
    config.choice("norm_type", ("layernorm", "low_precision_layernorm"), "layernorm")
    config.only(block_overrides=None, final_logit_softcapping=None)
    ffn, options = config.within("ffn_config"), config.within("attn_config")
    ffn.only(ffn_type="mptmlp", ffn_act_fn={"name": "gelu", "approximate": "none"}, ffn_hidden_size=None)
    hidden, bias = config.integer("hidden_size"), not config.switch("no_bias", True)
    attention = _attention(config, options, bias)
    mlp = MLP(hidden, int(config.number("expansion_ratio", 4) * hidden), "gelu", bias)
    epsilon = config.with_aliases(layer_norm_epsilon="norm_eps").number("layer_norm_epsilon", 1e-5)
    scale = hidden**-0.5 if config.get("logit_scale") == "inv_sqrt_d_model" else config.number("logit_scale", 1)
    unusual = {
        "expansion_ratio": mlp.width != 4 * hidden,
        "alibi_bias_max": options.get("alibi_bias_max", 8) != 8,
        "logit_scale": scale != 1,
    }
    return stack(
        config,
        read_blocks(config, attention, mlp, norm=LayerNorm(hidden, epsilon, optional_bias=True)),
        logit_scale=scale,
        layouts=[_BARE.then({"^(?!lm_head)": "transformer."}), _BARE],
        reference_adapter=ReferenceAdapter(
            tuple(key for key, is_set in unusual.items() if is_set),
            partial(_config_for_transformers, epsilon),
            partial(_repeat_kv_heads, attention),
        ),
    )


def _attention(config: Hyperparameters, options: Hyperparameters, bias: bool) -> Attention:
    options.only(alibi=True, rope=False, prefix_lm=False, qk_ln=False, qk_gn=False, fused_qkv=True)
    options.only(sliding_window_size=-1, attn_logit_softcapping=None)
    heads = config.integer("num_attention_heads")
    kinds = {"multihead_attention": heads, "multiquery_attention": 1, "grouped_query_attention": None}
    kv_heads = kinds[options.choice("attn_type", kinds, "multihead_attention")] or options.integer("kv_n_heads")
    clip = Clip(options.number("clip_qkv")) if options.get("clip_qkv") else Norm()
    return read_attention(
        config.with_values(kv_n_heads=kv_heads).with_aliases(num_key_value_heads="kv_n_heads"),
        bias,
        positions=Alibi(heads, options.number("alibi_bias_max", 8)),
        scale=options.number("softmax_scale") if "softmax_scale" in options else None,
        **dict.fromkeys(("query_norm", "key_norm", "value_norm"), clip),
    )


def _config_for_transformers(epsilon: float, values: dict[str, Any], length: int) -> dict[str, Any]:
    """Adapt the config for transformers, whose MPT refuses grouped KV heads and stops at max_seq_len."""
    given = values.get("attn_config") or {}
    options = {key: float(given[key]) for key in ("clip_qkv", "softmax_scale") if given.get(key)}
    return values | {"attn_config": options, "layer_norm_epsilon": epsilon, "max_seq_len": length}


def _repeat_kv_heads(attention: Attention, name: str, tensor: Tensor) -> Tensor:
    if ".Wqkv." not in name or attention.kv_heads == attention.heads:
        return tensor
    queries, rest = tensor.unflatten(0, (-1, attention.head_size)).tensor_split([attention.heads])
    return torch.cat((queries, rest.repeat_interleave(attention.heads // attention.kv_heads, dim=0))).flatten(0, 1)
