"""GPT-2: learned positions, LayerNorm, an MLP with no gate, and matrices stored with their input first."""

from functools import partial
from typing import Any

from ..decoder import Decoder, ReferenceAdapter, stack
from ..hyperparameters import Hyperparameters
from ..layers.mlp import ACTIVATIONS, MLP
from ..layers.norm import LayerNorm
from ..layers.positions import NO_POSITIONS, QueryGain
from ..layout import Layout
from ..standard import read_attention, read_blocks, read_layers

_KEYS = {
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "max_position_embeddings": "n_positions",
}
_DEFAULTS = {
    "vocab_size": 50257,
    "n_embd": 768,
    "n_head": 12,
    "n_layer": 12,
    "n_positions": 1024,
    "tie_word_embeddings": True,
}
_MASKS = ("*.attn.bias", "*.attn.masked_bias")
_CROSS_ATTENTION = ("*.crossattention.*", "*.ln_cross_attn.*")  # which only an encoder's output would reach
_BARE = Layout(
    {
        r"model\.embed_tokens": "wte",
        r"model\.embed_positions": "wpe",
        r"model\.norm": "ln_f",
        r"model\.layers": "h",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
        r"self_attn\.[qkv]_proj": "attn.c_attn",
        r"self_attn\.o_proj": "attn.c_proj",
        "up_proj": "c_fc",
        "down_proj": "c_proj",
    },
    transposed=r"\.c_(attn|proj|fc)\.",
)


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**_DEFAULTS).with_fallbacks(**_KEYS)
    config = config.with_values(num_key_value_heads=None, head_dim=None)
    scale = None if config.switch("scale_attn_weights", True) else 1.0
    by_depth = config.switch("scale_attn_by_inverse_layer_idx")  # as a gain, so that the layers share a graph
    gains = [QueryGain(1 / (layer + 1)) if by_depth else NO_POSITIONS for layer in read_layers(config)]
    attention = [read_attention(config, bias=True, scale=scale, positions=gain) for gain in gains]
    hidden, activation = config.integer("hidden_size"), config.choice("activation_function", ACTIVATIONS, "gelu_new")
    mlp = MLP(hidden, config.integer("n_inner", 4 * hidden), activation, bias=True)
    return stack(
        config,
        read_blocks(config, attention, mlp, norm=LayerNorm(hidden, config.number("layer_norm_epsilon", 1e-5))),
        learned_positions=True,
        layouts=[_BARE.then({"^(?!lm_head)": "transformer."}), _BARE],
        unused=[*_MASKS, *_CROSS_ATTENTION],
        reference_adapter=ReferenceAdapter(config=partial(_for_transformers, bool(by_depth or scale))),
    )


def _for_transformers(scales_scores: bool, values: dict[str, Any], length: int) -> dict[str, Any]:
    """Adapt the config for transformers, whose SDPA in version 4 ignores the options that scale the scores."""
    return values | {"add_cross_attention": False} | ({"attn_implementation": "eager"} if scales_scores else {})
