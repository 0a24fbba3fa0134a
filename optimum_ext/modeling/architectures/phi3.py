"""Phi-3 and Phi-4: Llama with fused projections in the checkpoint, often with LongRoPE and a partial rotation."""

from ..decoder import Decoder, stack
from ..hyperparameters import Hyperparameters
from ..layout import Layout
from ..rope_scaling import ORIGINAL, rope_section, rope_type, with_rope_section
from ..standard import LLAMA_SIZES, read_attention, read_blocks

_DEFAULTS = LLAMA_SIZES | {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    ORIGINAL: 4096,  # even this default overrules the one among the RoPE options
    "rms_norm_eps": 1e-5,
}
_LAYOUT = Layout({r"\.[qkv]_proj": ".qkv_proj", r"\.(gate|up)_proj": ".gate_up_proj"})


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**_DEFAULTS)
    if rope_type(section := rope_section(config)) in ("su", "yarn"):  # LongRoPE's names in the first releases
        config = with_rope_section(config, section | {"rope_type": "longrope"})
    attention = read_attention(config, window=config.integer("sliding_window", 0, least=0))
    return stack(config, read_blocks(config, attention), layouts=[_LAYOUT])
