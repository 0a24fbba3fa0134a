"""The keywords of transformers' `from_pretrained`, translated into a plan."""

import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig, PretrainedConfig

from ..artifact.source import Source
from ..backends.registry import BACKENDS
from ..checkpoint.adapter.model_config import ADAPTED_KEYS
from ..checkpoint.names import MODEL_CONFIG_NAME
from ..configs.loading import ALIASES, KEYWORDS, LoadOptions, split_keywords
from ..configs.neuron_config import NeuronConfig
from ..configs.overrides import DTYPE_KEYS, ROPE_KEYS, TOKEN_KEYS, apply_overrides
from ..configs.precision import dtype_name
from ..configs.validated import require
from ..distributed.launch import reporting_to_rank_0
from ..errors import CheckpointError, ConfigError, UnsupportedSettingError
from ..modeling.hyperparameters import Hyperparameters
from ..modeling.registry import build_decoder
from ..plan.plan import Plan
from ..plan.ranks import warn_if_alone
from ..plan.resolve import make_plan
from ..plan.task import choose_task
from ..runner.assets import plain, read_model_config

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
    "output_attentions": "The compiled graphs give only their last outputs.",
    "output_hidden_states": "The compiled graphs give only their last outputs.",
}
_AUTOMATIC_PLACEMENTS = ("auto", "balanced", "balanced_low_0", "sequential")
_IN_SEVERAL_PLACES = (*ROPE_KEYS, *TOKEN_KEYS)  # so one that agrees with config.json may still change something


def plan_from_keywords(
    model: str | os.PathLike[str],
    base: NeuronConfig | None,
    config: Any,
    keywords: dict[str, Any],
    tasks: Sequence[str] = (),
    only_config: bool = False,
) -> Plan:
    """The plan for `from_pretrained`'s model, `neuron_config`, `config` and other keywords."""
    with reporting_to_rank_0():
        keywords = _with_config_changes(model, base, config, _translate(keywords), tasks)
        plan = make_plan(model, keywords, base, only_config=only_config, tasks=tasks)
        warn_if_alone(plan.config)
    return plan


def torch_device(place: str | int | torch.device) -> torch.device:
    """A device as transformers and torch take it, where a bare number is a GPU's."""
    return torch.device("cuda", place) if isinstance(place, int) else torch.device(place)


def device_settings(device: torch.device) -> dict[str, Any]:
    """The settings that put a model on a torch device. Its type is also the name of our target."""
    has_ids = any(device.type in backend.targets and not backend.uses_host_memory for backend in BACKENDS)
    return {"target": device.type} | ({"device_ids": [device.index]} if has_ids and device.index else {})


def pop_generation_values(keywords: dict[str, Any]) -> tuple[GenerationConfig | None, dict[str, Any]]:
    """Take out of `keywords` the model's `generation_config`, and single values for it such as `temperature`."""
    config = keywords.pop("generation_config", None)
    if not isinstance(config, GenerationConfig | None):
        raise ConfigError(f"generation_config must be a GenerationConfig, not a {type(config).__name__}.")
    names = keywords.keys() & vars(GenerationConfig()).keys() - {*KEYWORDS, *TOKEN_KEYS, *_REFUSED}
    return config, {name: keywords.pop(name) for name in names}


def _translate(keywords: Mapping[str, Any]) -> dict[str, Any]:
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
        (device,) = set(map(torch_device, places))
    except (RuntimeError, TypeError, ValueError) as cause:
        raise UnsupportedSettingError(
            f"device_map={device_map!r:.80} must be 'auto' or name one device. To spread the model over several, use "
            "tp_degree or pp_degree."
        ) from cause
    return device_settings(device)


