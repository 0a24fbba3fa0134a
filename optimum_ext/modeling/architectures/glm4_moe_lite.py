"""GLM-4.7-Flash: DeepSeek-V3's architecture, with a list of the layers that have experts."""

from ..decoder import Decoder
from ..hyperparameters import Hyperparameters
from ..standard import by_layer_type, read_layers
from .deepseek_v3 import build_around

_DEFAULTS = {
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 47,
    "num_attention_heads": 20,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.8,
    "norm_topk_prob": True,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
}


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**_DEFAULTS)
    default = ["sparse" if layer else "dense" for layer in read_layers(config)]
    return build_around(config, by_layer_type(config, {"dense": False, "sparse": True}, default, "mlp_layer_types"))
