"""PEFT adapters: whether one can be merged into its base, and whether that takes PEFT."""

import dataclasses
import importlib.util
import warnings
import weakref
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor

from ..._files import parse_json
from ...errors import CheckpointError, UnsupportedArchitectureError
from ..location import Location
from ..names import ADAPTER_CONFIG_NAME, ADAPTER_FILES, TOWERS
from ..tensors import SourceTensors, TensorFiles
from .changes import Options, read_changes
from .lora import MergedLora
from .merged import MergedByPeft, MergedTensors, warn_of_unknown
from .model_config import bias_switches, embedding_overrides, replicated_layers

__all__ = ["Adapter", "MergedTensors", "only_merged"]

_UNMERGEABLE_TYPES = {
    **dict.fromkeys(("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "P_TUNING", "CPT"), "adds embeddings to each prompt"),
    **dict.fromkeys(("PREFIX_TUNING", "CARTRIDGE", "ADAPTION_PROMPT"), "adds keys and values to attention"),
    **dict.fromkeys(("POLY", "XLORA"), "mixes several adapters anew for each input"),
}
_UNMERGEABLE_OPTIONS = {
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
_ONLY_MERGED = ("use_dora", "lora_bias", "layer_replication", "trainable_token_indices")
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")


class Adapter:
    """An adapter's folder. LoRA is merged here, a tensor at a time, and any other kind by PEFT."""

    def __init__(self, location: Location) -> None:
        self.label = location.label
        subject = f"{ADAPTER_CONFIG_NAME} of {self.label}"
        self.options = parse_json((location.folder / ADAPTER_CONFIG_NAME).read_bytes(), subject, CheckpointError)
        _refuse_unmergeable(self.options, subject)
        self._reason_for_peft = _reason_for_peft(self.options, subject)
        if (path := location.fetch_first(ADAPTER_FILES)) is None:
            raise CheckpointError(f"The adapter {self.label} has neither {' nor '.join(ADAPTER_FILES)}.")
        self._folder, self._files = location.folder, TensorFiles([path], self.label, CheckpointError)
        self._changes = [] if self._reason_for_peft else read_changes(self._files, self.options)
        self._merged: weakref.ref[MergedByPeft] | None = None  # a whole model, so it lasts only while it is in use

    def config_changes(self, base_config: Mapping[str, Any]) -> dict[str, Any]:
        """What the merged model's config.json has in place of its base's."""
        biases = dict.fromkeys(bias_switches(self._changes, base_config), True)
        layers = replicated_layers(self.options, base_config, self.label)
        return embedding_overrides(self._files.headers) | biases | layers

    def low_rank_changes(self) -> dict[str, tuple[Tensor, Tensor, float]]:
        """For use without merging: each changed matrix's A[rank, inputs], B[outputs, rank] and scale, by its name."""
        subject = f"{ADAPTER_CONFIG_NAME} of {self.label}"
        stated = (_stated(self.options, name, subject) for name in _ONLY_MERGED if self.options.get(name))
        if reason := self._reason_for_peft or next(stated, None):
            raise only_merged(reason)
        changes = [each for each in self._changes if not any(fnmatchcase(each.target, tower) for tower in TOWERS)]
        if towers := len(self._changes) - len(changes):
            warnings.warn(f"Passing over {towers} changes of {self.label} to a vision or audio tower.", stacklevel=2)
        factors = {}
        for change in changes:
            if change.pieces.keys() != {"lora_A", "lora_B"}:
                raise only_merged(f"The adapter {self.label} holds {min(change.pieces.values())}")
            a, b = (self._files.read(change.pieces[kind]) for kind in ("lora_A", "lora_B"))
            factors[change.target] = a.clone(), b.clone(), change.scale
        return factors

    def merge(self, base: SourceTensors, base_config: Mapping[str, Any]) -> MergedTensors:
        if self._reason_for_peft is None:
            return MergedLora(base, base_config, self._files, self.options, self._changes)
        merged = self._merged() if self._merged else None
        if merged is None:
            merged = MergedByPeft(base, base_config, self._files, self.options, self._folder, self._reason_for_peft)
            self._merged = weakref.ref(merged)
        return merged


def only_merged(reason: str) -> UnsupportedArchitectureError:
    return UnsupportedArchitectureError(
        f"{reason}. Such an adapter can only be merged, so load it as the model itself, as in "
        "from_pretrained(ADAPTER) or -m ADAPTER."
    )


def _refuse_unmergeable(options: Options, subject: str) -> None:
    effects = {name: effect for name, effect in _UNMERGEABLE_OPTIONS.items() if options.get(name)}
    if effect := _UNMERGEABLE_TYPES.get(str(options.get("peft_type"))):
        effects = {"peft_type": effect}
    for name, effect in effects.items():
        raise UnsupportedArchitectureError(
            f"{_stated(options, name, subject)}, which {effect}. That is no change of weights, so it can't be "
            "merged. Run this adapter with PEFT."
        )


def _reason_for_peft(options: Options, subject: str) -> str | None:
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


def _options_of_installed_peft() -> set[str]:
    if importlib.util.find_spec("peft") is None:
        return set()
    from peft import LoraConfig  # late, as it takes seconds

    return {field.name for field in dataclasses.fields(LoraConfig)}


def _stated(options: Options, name: str, subject: str) -> str:
    return f"{subject} has {name}={options.get(name)!r:.200}"
