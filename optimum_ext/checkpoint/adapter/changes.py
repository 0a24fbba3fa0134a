"""A LoRA adapter's tensors, grouped by the tensor that they change and checked against the adapter's config.

PEFT goes by the config and a merge by the tensors, so the two must agree.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ...errors import CheckpointError
from ..names import ADAPTER_CONFIG_NAME
from ..tensors import Tensors

Options = Mapping[str, Any]  # the values of a JSON config, such as adapter_config.json

_WRAPPERS = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|modules_to_save|token_adapter)\.")
_PIECE = re.compile(
    r"(.+)\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector|trainable_tokens_delta)(?:\.weight)?(\.bias)?"
)
STACKS = ("gate_up_proj", "up_proj", "down_proj")  # in the order in which transformers declares them
_RENAMES = {
    r"^(language_model\.lm_head|embed_out)\.": "lm_head.",
    r"^(backbone|(model\.)?(language|text)_model(\.model)?)\.": "model.",
    r"\.blocks\.": ".layers.",
    r"\.mixer\.experts\.(\d+\.)?up_proj": r".mixer.experts.\1gate_up_proj",  # with no gate, it is the whole stack
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.router(\.layer)?\.": ".gate.",
    r"\.gate\.moe_statics\.": ".moe_statics.",
    r"\.mlp\.input_linear\.weight$": ".mlp.experts.gate_up_proj",
    r"\.mlp\.output_linear\.weight$": ".mlp.experts.down_proj",
}
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(w[123]|(?:gate|up|gate_up|down)_proj)\.weight")
_HALVES = {"w1": 0, "gate_proj": 0, "w3": 1, "up_proj": 1}


@dataclass(frozen=True)
class TensorRef:
    """A whole tensor, or one expert's matrix in a stack, under one name however it was spelt.

    An adapter has the names of the model that it was trained on: transformers 5 stacks a layer's experts, and
    transformers 4 mostly doesn't. Its base may be stored in either form.
    """

    tensor: str
    expert: int | None = None
    half: int | None = None  # of gate_up_proj's rows: 0 for the gate's, and 1 for the up projection's

    @property
    def is_stack(self) -> bool:
        return self.expert is None and self.tensor.endswith(tuple(f".experts.{stack}" for stack in STACKS))

    def rows(self, matrix: Tensor) -> Tensor:
        """View the rows that this refers to within its expert's matrix."""
        return matrix if self.half is None else matrix.chunk(2)[self.half]


def canonical_ref(name: str) -> TensorRef:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    if found := _EXPERT.fullmatch(name):
        stack = "down_proj" if found[3] in ("w2", "down_proj") else "gate_up_proj"
        return TensorRef(f"{found[1]}.{stack}", int(found[2]), _HALVES.get(found[3]))
    return TensorRef(name)


@dataclass
class Change:
    """What an adapter does to one tensor."""

    target: str  # the tensor's name in the model that the adapter was trained on
    # The name in the adapter's file of each piece: "whole" for a replacement, or as PEFT calls it, such as "lora_A".
    pieces: dict[str, str] = field(default_factory=dict)
    rank: int = 0
    scale: float = 0.0
    tokens: list[int] = field(default_factory=list)  # whose rows trainable_tokens_delta replaces

    @property
    def module(self) -> str:
        return self.target.rpartition(".")[0]

    @property
    def down(self) -> str | None:
        """The name of the factor that has the rank first, if the change is of low rank."""
        return self.pieces.get("lora_A") or self.pieces.get("lora_embedding_A")


def plain_name(name: str) -> str:
    """The name of an adapter's tensor without the modules that PEFT wraps around the base's."""
    return _WRAPPERS.sub("", name)


def is_target(options: Options, tensor: str) -> bool:
    """Whether the config asks for a change of low rank to this tensor."""
    module, _, last = tensor.rpartition(".")
    return _is_target_parameter(options, tensor) or (last == "weight" and _is_target_module(options, module))


def read_changes(files: Tensors, options: Options) -> list[Change]:
    subject = f"{ADAPTER_CONFIG_NAME} of {files.label}"
    try:
        changes = _group_by_target(files, options)
        problem = _find_disagreement(files, options, changes)
    except (AttributeError, TypeError, re.error) as cause:
        raise CheckpointError(f"{subject} has a bad list or pattern of modules: {cause}.") from cause
    if problem:
        raise CheckpointError(f"The adapter {files.label} doesn't agree with its {ADAPTER_CONFIG_NAME}: {problem}.")
    try:
        for change in changes:
            if change.rank:
                alpha = _by_pattern(options, "alpha_pattern", _key(options, change), options.get("lora_alpha", 8))
                change.scale = float(alpha) / (math.sqrt(change.rank) if options.get("use_rslora") else change.rank)
    except (AttributeError, TypeError, ValueError, re.error) as cause:
        raise CheckpointError(f"{subject} has a bad lora_alpha or alpha_pattern: {cause}.") from cause
    return changes


