"""Layers from the keys of config.json that most families share with Llama."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ..ops.experts import Activation
from .hyperparameters import Hyperparameters
from .layers.attention import Attention
from .layers.block import Block
from .layers.experts import EXPERT_ACTIVATIONS, GroupedRouter, Mixture, Router
from .layers.mlp import ACTIVATIONS, GatedMLP
from .layers.norm import PlainRMSNorm, RMSNorm
from .layers.recurrent import Mamba2
from .rope_scaling import read_rope

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

# transformers' defaults for the sizes that a config.json leaves out. Most families change only some of them.
LLAMA_SIZES = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}

Value = TypeVar("Value")


def read_layers(config: Hyperparameters) -> range:
    return range(config.integer("num_hidden_layers"))


def read_head_size(config: Hyperparameters) -> int:
    return config.integer("head_dim", config.integer("hidden_size") // config.integer("num_attention_heads"))


def read_norm(config: Hyperparameters, size: int | None = None) -> RMSNorm:
    return RMSNorm(size or config.integer("hidden_size"), config.number("rms_norm_eps", 1e-6, or_zero=True))


def read_attention(config: Hyperparameters, bias: bool = False, **fields: Any) -> Attention:
    """Read an attention layer. It has RoPE, unless `fields` gives other positions."""
    heads, head_size = config.integer("num_attention_heads"), read_head_size(config)
    kv_heads = config.integer("num_key_value_heads", heads)
    if heads % kv_heads:
        config.reject("num_key_value_heads", f"a divisor of the {heads} heads")
    positions = fields.pop("positions", None) or read_rope(config, head_size)
    return replace(
        Attention(config.integer("hidden_size"), heads, kv_heads, head_size, positions, bias, bias), **fields
    )


def read_mlp(config: Hyperparameters, bias: bool = False, width: int | None = None) -> GatedMLP:
    width = width or config.integer("intermediate_size")
    return GatedMLP(config.integer("hidden_size"), width, config.choice("hidden_act", ACTIVATIONS, "silu"), bias)


def read_routing(config: Hyperparameters) -> tuple[int, int]:
    """Read the number of experts, and how many of them each token is routed to."""
    experts = config.with_aliases(num_local_experts="num_experts").integer("num_local_experts")
    if (top_k := config.integer("num_experts_per_tok")) > experts:
        config.reject("num_experts_per_tok", f"at most the {experts} experts")
    return experts, top_k


def read_grouped_router(config: Hyperparameters) -> GroupedRouter:
    """Read DeepSeek's router, under the keys that the families which share it use."""
    config.only(scoring_func="sigmoid", topk_method="noaux_tc")
    experts, top_k = read_routing(config.with_fallbacks(num_local_experts="n_routed_experts"))
    groups, top_groups = config.integer("n_group", 1), config.integer("topk_group", 1)
    if groups > 1 and (experts % groups or experts < 2 * groups):
        config.reject("n_group", f"a divisor of the {experts} experts that leaves two or more in a group")
    if not top_k * groups <= top_groups * experts <= groups * experts:
        config.reject("topk_group", f"at most n_group, and enough groups to hold {top_k} experts")
    least_total = 1e-20 if config.switch("norm_topk_prob") else None
    return GroupedRouter(experts, top_k, least_total, groups, top_groups, config.number("routed_scaling_factor", 1))


def read_mamba2(config: Hyperparameters, heads: int, head_size: int, **fields: Any) -> Mamba2:
    """Read a Mamba-2 layer, under Granite's keys."""
    if heads % (groups := config.integer("mamba_n_groups")):
        config.reject("mamba_n_groups", f"a divisor of the {heads} heads")
    least, most = config.bounds("time_step_limit")
    return Mamba2(
        *(config.integer("hidden_size"), heads, groups, head_size),
        taps=config.integer("mamba_d_conv", 4, least=2),
        convolution_bias=config.switch("mamba_conv_bias", True),
        key_size=config.integer("mamba_d_state"),
        norm=PlainRMSNorm(heads // groups * head_size, read_norm(config).epsilon),
        least_step=least,
        most_step=most,
        **fields,
    )


def read_mixture(config: Hyperparameters, router: Router, width: int | None = None, **fields: Any) -> Mixture:
    kind = EXPERT_ACTIVATIONS[config.choice("hidden_act", EXPERT_ACTIVATIONS, "silu")]
    fields.setdefault("activation", Activation(kind))
    return Mixture(config.integer("hidden_size"), width or config.integer("intermediate_size"), router, **fields)


def read_blocks(config: Hyperparameters, attention: Any = None, mlp: Any = None, **fields: Any) -> list[Block]:
    """Read the blocks. `attention`, which may be any mixer, and `mlp` are each a layer, a list with one a block, or
    None for Llama's.
    """
    layers, norm = read_layers(config), fields.pop("norm", None) or read_norm(config)
    attention, mlp = attention or read_attention(config), mlp or read_mlp(config)
    attentions, mlps = (each if isinstance(each, list) else [each] * len(layers) for each in (attention, mlp))
    return [Block(norm, attentions[layer], mlps[layer], **fields) for layer in layers]


def by_layer_type(
    config: Hyperparameters, options: Mapping[str, Value], default: Sequence[str], key: str = "layer_types"
) -> list[Value]:
    """For each layer, the option that the list under `key` names."""
    kinds = config.get(key, list(default))
    if not isinstance(kinds, list) or len(kinds) != len(default) or any(kind not in list(options) for kind in kinds):
        config.reject(key, f"a list of {len(default)} from {', '.join(options)}, given its other options")
    return [options[kind] for kind in kinds]


def with_older_layer_types(options: Mapping[str, Value]) -> dict[str, Value]:
    """Add the names that hybrids' first config files gave their layers."""
    return {**options, "mamba": options[LINEAR], "attention": options[FULL]}


def read_window(config: Hyperparameters) -> int:
    """Read the sliding window, which is 0 unless `use_sliding_window` is set."""
    return config.integer("sliding_window", 0, least=0) if config.switch("use_sliding_window") else 0


def sliding_where(
    config: Hyperparameters, attention: Attention, window: int, slides: Sequence[bool]
) -> list[Attention]:
    """For each layer, the attention with the window or without. `layer_types`, if given, overrules `slides`."""
    options = {FULL: attention} | ({SLIDING: replace(attention, window=window)} if window else {})
    return by_layer_type(config, options, [SLIDING if window and flag else FULL for flag in slides])


def read_rope_layers(config: Hyperparameters) -> list[bool]:
    """Whether each layer has RoPE. In spite of its name, `no_rope_layers` has a 1 for those that do."""
    layers, interval = read_layers(config), config.integer("no_rope_layer_interval", 4)
    flags = config.get("no_rope_layers") or [(layer + 1) % interval != 0 for layer in layers]
    if not isinstance(flags, list) or len(flags) < len(layers) or any(flag not in (0, 1) for flag in flags):
        config.reject("no_rope_layers", f"a list of {len(layers)} zeros and ones")
    return [bool(flags[layer]) for layer in layers]


def norms_across_heads(config: Hyperparameters, bias: bool = False, window: int = 0) -> Attention:
    """Attention with one norm over all the queries' heads, and one over the keys'."""
    plain = read_attention(config, bias, window=window)
    query_norm, key_norm = (read_norm(config, heads * plain.head_size) for heads in (plain.heads, plain.kv_heads))
    return replace(plain, query_norm=query_norm, key_norm=key_norm)
