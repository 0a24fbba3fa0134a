"""The language model of a multimodal checkpoint, whose config is under `text_config`, with its towers beside it."""

from collections.abc import Container
from typing import Any

from ..configs.overrides import TEXT_CONFIG
from ..errors import UnsupportedArchitectureError
from .hyperparameters import Hyperparameters

_SECTIONS = (TEXT_CONFIG, "llm_config")  # the second is InternVL's
# What transformers takes where text_config names no model_type. Otherwise that is the wrapper's, with "_text".
_TEXT_TYPES = {"kimi_k25": "deepseek_v3", "mistral3": "mistral", "lfm2_vl": "lfm2"}
_TEXT_TYPES |= dict.fromkeys(("idefics3", "smolvlm", "llava", "llava_next"), "llama")
_TIED_BY_DEFAULT = ("gemma3", "gemma4", "gemma4_unified", "kimi_k25", "lfm2_vl", "mistral3")
_PASSED_OVER = {"gemma3": {"final_logit_softcapping": None}}  # by transformers' wrapper, which has the head
# Wrappers that change what their language model computes on text alone.
_NOT_CAUSAL = {"paligemma": "attends both ways within the prompt"}


def is_multimodal(config: Hyperparameters) -> bool:
    return bool({*_SECTIONS, "vision_config"} & config.as_dict().keys())


def language_config(config: Hyperparameters, families: Container[str]) -> Hyperparameters:
    """The config of a multimodal model's language model. Any other config, or one of `families`, is returned."""
    outer, values = config.get("model_type"), config.as_dict()
    if not isinstance(outer, str) or outer in families or not is_multimodal(config):
        return config
    if outer in _NOT_CAUSAL:
        raise UnsupportedArchitectureError(f"model_type={outer!r} isn't supported, since it {_NOT_CAUSAL[outer]}.")
    # Qwen2-VL was first published with its language model's options at the top.
    inner: dict[str, Any] = next(
        (values[key] for key in _SECTIONS if config.section(key)), values | {"model_type": None}
    )
    model_type = inner.get("model_type") or _TEXT_TYPES.get(outer, f"{outer}_text")
    # If this ties two tensors that a checkpoint has both of, and they differ, loading unties them.
    ties = outer in _TIED_BY_DEFAULT and inner.get("tie_word_embeddings") is not False
    tie = {"tie_word_embeddings": True} if config.switch("tie_word_embeddings", ties) else {}
    return config.replaced_by(inner | {"model_type": model_type} | tie | _PASSED_OVER.get(outer, {}))
