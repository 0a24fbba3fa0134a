"""The keywords of transformers' `from_pretrained`, translated into ours."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from transformers import GenerationConfig

from ..configs.loading import KEYWORDS
from ..configs.overrides import TOKEN_KEYS
from ..configs.validated import require
from ..errors import ConfigError, UnsupportedSettingError

# These tune how transformers loads or runs a model, and change no result.
_WITHOUT_EFFECT = frozenset(
    """low_cpu_mem_usage attn_implementation _attn_implementation experts_implementation use_flash_attention_2
    use_kernels use_safetensors weights_only disable_mmap max_memory offload_folder offload_buffers offload_state_dict
    resume_download tqdm_class ignore_mismatched_sizes use_cache return_dict _fast_init _from_auto _from_pipeline
    _commit_hash code_revision adapter_name""".split()  # noqa: SIM905
)
_RENAMED = {"use_auth_token": "token", "tp_size": "tp_degree"}
# These are refused unless they are None, False or empty, each with what to do instead.
_REFUSED = {
    "quantization_config": "Use quantization='int8', 'int4' or 'fp8', or load a checkpoint that is already quantized.",
    "load_in_8bit": "Use quantization='int8'.",
    "load_in_4bit": "Use quantization='int4'.",
    "gguf_file": "GGUF isn't read. Name the checkpoint that it was made from.",
    "state_dict": "Save it with transformers' save_pretrained, and name that folder.",
    "key_mapping": "Load it with transformers, save it, and name that folder.",
    "adapter_kwargs": "Give the adapter's revision, subfolder and token as keywords.",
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
    check_supported(keywords)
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


def check_supported(values: Mapping[str, Any]) -> None:
    """Refuse any of transformers' keywords that asks for what isn't implemented."""
    for name, advice in _REFUSED.items():
        if (value := values.get(name)) is not None and value is not False and value != {}:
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