def _group_by_target(files: Tensors, options: Options) -> list[Change]:
    changes: dict[str, Change] = {}
    for name in files.headers:
        if ".original_module." in name:  # the untrained twin of one of the modules_to_save
            continue
        target, kind = plain_name(name), "whole"
        if piece := _PIECE.fullmatch(target):
            module, kind, bias = piece.groups()
            target = module + bias if bias else f"{module}.{_parameter(options, module, name.count('.base_layer'))}"
        change = changes.setdefault(target, Change(target))
        change.pieces[kind] = name
        if kind.startswith("lora_"):
            change.rank = _by_pattern(options, "rank_pattern", _key(options, change), options.get("r", 8))
        elif kind == "trainable_tokens_delta":
            change.tokens = list(_trained_tokens(options, change.module) or ())
    return list(changes.values())


def _parameter(options: Options, module: str, depth: int) -> str:
    """The parameter of a module that PEFT's wrapper changes, when it lies inside `depth` others.

    The file doesn't name it. PEFT wraps a module once for each targeted parameter, so the last has the outermost.
    """
    stacks = [stack for stack in reversed(STACKS) if _is_target_parameter(options, f"{module}.{stack}")]
    return stacks[depth] if module.endswith(".experts") and depth < len(stacks) else "weight"


def _key(options: Options, change: Change) -> str:
    """The name that rank_pattern and alpha_pattern are matched against."""
    return change.target if _is_target_parameter(options, change.target) else change.module


def _find_disagreement(files: Tensors, options: Options, changes: list[Change]) -> str | None:
    """A clause that says how the tensors contradict the config, or None if they agree."""
    if not changes:
        return "it holds no tensors"
    for saved in options.get("modules_to_save") or ():
        if not any(saved in change.module for change in changes) and saved not in ("classifier", "score"):
            return f"modules_to_save has {saved!r}, but it holds no such tensor"
    if options.get("trainable_token_indices") and not any(change.tokens for change in changes):
        return "trainable_token_indices names tokens, but it holds no rows for them"
    for change in changes:
        module = change.module
        rows, are_ids = change.pieces.get("trainable_tokens_delta"), all(type(token) is int for token in change.tokens)
        if rows and not (are_ids and files.headers[rows].shape[:1] == (len(change.tokens),)):
            return f"its rows for {module} aren't one for each of the trainable_token_indices"
        if change.down is None:
            continue
        is_tied_head = options.get("ensure_weight_tying") and module == "lm_head"
        if not (is_target(options, change.target) or is_tied_head) or change.target.endswith(".experts.weight"):
            return f"it changes {module}, which target_modules, target_parameters and the like leave out"
        stored_rank = next(iter(files.headers[change.down].shape), 0)  # a stack has the rank once for each expert
        if change.rank and canonical_ref(change.target).is_stack:
            fits = stored_rank % change.rank == 0
        else:
            fits = stored_rank == change.rank
        if not stored_rank or not fits:
            return f"{module} has rank {stored_rank}, not r={change.rank!r}"
        if bool(options.get("use_dora")) != ("lora_magnitude_vector" in change.pieces):
            return f"use_dora={options.get('use_dora')!r} doesn't fit whether {module} has a magnitude vector"
    return None


def _by_pattern(options: Options, patterns: str, key: str, default: Any) -> Any:
    """Look up the rank or alpha of a module or parameter in rank_pattern or alpha_pattern."""
    found = (value for end, value in (options.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({end})", key))
    return next(found, default)


def _is_target_module(options: Options, module: str) -> bool:
    targets, layers = options.get("target_modules"), options.get("layers_to_transform")
    if _matches(options.get("exclude_modules"), module):
        return False
    layer = re.search(r"\.(\d+)\.", module)
    if layer and layers not in (None, []) and int(layer[1]) not in (layers if isinstance(layers, list) else [layers]):
        return isinstance(targets, list) and module in targets
    if targets is None:  # PEFT then has a default for each architecture
        return not options.get("target_parameters")
    return targets == "all-linear" or _matches(targets, module)


def _is_target_parameter(options: Options, name: str) -> bool:
    return _matches(list(options.get("target_parameters") or ()), name)


def _trained_tokens(options: Options, module: str) -> list[int] | None:
    """The tokens whose rows of this embedding or head were trained."""
    tokens = options.get("trainable_token_indices")
    if isinstance(tokens, dict):
        return next((indices for end, indices in tokens.items() if _matches([end], module)), None)
    return tokens


def _matches(names: str | list[str] | None, module: str) -> bool:
    """Match by PEFT's rule: a string is a regular expression, and a list holds suffixes of names."""
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names or ())
