"""Flags, generated from the settings classes. They pass on text, which those classes read and check."""

import argparse
import itertools
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ..configs.files import read_config_file, refuse_unknown
from ..configs.loading import ALIASES, KEYWORDS, LoadOptions
from ..configs.neuron_config import NeuronConfig, NxDNeuronConfig
from ..configs.target import target_name
from ..configs.validated import suggest
from ..errors import ConfigError


def spellings(*names: str) -> list[str]:
    return list(dict.fromkeys(f"--{spelt}" for name in names for spelt in (name, name.replace("_", "-"))))


def add_flags(
    parser: argparse.ArgumentParser,
    title: str,
    cls: type[BaseModel],
    aliases: dict[str, str],
    skip: Collection[str] = (),
) -> None:
    """A flag for each field. One that isn't given leaves no attribute, so the field counts as unset."""
    group = parser.add_argument_group(title)
    for name, field in cls.model_fields.items():
        if name in skip:
            continue
        options: dict[str, Any] = {"metavar": "VALUE"}
        if field.annotation is bool:
            options = {"action": argparse.BooleanOptionalAction}
        names = [name, *(alias for alias, meaning in aliases.items() if meaning == name)]
        text = (field.description or "") + (" With commas between." if name.endswith("_buckets") else "")
        shown, *others = spellings(*names)
        group.add_argument(shown, dest=name, default=argparse.SUPPRESS, help=text, **options)
        if others:
            group.add_argument(*others, dest=name, default=argparse.SUPPRESS, help=argparse.SUPPRESS, **options)


def _refuse_unknown_flags(parser: argparse.ArgumentParser) -> None:
    """By name, with the nearest right one. argparse would only list them, under the root command's usage."""
    parse, known = parser.parse_known_args, parser._option_string_actions

    def checked(arguments: Any = None, namespace: Any = None) -> Any:
        for word in itertools.takewhile("--".__ne__, arguments or ()):
            if (flag := word.partition("=")[0]).startswith("--") and " " not in flag and flag not in known:
                parser.error(f"this version has no flag {flag}.{suggest(flag, known)}")
        return parse(arguments, namespace)

    parser.parse_known_args = checked  # type: ignore[assignment,method-assign]


def given(arguments: argparse.Namespace, cls: type[BaseModel]) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in cls.model_fields}


def add_common_flags(parser: argparse.ArgumentParser, default: Any = False) -> None:
    parser.add_argument("--json", action="store_true", default=default, help="Print the result as one JSON value.")
    parser.add_argument("--debug", action="store_true", default=default, help="On an error, show its traceback.")
    if not parser._subparsers:
        _refuse_unknown_flags(parser)


def add_model_flags(parser: argparse.ArgumentParser, is_required: bool = True) -> None:
    parser.add_argument(
        "-m", "--model", required=is_required, help="A checkpoint or an artifact: a folder or a Hub id."
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help="A preset, in YAML or JSON. Flags override it.")
    aliases = {alias: name for alias, name in ALIASES.items() if alias != "instance_type"}
    add_flags(parser, "settings (each flag is also spelt with - for _)", NxDNeuronConfig, aliases)
    # Apart from --target, so that one doesn't silently replace the other.
    parser.add_argument(*spellings("instance_type"), default=argparse.SUPPRESS, help=argparse.SUPPRESS)
    parser.add_argument(
        "-O", dest="optlevel", default=argparse.SUPPRESS, metavar="LEVEL", help="-O1 to -O3: --optlevel."
    )
    add_flags(parser, "loading", LoadOptions, {})


def model_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """What `from_pretrained` takes. A preset is not checked alone: the model and the flags may complete it."""
    preset: dict[str, Any] = {}
    if arguments.config is not None:
        if not arguments.config.expanduser().exists():
            raise ConfigError(f"The preset {arguments.config} doesn't exist.")
        preset = NeuronConfig._read(read_config_file(arguments.config))[1]
        refuse_unknown(preset, KEYWORDS, arguments.config)
    flags = given(arguments, NxDNeuronConfig)
    if instance := vars(arguments).get("instance_type"):
        if target_name(flags.get("target", instance)) != target_name(instance):
            raise ConfigError(f"--target {flags['target']} and --instance_type {instance} disagree. Give one.")
        flags["target"] = instance
    flags = {name: None if str(value).lower() in ("none", "null") else value for name, value in flags.items()}
    if misplaced := sorted(preset.keys() & {"key_file", "decrypt", "encrypt"}):
        raise ConfigError(f"{misplaced[0]} has no place in a preset, which may be shared. Give it as a flag.")
    flags |= given(arguments, LoadOptions)
    return {name: value for name, value in preset.items() if ALIASES.get(name, name) not in flags} | flags
