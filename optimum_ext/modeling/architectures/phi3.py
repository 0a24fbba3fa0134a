"""Phi-3 and Phi-4: Llama with fused projections in the checkpoint, often with LongRoPE and a partial rotation."""

from ..decoder import Decoder, stack
from ..hyperparameters import Hyperparameters
from ..layout import Layout
from ..rope_scaling import rope_section, with_rope_section
from ..standard import read_attention, read_blocks

_LAYOUT = Layout({r"\.[qkv]_proj": ".qkv_proj", r"\.(gate|up)_proj": ".gate_up_proj"})


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(max_position_embeddings=4096, rms_norm_eps=1e-5)
    section = rope_section(config)
    if section.get("rope_type", section.get("type")) in ("su", "yarn"):  # LongRoPE's names in the first releases
        config = with_rope_section(config, section | {"rope_type": "longrope"})
    if "original_max_position_embeddings" not in section:
        config = config.with_defaults(original_max_position_embeddings=4096)
    attention = read_attention(config, window=config.integer("sliding_window", 0, least=0))
    return stack(config, read_blocks(config, attention), layouts=[_LAYOUT])
