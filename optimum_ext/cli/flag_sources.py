"""A command's flags from the environment and from --config, which the command line overrides in that order."""

import argparse
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import TypeAdapter

from ..configs.files import read_config_file
from ..configs.loading import KEYWORDS
from ..configs.validated import suggest
from ..errors import ConfigError


def fill_in(parser: argparse.ArgumentParser, arguments: argparse.Namespace, prefix: str) -> set[str]:
    """Set the flags that the command line leaves out. Returns the keys of --config that are flags, not settings."""
    actions = {
        flag[2:].replace("-", "_").lower(): action
        for action in parser._actions
        for flag in action.option_strings
        if flag.startswith("--") and flag != "--help" and not (flag.startswith("--no-") and action.nargs == 0)
    }
    variables = {name: value for name, value in os.environ.items() if name.startswith(prefix)}
    for name, value in sorted(variables.items()):
        if (key := name.removeprefix(prefix).lower()) not in actions:
            raise ConfigError(f"${name} names no flag of this command.{suggest(key, actions)}")
        _set(parser, arguments, actions[key], value, f"${name}")
    flags = _flags_in_config(arguments, actions)
    for key, value in flags.items():
        _set(parser, arguments, actions[key.replace("-", "_")], value, f"{key} in {arguments.config}")
    return set(flags)


def _flags_in_config(arguments: argparse.Namespace, flags: Iterable[str]) -> Mapping[str, Any]:
    if arguments.config is None or not arguments.config.expanduser().exists():
        return {}
    values, known = read_config_file(arguments.config), set(flags) - {"config"}
    return {key: value for key, value in values.items() if key not in KEYWORDS and str(key).replace("-", "_") in known}


def _set(
    parser: argparse.ArgumentParser, arguments: argparse.Namespace, action: argparse.Action, value: Any, source: str
) -> None:
    if getattr(arguments, action.dest, action.default) is not action.default:
        return
    if (is_repeatable := isinstance(action, argparse._AppendAction)) and value in (None, []):
        setattr(arguments, action.dest, [])  # so that the command can tell an empty list from an unset flag
    if value is None:
        return
    if action.nargs == 0:
        try:
            setattr(arguments, action.dest, TypeAdapter(bool).validate_python(value))
        except ValueError as cause:
            raise ConfigError(f"{source} is a switch, so it should be true or false.") from cause
        return
    if isinstance(value, dict) or (isinstance(value, list) and not is_repeatable):
        raise ConfigError(f"{source} should be a single value.")
    if action.nargs == "+":  # a variable separates its values by spaces
        setattr(arguments, action.dest, list(map(_as_text, value)) if isinstance(value, list) else str(value).split())
        return
    for each in value if isinstance(value, list) else [value]:
        convert: Any = action.type or str
        action(parser, arguments, convert("" if each is None else str(each)))


def _as_text(value: Any) -> str:
    return json.dumps(value) if isinstance(value, dict) else str(value)
