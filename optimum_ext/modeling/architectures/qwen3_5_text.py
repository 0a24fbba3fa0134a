"""Qwen3.5 and 3.6: three Gated DeltaNet layers to each of gated attention, and norm weights that are stored less 1."""

from dataclasses import replace
from typing import Any

from ..decoder import Decoder, PredictionLayer, stack
from ..hyperparameters import Hyperparameters
from ..layers.mlp import ACTIVATIONS
from ..layers.recurrent import GatedDeltaNet
from ..layout import STACKED_EXPERTS, Layout
from ..standard import (
    FULL,
    LINEAR,
    by_layer_type,
    read_attention,
    read_blocks,
    read_head_size,
    read_layers,
    read_mlp,
    read_norm,
)

DEFAULTS = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
}
_PROJECTIONS = {
    r"linear_attn\.[qkv]_proj": "linear_attn.in_proj_qkv",
    r"linear_attn\.([zab])_proj": r"linear_attn.in_proj_\1",
}
_PREDICTION = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc", "^draft": "mtp"}


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**DEFAULTS)
    return build_around(config, read_mlp(config))


def build_around(config: Hyperparameters, mlp: Any, projections: dict[str, str] = _PROJECTIONS) -> Decoder:
    """Put these MLPs beside Qwen3.5's mixers. `projections` are the checkpoint's names for DeltaNet's inputs."""
    norm, head_norm = (replace(read_norm(config, size), offset=1.0) for size in (None, read_head_size(config)))
    bias, delta_net = config.switch("attention_bias"), _delta_net(config)
    attention = read_attention(config, bias, query_norm=head_norm, key_norm=head_norm, is_gated=True)
    period = config.integer("full_attention_interval", 4)
    kinds = [LINEAR if (layer + 1) % period else FULL for layer in read_layers(config)]
    mixers = by_layer_type(config, {FULL: attention, LINEAR: delta_net}, kinds)
    names = projections | {r"\.[qkv]_conv": ".conv1d", r"\.g_proj": ".q_proj", "shared_experts": "shared_expert"}
    turns = {r"self_attn\.q_proj": attention.heads, r"in_proj_(qkvz|ba)": delta_net.kv_heads}
    layouts = [replace(each.then(names), interleaved=turns, depthwise="conv1d") for each in (Layout(), STACKED_EXPERTS)]
    blocks = read_blocks(config, mixers, mlp, norm=norm)
    prediction = PredictionLayer((replace(blocks[0], mixer=attention),), _PREDICTION)
    return stack(config, blocks, layouts=layouts, unused=["mtp.*", "*.mtp.*"], prediction=prediction)


def _delta_net(config: Hyperparameters) -> GatedDeltaNet:
    heads, key_heads = config.integer("linear_num_value_heads", 32), config.integer("linear_num_key_heads", 16)
    if heads % key_heads:
        config.reject("linear_num_key_heads", f"a divisor of the {heads} value heads")
    return GatedDeltaNet(
        *(config.integer("hidden_size"), heads, key_heads, config.integer("linear_value_head_dim", 128)),
        taps=config.integer("linear_conv_kernel_dim", 4, least=2),
        key_size=config.integer("linear_key_head_dim", 128),
        activation=config.choice("hidden_act", ACTIVATIONS, "silu"),
        epsilon=read_norm(config).epsilon,
    )
