"""A PEFT LoRA adapter, merged into its base a tensor at a time."""

import math
import re
from dataclasses import replace
from typing import Any

from torch import Tensor

from .._files import parse_json
from ..errors import CheckpointError, OptimumExtError, UnsupportedArchitectureError
from .adapter_targets import by_pattern, find_disagreement, find_untouched
from .location import Location
from .names import ADAPTER_CONFIG_NAME, ADAPTER_FILES
from .tensors import TensorFiles, Tensors

# What is implemented, or says only how the adapter was trained or which tensors it has. Any other must be unset.
_KNOWN_OPTIONS = {
    *("peft_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "rank_pattern", "alpha_pattern"),
    *("use_rslora", "use_dora", "lora_bias", "bias", "fan_in_fan_out", "init_lora_weights", "ensure_weight_tying"),
    *("target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern"),
    *("task_type", "auto_mapping", "inference_mode", "lora_dropout", "peft_version", "runtime_config"),
    *("megatron_core", "qalora_group_size", "eva_config", "unsloth_fixed"),
}
_STARTS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")
_PIECE = re.compile(r"(.+)\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.weight)?(\.bias)?")
_TABLE = re.compile(r"(.*\.)?(embed_tokens|wte)\.weight")
_HEAD = "lm_head.weight"


class Adapter:
    def __init__(self, location: Location) -> None:
        self.label = location.label
        self._subject = f"{ADAPTER_CONFIG_NAME} of {self.label}"
        data = (location.folder / ADAPTER_CONFIG_NAME).read_bytes()
        self.options = parse_json(data, self._subject, CheckpointError)
        self._refuse_unsupported()
        if (path := location.fetch_first(ADAPTER_FILES)) is None:
            raise CheckpointError(f"The adapter {self.label} has neither {' nor '.join(ADAPTER_FILES)}.")
        self.files = TensorFiles([path], self.label, CheckpointError)
        # For each tensor of the base that changes: the adapter's own name for each piece of the change.
        self.changes: dict[str, dict[str, str]] = {}
        for name in self.files.headers:
            if ".original_module." in name:  # the untrained twin of one of the modules_to_save
                continue
            plain = re.sub(r"^base_model\.model\.|(?<=\.)(base_layer|modules_to_save)\.", "", name)
            piece = _PIECE.fullmatch(plain)
            target, kind = (piece[1] + (piece[3] or ".weight"), piece[2]) if piece else (plain, "whole")
            self.changes.setdefault(target, {})[kind] = name
        self._check_against_config()

    def config_changes(self) -> dict[str, Any]:
        """An adapter trains a tied embedding and head apart, and may have added tokens to them."""
        ends = [pieces for name, pieces in self.changes.items() if name == _HEAD or _TABLE.fullmatch(name)]
        sizes = [self.files.headers[pieces["whole"]].shape[0] for pieces in ends if "whole" in pieces]
        return ({"tie_word_embeddings": False} if ends else {}) | ({"vocab_size": sizes[0]} if sizes else {})

    def scale(self, target: str, rank: int) -> float:
        alpha, module = self.options.get("lora_alpha", 8), target.rpartition(".")[0]
        try:
            alpha = by_pattern(self.options, "alpha_pattern", module, alpha)
            return float(alpha) / (math.sqrt(rank) if self.options.get("use_rslora") else rank)
        except (AttributeError, TypeError, ValueError, re.error) as cause:
            raise CheckpointError(f"{self._subject} has a bad lora_alpha or alpha_pattern: {cause}.") from cause

    def _check_against_config(self) -> None:
        shapes = {
            target: {kind: self.files.headers[name].shape for kind, name in pieces.items()}
            for target, pieces in self.changes.items()
        }
        try:
            problem = find_disagreement(self.options, shapes)
        except (AttributeError, TypeError, re.error) as cause:
            raise CheckpointError(f"{self._subject} has a bad list or pattern of modules: {cause}.") from cause
        if problem:
            raise CheckpointError(f"The adapter {self.label} doesn't agree with its {ADAPTER_CONFIG_NAME}: {problem}.")

    def _refuse_unsupported(self) -> None:
        options = self.options
        refused = [name for name, value in options.items() if value and name not in _KNOWN_OPTIONS]
        if options.get("init_lora_weights") not in _STARTS_THAT_KEEP_THE_BASE:
            refused.insert(0, "init_lora_weights")
        if options.get("peft_type") != "LORA":
            refused.insert(0, "peft_type")
        if refused:
            raise UnsupportedArchitectureError(
                f"{self._subject} has {refused[0]}={options.get(refused[0])!r:.200}, which isn't supported. "
                "Merge the adapter with PEFT's merge_and_unload, and use the result."
            )


class MergedTensors:
    """The base's tensors, with those that the adapter changes in float32."""

    def __init__(self, base: Tensors, adapter: Adapter) -> None:
        self.label = f"{adapter.label} on {base.label}"
        self.error: type[OptimumExtError] = CheckpointError
        self.headers = dict(base.headers)
        self._base, self._adapter = base, adapter
        self._sources = {name: name for name in base.headers}
        if adapter.config_changes() and (table := next(filter(_TABLE.fullmatch, base.headers), None)):
            self.headers.setdefault(_HEAD, base.headers[table])
            self._sources.setdefault(_HEAD, table)
        self._targets: dict[str, str] = {}
        for target, pieces in adapter.changes.items():
            # Either may have been saved without the class that adds the head, and so without a first part.
            spellings = (target, target.partition(".")[2], f"model.{target}", f"transformer.{target}")
            if not (name := next((name for name in spellings if name in self.headers), None)):
                raise CheckpointError(
                    f"The adapter {adapter.label} holds {min(pieces.values())}, but {base.label} has no {target}."
                )
            self._targets[name] = target
            if "whole" in pieces:
                self.headers[name] = replace(self.headers[name], shape=adapter.files.headers[pieces["whole"]].shape)
        low_rank = [name for name, target in self._targets.items() if "lora_A" in adapter.changes[target]]
        if module := find_untouched(adapter.options, low_rank, sorted(self.headers.keys() - self._targets.keys())):
            raise CheckpointError(
                f"The adapter {adapter.label} holds nothing for {module}, which its target_modules name. "
                "It is incomplete, or was trained on another base."
            )

    def read(self, name: str) -> Tensor:
        if (target := self._targets.get(name)) is None:
            return self._base.read(self._sources[name])
        pieces = {kind: self._adapter.files.read(own).float() for kind, own in self._adapter.changes[target].items()}
        start = pieces.pop("whole") if "whole" in pieces else self._base.read(self._sources[name]).float()
        try:
            return self._merge(target, start, pieces) if pieces else start
        except (KeyError, RuntimeError, IndexError, ZeroDivisionError) as cause:
            held = ", ".join(f"{kind} {list(piece.shape)}" for kind, piece in pieces.items())
            raise CheckpointError(
                f"The adapter {self._adapter.label} has {held} for {target}, which is {list(start.shape)} in "
                f"{self._base.label}. It is incomplete, or was trained on another base."
            ) from cause

    def _merge(self, target: str, start: Tensor, pieces: dict[str, Tensor]) -> Tensor:
        adapter = self._adapter
        if target.endswith(".bias"):
            rank = adapter.files.headers[adapter.changes[f"{target.removesuffix('.bias')}.weight"]["lora_A"]].shape[0]
            return start + pieces["lora_B"].view(start.shape) * adapter.scale(target, rank)
        is_table = "lora_embedding_A" in pieces
        a, b = (pieces[f"lora_{'embedding_' * is_table}{half}"] for half in "AB")
        # PEFT's fan_in_fan_out says the same of GPT-2's matrices, but only of the last one that it wrapped.
        input_first = is_table or bool(re.search(r"\.c_(attn|proj|fc)\.", target) and ".h." in f".{target}")
        matrix, change = start.T if input_first else start, b @ a
        if change.shape != matrix.shape:
            raise RuntimeError("the shapes differ")
        merged = matrix + change * adapter.scale(target, len(a))
        if adapter.options.get("use_dora"):
            merged = merged * (pieces["lora_magnitude_vector"].flatten() / merged.norm(dim=1))[:, None]
        return merged.T if input_first else merged
