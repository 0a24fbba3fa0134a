"""Whether an adapter's tensors are those that its config describes. PEFT goes by that, and a merge by them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

Options = Mapping[str, Any]


def by_pattern(options: Options, patterns: str, module: str, default: Any) -> Any:
    """A module's own rank or alpha."""
    own = (value for key, value in (options.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(own, default)


def find_disagreement(options: Options, changes: Mapping[str, Mapping[str, tuple[int, ...]]]) -> str | None:
    """As a clause. `changes` has, for each tensor of the base, the shape of each piece of its change."""
    if not changes:
        return "it holds no tensors"
    modules = {name.rpartition(".")[0] for name in changes}
    for saved in options.get("modules_to_save") or ():
        if not any(saved in module for module in modules) and saved not in ("classifier", "score"):
            return f"modules_to_save has {saved!r}, but it holds no such tensor"
    for name, pieces in changes.items():
        module, down = name.removesuffix(".weight"), pieces.get("lora_A") or pieces.get("lora_embedding_A")
        if not down:
            continue
        if not (_is_target(options, module) or (options.get("ensure_weight_tying") and module == "lm_head")):
            return f"it changes {module}, which target_modules and the like leave out"
        if down[0] != (rank := by_pattern(options, "rank_pattern", module, options.get("r", 8))):
            return f"{module} has rank {down[0]}, not r={rank!r}"
        if bool(options.get("use_dora")) != ("lora_magnitude_vector" in pieces):
            return f"use_dora={options.get('use_dora')!r} doesn't fit whether {module} has a magnitude vector"
    return None


def find_untouched(options: Options, changed: Iterable[str], others: Iterable[str]) -> str | None:
    """A target among the base's other tensors that is like a changed one but for its layer."""
    kinds = {re.sub(r"\d+", "", name) for name in changed}
    alike = (name.removesuffix(".weight") for name in others if re.sub(r"\d+", "", name) in kinds)
    return next((module for module in alike if _is_target(options, module)), None)


def _is_target(options: Options, module: str) -> bool:
    targets, layers = options.get("target_modules"), options.get("layers_to_transform")
    if _matches(options.get("exclude_modules"), module):
        return False
    layer = re.search(r"\.(\d+)\.", module)
    if layer and layers not in (None, []) and int(layer[1]) not in (layers if isinstance(layers, list) else [layers]):
        return isinstance(targets, list) and module in targets
    return targets in (None, "all-linear") or _matches(targets, module)


def _matches(names: str | list[str] | None, module: str) -> bool:
    """A string is a regular expression, and a list has the ends of names."""
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names or ())
