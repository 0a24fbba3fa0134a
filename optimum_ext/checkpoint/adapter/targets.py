"""Which modules and parameters a LoRA adapter's config names, by PEFT's rules."""

import re
from typing import Any

from .options import Options


def by_pattern(options: Options, patterns: str, key: str, default: Any) -> Any:
    """The rank or alpha of a module or parameter."""
    found = (value for end, value in (options.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({end})", key))
    return next(found, default)


def is_target_module(options: Options, module: str) -> bool:
    targets, layers = options.get("target_modules"), options.get("layers_to_transform")
    if _matches(options.get("exclude_modules"), module):
        return False
    layer = re.search(r"\.(\d+)\.", module)
    if layer and layers not in (None, []) and int(layer[1]) not in (layers if isinstance(layers, list) else [layers]):
        return isinstance(targets, list) and module in targets
    if targets is None:  # PEFT then has a default for each architecture
        return not options.get("target_parameters")
    return targets == "all-linear" or _matches(targets, module)


def is_target_parameter(options: Options, name: str) -> bool:
    return _matches(list(options.get("target_parameters") or ()), name)


def trained_tokens(options: Options, module: str) -> list[int] | None:
    """The tokens whose rows of this embedding or head were trained."""
    tokens = options.get("trainable_token_indices")
    if isinstance(tokens, dict):
        return next((indices for end, indices in tokens.items() if _matches([end], module)), None)
    return tokens


def _matches(names: str | list[str] | None, module: str) -> bool:
    """A string is a regular expression, and a list has the ends of names."""
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names or ())
