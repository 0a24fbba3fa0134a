"""What adapter_config.json's options mean for merging: whether it can be done, and whether it takes PEFT."""

import dataclasses
import importlib.util
import warnings
from collections.abc import Mapping
from typing import Any

from ...errors import UnsupportedArchitectureError

Options = Mapping[str, Any]

_TYPES_THAT_ARE_NO_WEIGHTS = {
    **dict.fromkeys(("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "CPT"), "adds embeddings to each prompt"),
    **dict.fromkeys(("PREFIX_TUNING", "CARTRIDGE", "ADAPTION_PROMPT"), "adds keys and values to attention"),
    **dict.fromkeys(("POLY", "XLORA"), "mixes several adapters anew for each input"),
}
_OPTIONS_THAT_ARE_NO_WEIGHTS = {
    "alora_invocation_tokens": "applies the adapter only from those tokens on",
    "arrow_config": "mixes several adapters anew for each input",
}
# What we implement, or what says only how the adapter was trained or which tensors it has.
_LORA_OPTIONS = {
    *("peft_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "rank_pattern", "alpha_pattern"),
    *("use_rslora", "use_dora", "lora_bias", "bias", "fan_in_fan_out", "init_lora_weights", "ensure_weight_tying"),
    *("target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern"),
    *("target_parameters", "trainable_token_indices", "layer_replication"),
    *("task_type", "auto_mapping", "inference_mode", "lora_dropout", "peft_version", "runtime_config"),
    *("megatron_core", "megatron_config", "qalora_group_size", "unsloth_fixed"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
# PEFT's other options in 0.22, which select variants of LoRA. They take PEFT even where it isn't installed.
_LORA_VARIANTS = {"use_qalora", "use_bdlora", "velora_config", "monteclora_config", "kasa_config"}
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")


def refuse_unmergeable(options: Options, subject: str) -> None:
    effects = {name: effect for name, effect in _OPTIONS_THAT_ARE_NO_WEIGHTS.items() if options.get(name)}
    if effect := _TYPES_THAT_ARE_NO_WEIGHTS.get(str(options.get("peft_type"))):
        effects = {"peft_type": effect}
    for name, effect in effects.items():
        raise UnsupportedArchitectureError(
            f"{_stated(options, name, subject)}, which {effect}. That is no change of weights, so it can't be "
            "merged. Run this adapter with PEFT."
        )


def reason_for_peft(options: Options, subject: str) -> str | None:
    """A clause that names the option for which PEFT must do the merge, or None if we do it.

    An option that neither we nor the installed PEFT know is passed over with a warning, as PEFT does.
    """
    if options.get("peft_type") != "LORA":
        return _stated(options, "peft_type", subject)
    if options.get("init_lora_weights") not in _INITS_THAT_KEEP_THE_BASE:
        return _stated(options, "init_lora_weights", subject)
    if unknown := sorted(name for name, value in options.items() if value and name not in _LORA_OPTIONS):
        if variants := (_LORA_VARIANTS | _options_of_installed_peft()).intersection(unknown):
            return _stated(options, min(variants), subject)
        warn_of_unknown(unknown, subject)
    return None


def warn_of_unknown(names: list[str], subject: str) -> None:
    warnings.warn(
        f"{subject} has unknown options, which are passed over as PEFT does: {', '.join(names):.200}. "
        "If a newer PEFT saved the adapter, install that version.",
        stacklevel=2,
    )


def _options_of_installed_peft() -> set[str]:
    if importlib.util.find_spec("peft") is None:
        return set()
    from peft import LoraConfig  # late, as it takes seconds

    return {field.name for field in dataclasses.fields(LoraConfig)}


def _stated(options: Options, name: str, subject: str) -> str:
    return f"{subject} has {name}={options.get(name)!r:.200}"