def _with_config_changes(
    model: Any, base: NeuronConfig | None, config: Any, keywords: dict[str, Any], tasks: Sequence[str]
) -> dict[str, Any]:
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
    before = stored.to_dict()
    given = {} if config is None else _read_config(config, options).to_dict()
    changes = {name: value for name, value in given.items() if value != before.get(name)}
    _check_supported(changes)

    attributes = unknown & {*vars(stored), *stored.attribute_map, "num_labels", *_IN_SEVERAL_PLACES}
    changes |= {stored.attribute_map.get(name, name): plain(keywords[name]) for name in attributes}
    if changes.get("num_labels") == getattr(stored, "num_labels", None):
        changes.pop("num_labels", None)
    changes = {
        name: value for name, value in changes.items() if value != before.get(name) or name in _IN_SEVERAL_PLACES
    }
    task = choose_task(source, settings.get("task") or getattr(base, "task", None), tasks)
    overrides = _drop_unread(_drop_restated(changes, source), source, task) | (options.config_overrides or {})
    remaining = {name: value for name, value in keywords.items() if name not in attributes}

    is_dtype_set = settings.get("torch_dtype") or "torch_dtype" in getattr(base, "model_fields_set", ())
    if not is_dtype_set and (dtype := _dtype_in(given)) not in (None, _dtype_in(source.json(MODEL_CONFIG_NAME))):
        remaining = {name: value for name, value in remaining.items() if ALIASES.get(name) != "torch_dtype"}
        remaining["torch_dtype"] = dtype
    return remaining | {"config_overrides": overrides or None}


def _read_config(config: Any, options: LoadOptions) -> PretrainedConfig:
    if isinstance(config, PretrainedConfig):
        return config
    if not isinstance(config, str | os.PathLike):
        raise ConfigError(f"config must be a transformers config or the path of one, not a {type(config).__name__}.")
    hub = {"revision", "subfolder", "token", "cache_dir", "local_files_only", "trust_remote_code"}
    try:
        return AutoConfig.from_pretrained(config, **options.model_dump(include=hub, exclude_none=True))
    except Exception as cause:  # transformers rejects a config with any kind of error
        raise ConfigError(f"config={os.fspath(config)!r} can't be read as a transformers config: {cause}") from cause


def _dtype_in(values: dict[str, Any]) -> str | None:
    return next((dtype_name(values[key]) for key in DTYPE_KEYS if values.get(key)), None)


def _drop_restated(changes: dict[str, Any], source: Source) -> dict[str, Any]:
    """Drop the changes that only restate the model as it was before an adapter or an export changed it.

    As in transformers and PEFT, a given config describes the base, and the adapter is applied to that.
    """
    if source.manifest and changes.get("tie_word_embeddings"):  # transformers 5 doesn't tie a head that is stored
        changes = {name: value for name, value in changes.items() if name != "tie_word_embeddings"}
    if not (names := sorted(changes.keys() & ADAPTED_KEYS)):
        return changes
    advice = "To change the merged model, use config_overrides."
    try:
        base = source.adapter_base()
    except CheckpointError as cause:
        raise ConfigError(
            f"{names[0]} differs from that of {source.label}, whose adapter's base can't be read to tell whether it "
            f"is a change: {cause} Leave it out. {advice}"
        ) from cause
    if base is None:  # a pushed artifact doesn't record a local adapter, which may have added layers
        require(
            source.manifest is None or "num_hidden_layers" not in names,
            f"num_hidden_layers differs from that of the artifact {source.label}. Leave it out, or change it with "
            "config_overrides.",
        )
        return changes
    before, merged = read_model_config(base).to_dict(), read_model_config(source).to_dict()
    adapted = [name for name in names if before.get(name) != merged.get(name)]
    for name in adapted:
        require(
            changes[name] == before.get(name),
            f"{name}={changes[name]!r} is given, but the adapter of {source.label} changes it from "
            f"{before.get(name)!r} to {merged.get(name)!r}. {advice}",
        )
    return {name: value for name, value in changes.items() if name not in adapted}


def _drop_unread(changes: dict[str, Any], source: Source, task: str) -> dict[str, Any]:
    """Drop the changes that the architecture doesn't read, such as a dropout rate."""
    changes = {name: value for name, value in changes.items() if name not in DTYPE_KEYS}
    hyperparameters = Hyperparameters(apply_overrides(source.json(MODEL_CONFIG_NAME), changes))
    build_decoder(hyperparameters, task)
    return {name: value for name, value in changes.items() if name in {*hyperparameters.keys_read, *TOKEN_KEYS}}
