"""GPT-2: learned positions, LayerNorm, an MLP with no gate, and matrices stored with their input first."""

from typing import Any

from ..counterpart import Counterpart
from ..decoder import Decoder, stack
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
    config = config.with_aliases(**_KEYS).with_defaults(tie_word_embeddings=True)
    config = config.with_values(num_key_value_heads=None, head_dim=None)
    config.only(add_cross_attention=False)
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
        unused=["*.attn.bias", "*.attn.masked_bias"],  # causal masks
        counterpart=Counterpart(config=_with_own_attention) if by_depth or scale else Counterpart(),
    )


def _with_own_attention(values: dict[str, Any], length: int) -> dict[str, Any]:
    """In transformers 4, SDPA passes over the options that scale the scores."""
    return values | {"attn_implementation": "eager"}
