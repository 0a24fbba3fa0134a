"""Qwen2 and Qwen2.5: Llama with a bias on QKV, and optionally a sliding window in the later layers."""

from ..decoder import Decoder
from ..hyperparameters import Hyperparameters
from .llama import build_like_llama

_FULL, _SLIDING = "full_attention", "sliding_attention"


def build(config: Hyperparameters) -> Decoder:
    return build_like_llama(config, qkv_bias=True, windows=_windows(config), default_positions=32768)


def _windows(config: Hyperparameters) -> list[int]:
    layers = config.integer("num_hidden_layers")
    slides = config.switch("use_sliding_window") and "sliding_window" not in config.nulls
    window = config.integer("sliding_window", 4096) if slides else 0
    first = config.integer("max_window_layers", 28, least=0) if slides else layers
    kinds = config.values.get("layer_types", [_FULL if layer < first else _SLIDING for layer in range(layers)])
    allowed = (_FULL, _SLIDING) if slides else (_FULL,)
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in allowed for kind in kinds):
        config.reject("layer_types", f"a list of {layers} from {allowed}, given use_sliding_window={slides}")
    return [window if kind == _SLIDING else 0 for kind in kinds]
