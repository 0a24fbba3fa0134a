"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention without positions, an MLP, or experts."""

from ..decoder import Decoder, PredictionLayer, stack
from ..hyperparameters import Hyperparameters
from ..layers.block import Block
from ..layers.experts import Mixture
from ..layers.mlp import ACTIVATIONS, MLP
from ..layers.positions import NO_POSITIONS
from ..layers.recurrent import Mamba2
from ..layout import Layout
from ..standard import (
    FULL,
    LINEAR,
    by_layer_type,
    read_attention,
    read_grouped_router,
    read_mamba2,
    read_mixture,
    read_norm,
    with_older_layer_types,
)

_DEFAULTS = {
    "vocab_size": 131072,
    "hidden_size": 4096,
    "intermediate_size": 21504,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "layer_norm_epsilon": 1e-5,
    "mlp_hidden_act": "relu2",
    "n_groups": 8,
    "ssm_state_size": 128,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
}
_LETTERS = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}
_PREDICTION = {
    r"^draft\.norm": "mtp.layers.1.final_layernorm",
    r"^draft\.layers": "mtp.layers",
    "^draft": "mtp.layers.0",
}
_LAYOUT = Layout(
    {
        "embed_tokens": "embeddings",
        r"model\.norm": "model.norm_f",
        "(input|post_attention)_layernorm": "norm",
        r"mamba\.(z|x|b|c|dt)_proj": "mamba.in_proj",
        r"\.[xbc]_conv": ".conv1d",
        r"\.(mamba|self_attn|mlp)\.": ".mixer.",
    },
    depthwise="conv1d",
)


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**_DEFAULTS).with_aliases(
        rms_norm_eps="layer_norm_epsilon", hidden_act="mlp_hidden_act"
    )
    config = config.with_fallbacks(layer_types="layers_block_type")
    config.only(sliding_window=None)
    norm, attention = read_norm(config), read_attention(config, positions=NO_POSITIONS)
    blocks = {
        LINEAR: Block(norm, _mamba(config), None),
        FULL: Block(norm, attention, None),
        "mlp": Block(norm, None, _mlp(config, config.integer("intermediate_size"))),
        "moe": Block(norm, None, _mixture(config)),
    }
    stacked = _LAYOUT.then({r"experts\.\d+\.(up|down)_proj\.weight": r"experts.\1_proj"})
    layouts = [
        layout.then({r"^model\.": prefix}) for prefix in ("backbone.", "model.") for layout in (_LAYOUT, stacked)
    ]
    chosen = by_layer_type(config, with_older_layer_types(blocks), _layer_types(config))
    prediction = PredictionLayer((blocks[FULL], blocks["moe"]), _PREDICTION)
    return stack(config, chosen, layouts=layouts, unused=["mtp.*", "*.mtp.*"], prediction=prediction)


def _layer_types(config: Hyperparameters) -> list[str]:
    if isinstance(listed := config.get("layer_types"), list) and listed:
        return listed
    pattern = config.get("hybrid_override_pattern", "ME*-")
    if not isinstance(pattern, str) or not pattern or set(pattern) - _LETTERS.keys():
        config.reject("hybrid_override_pattern", f"a string of {', '.join(_LETTERS)}")
    return [_LETTERS[letter] for letter in pattern]


def _mamba(config: Hyperparameters) -> Mamba2:
    config = config.with_aliases(time_step_limit="mamba_dt_limit", mamba_d_state="ssm_state_size")
    config = config.with_fallbacks(
        mamba_n_groups="n_groups", mamba_d_conv="conv_kernel", mamba_conv_bias="use_conv_bias"
    )
    sizes = config.integer("mamba_num_heads", 128), config.integer("mamba_head_dim", 64)
    activation = config.choice("mamba_hidden_act", ACTIVATIONS, "silu")
    return read_mamba2(config, *sizes, bias=config.switch("use_bias"), activation=activation)


def _mlp(config: Hyperparameters, width: int) -> MLP:
    return MLP(
        config.integer("hidden_size"), width, config.choice("hidden_act", ACTIVATIONS), config.switch("mlp_bias")
    )


def _mixture(config: Hyperparameters) -> Mixture:
    return read_mixture(
        config,
        read_grouped_router(config),
        config.integer("moe_intermediate_size", 7688),
        shared=_mlp(config, config.integer("moe_shared_expert_intermediate_size", 7688)),
        is_gated=False,
        latent=config.integer("moe_latent_size", 0, least=0),
        latent_bias=config.switch("mlp_bias"),
    )
