"""The keywords of transformers' `from_pretrained`, translated into ours."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from transformers import GenerationConfig, PretrainedConfig

from ..artifact.names import MODEL_CONFIG_NAME
from ..artifact.source import Source
from ..configs.loading import KEYWORDS, split_keywords
from ..configs.neuron_config import NeuronConfig
from ..configs.overrides import DTYPE_KEYS, ROPE_KEYS, TOKEN_KEYS, apply_overrides
from ..configs.validated import require
from ..errors import ConfigError, UnsupportedSettingError
from ..modeling.hyperparameters import Hyperparameters
from ..modeling.registry import build_decoder
from .companions import read_model_config
from .generation_options import plain

# These tune how transformers loads or runs a model, and change no result.
_WITHOUT_EFFECT = frozenset(
    """low_cpu_mem_usage attn_implementation _attn_implementation experts_implementation use_flash_attention_2
    use_kernels use_safetensors weights_only disable_mmap max_memory offload_folder offload_buffers offload_state_dict
    resume_download tqdm_class ignore_mismatched_sizes use_cache return_dict _fast_init _from_auto _from_pipeline
    _commit_hash""".split()  # noqa: SIM905
)
_RENAMED = {"use_auth_token": "token", "tp_size": "tp_degree"}
# These are refused unless they are None or False, each with what to do instead.
_REFUSED = {
    "quantization_config": "Use quantization='int8', 'int4' or 'fp8', or load a checkpoint that is already quantized.",
    "load_in_8bit": "Use quantization='int8'.",
    "load_in_4bit": "Use quantization='int4'.",
    "gguf_file": "GGUF isn't read. Name the checkpoint that it was made from.",
    "state_dict": "Save it with transformers' save_pretrained, and name that folder.",
    "key_mapping": "Load it with transformers, save it, and name that folder.",
    "from_tf": "Convert the checkpoint to safetensors first.",
    "from_flax": "Convert the checkpoint to safetensors first.",
    "tp_plan": "Give the number of ranks as tp_degree.",
    "distributed_config": "Use tp_degree, pp_degree or ep_degree.",
    "device_mesh": "Use tp_degree, pp_degree or ep_degree.",
    "proxies": "Set the HTTPS_PROXY environment variable.",
    "output_loading_info": "Leave it out: a missing or misshapen weight is always an error.",
    "output_attentions": "The compiled graphs give only logits.",
    "output_hidden_states": "The compiled graphs give only logits.",
}
_AUTOMATIC_PLACEMENTS = ("auto", "balanced", "balanced_low_0", "sequential")


def pop_generation_values(keywords: dict[str, Any]) -> tuple[GenerationConfig | None, dict[str, Any]]:
    """Take out of `keywords` the model's `generation_config`, and single values for it such as `temperature`."""
    config = keywords.pop("generation_config", None)
    if not isinstance(config, GenerationConfig | None):
        raise ConfigError(f"generation_config must be a GenerationConfig, not a {type(config).__name__}.")
    names = keywords.keys() & vars(GenerationConfig()).keys() - {*KEYWORDS, *TOKEN_KEYS, *_REFUSED}
    return config, {name: keywords.pop(name) for name in names}


def translate_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Replace transformers' keywords with ours. Any other keyword stays as it is."""
    _check_supported(keywords)
    translated = {name: value for name, value in keywords.items() if name not in {*_WITHOUT_EFFECT, *_REFUSED}}
    if translated.pop("force_download", False):
        warnings.warn(
            "force_download has no effect: files that have changed on the Hub are always fetched. To fetch the others "
            "again, use `hf download --force-download`.",
            stacklevel=2,
        )
    implied = {"device_map": _placement(translated.pop("device_map", None))}
    implied |= {name: {ours: translated.pop(name, None)} for name, ours in _RENAMED.items()}
    for keyword, settings in implied.items():
        for name, value in settings.items():
            if value is not None:
                require(translated.get(name) in (None, value), f"{keyword} and {name} disagree. Give one of them.")
                translated[name] = value
    return translated


def _check_supported(values: Mapping[str, Any]) -> None:
    for name, advice in _REFUSED.items():
        if (value := values.get(name)) is not None and value is not False:
            raise UnsupportedSettingError(f"from_pretrained doesn't support {name}. {advice}")


def _placement(device_map: Any) -> dict[str, Any]:
    """The settings that put the model where `device_map` asks."""
    if device_map is None or device_map in _AUTOMATIC_PLACEMENTS:
        return {}
    places = device_map.values() if isinstance(device_map, Mapping) else [device_map]
    try:
        (device,) = {torch.device("cuda", place) if isinstance(place, int) else torch.device(place) for place in places}
    except (RuntimeError, TypeError, ValueError) as cause:
        raise UnsupportedSettingError(
            f"device_map={device_map!r:.80} must be 'auto' or name one device. To spread the model over several, use "
            "tp_degree or pp_degree."
        ) from cause
    return {"target": device.type, "device_ids": [device.index] if device.type == "cuda" and device.index else None}


def with_config_changes(model: Any, base: NeuronConfig | None, config: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """Turn a changed `config`, and keywords that name its attributes such as `pad_token_id`, into config_overrides."""
    unknown = keywords.keys() - {*KEYWORDS, "variant"} - getattr(type(base), "model_fields", {}).keys()
    if config is None and not unknown:
        return keywords
    ours = {name: value for name, value in keywords.items() if name not in {*unknown, "variant"}}
    options, settings = split_keywords(ours)
    revision = settings.get("checkpoint_revision") or getattr(base, "checkpoint_revision", None)
    unchanged = options.model_copy(update={"config_overrides": None})
    source = Source(model, unchanged, checkpoint=(settings.get("checkpoint_id"), revision))
    stored = read_model_config(source)
    changes = {} if config is None else _differences(config, stored)
    attributes = unknown & {*vars(stored), *stored.attribute_map, *ROPE_KEYS, *TOKEN_KEYS}
    changes |= {stored.attribute_map.get(name, name): plain(keywords[name]) for name in attributes}
    overrides = _that_matter(changes, source) | (options.config_overrides or {})
    remaining = {name: value for name, value in keywords.items() if name not in attributes}
    return remaining | {"config_overrides": overrides or None}


def _differences(config: Any, stored: PretrainedConfig) -> dict[str, Any]:
    if not isinstance(config, PretrainedConfig):
        raise ConfigError(f"config must be a transformers config, as AutoConfig gives, not a {type(config).__name__}.")
    before = stored.to_dict()
    changes = {name: value for name, value in config.to_dict().items() if value != before.get(name)}
    _check_supported(changes)
    return changes


def _that_matter(changes: dict[str, Any], source: Source) -> dict[str, Any]:
    """Without the changes that the architecture doesn't read, such as a dropout rate."""
    changes = {name: value for name, value in changes.items() if name not in DTYPE_KEYS}
    hyperparameters = Hyperparameters(apply_overrides(source.json(MODEL_CONFIG_NAME), changes))
    build_decoder(hyperparameters)
    return {name: value for name, value in changes.items() if name in {*hyperparameters.keys_read, *TOKEN_KEYS}}
