"""OLMo 3: norms after each layer and over all heads of Q and K, and sliding layers that take no RoPE scaling."""

from functools import partial
from typing import Any

from ..decoder import Decoder, ReferenceAdapter, stack
from ..hyperparameters import Hyperparameters
from ..layers.norm import Norm
from ..layout import Layout
from ..rope_scaling import (
    rope_by_layer_type,
)
from ..standard import (
    FULL,
    LLAMA_SIZES,
    SLIDING,
    by_layer_type,
    norms_across_heads,
    read_blocks,
    read_layers,
    read_norm,
)

_DEFAULTS = LLAMA_SIZES | {"vocab_size": 50304, "rms_norm_eps": 1e-5, "rope_theta": 5e5, "sliding_window": 4096}
_LAYOUT = Layout({"self_attn_output_norm": "post_attention_layernorm", "mlp_output_norm": "post_feedforward_layernorm"})


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**_DEFAULTS)
    ropes = rope_by_layer_type(config.with_defaults(rope_local_base_freq=config.get("rope_theta")))
    windows = {FULL: 0, SLIDING: config.integer("sliding_window", 0, least=0)}
    kinds = {kind: norms_across_heads(ropes[kind], config.switch("attention_bias"), windows[kind]) for kind in ropes}
    attention = by_layer_type(config, kinds, [SLIDING if (layer + 1) % 4 else FULL for layer in read_layers(config)])
    norm = read_norm(config)
    blocks = read_blocks(config, attention, norm=Norm(), output_norm=norm)
    adapter = ReferenceAdapter(config=partial(_for_transformers, ropes[SLIDING].number("rope_theta")))
    return stack(config, blocks, final_norm=norm, layouts=[_LAYOUT], reference_adapter=adapter)


def _for_transformers(local_base: float, values: dict[str, Any], length: int) -> dict[str, Any]:
    """Adapt the config for transformers 5, which gives the top level's rope_theta to the full layers alone."""
    sections = {FULL: {"rope_type": "default"}, SLIDING: {"rope_type": "default", "rope_theta": local_base}}
    return values | {"rope_parameters": values.get("rope_parameters") or sections}
