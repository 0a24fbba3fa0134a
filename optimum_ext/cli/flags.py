"""Flags that several commands share, most generated from the settings classes, which parse and check their text."""

import argparse
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from ..configs.files import read_config_file, refuse_unknown
from ..configs.loading import ALIASES, KEYWORDS, LoadOptions
from ..configs.neuron_config import NxDNeuronConfig, read_inputs
from ..configs.target import target_name
from ..configs.validated import suggest
from ..engine.sampling_params import SamplingParams
from ..errors import ConfigError

TOKEN_HELP = "A Hugging Face access token. By default the one that you logged in with."


def add_flags(
    parser: argparse.ArgumentParser,
    title: str,
    cls: type[BaseModel],
    aliases: Mapping[str, str] = {},
    skip: Collection[str] = (),
) -> None:
    """Add a flag for each field. One that isn't given leaves no attribute, so the field counts as unset."""
    group = parser.add_argument_group(title)
    for name, field in cls.model_fields.items():
        if name in skip:
            continue
        options: dict[str, Any] = {"dest": name, "default": argparse.SUPPRESS}
        options |= {"action": argparse.BooleanOptionalAction} if is_switch(field) else {"metavar": "VALUE"}
        text = (field.description or "") + (" With commas between." if name.endswith("_buckets") else "")
        group.add_argument(f"--{name}", help=text, **options)
        if hidden := [f"--{alias}" for alias, meaning in aliases.items() if meaning == name]:
            group.add_argument(*hidden, help=argparse.SUPPRESS, **options)


def is_switch(field: FieldInfo) -> bool:
    return field.annotation in (bool, bool | None)


def given(arguments: argparse.Namespace, cls: type[BaseModel]) -> dict[str, Any]:
    """The flags on the command line that are fields of `cls`."""
    return {name: value for name, value in vars(arguments).items() if name in cls.model_fields}


def _resolve_spellings(parser: argparse.ArgumentParser) -> None:
    """Have the parser take - for _ in any flag, and refuse an unknown flag by name, with the nearest known one.

    argparse would only list unknown flags, under the root command's usage.
    """
    parse, known = parser.parse_known_args, parser._option_string_actions

    def parse_respelt(arguments: Any = None, namespace: Any = None) -> Any:
        words, by_dashes = list(arguments or ()), {flag.replace("_", "-"): flag for flag in known}
        for index, word in enumerate(words):
            if word == "--":
                break
            flag, equals, value = word.partition("=")
            if flag.startswith("--") and " " not in flag:
                if (declared := by_dashes.get(flag.replace("_", "-"))) is None:
                    parser.error(f"this version has no flag {flag}.{suggest(flag, known)}")
                words[index] = declared + equals + value
        return parse(words, namespace)

    parser.parse_known_args = parse_respelt  # type: ignore[assignment,method-assign]


def add_common_flags(parser: argparse.ArgumentParser, default: Any = False) -> None:
    parser.add_argument("--json", action="store_true", default=default, help="Print the result as one JSON value.")
    parser.add_argument("--debug", action="store_true", default=default, help="On an error, show its traceback.")
    if not parser._subparsers:  # which know the flags that follow them
        _resolve_spellings(parser)


def add_model_flags(parser: argparse.ArgumentParser, required: bool = True, aliases: Mapping[str, str] = {}) -> None:
    parser.add_argument("-m", "--model", required=required, help="A checkpoint or an artifact: a folder or a Hub id.")
    parser.add_argument("--config", type=Path, metavar="FILE", help="A preset, in YAML or JSON. Flags override it.")
    aliases = {alias: name for alias, name in ALIASES.items() if alias != "instance_type"} | dict(aliases)
    add_flags(parser, "settings (any flag is also spelt with - for _)", NxDNeuronConfig, aliases)
    # Not an alias of --target, so that one doesn't silently replace the other.
    parser.add_argument("--instance_type", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
    parser.add_argument(
        "-O", dest="optlevel", default=argparse.SUPPRESS, metavar="LEVEL", help="-O1 to -O3: --optlevel."
    )
    add_flags(parser, "loading", LoadOptions)


def show_first(parser: argparse.ArgumentParser, title: str, names: Sequence[str]) -> None:
    """Move these flags to a group of their own, at the top of --help."""
    group = parser.add_argument_group(title)
    parser._action_groups.insert(0, parser._action_groups.pop())
    for action in (parser._option_string_actions[f"--{name}"] for name in names):
        next(each for each in parser._action_groups if action in each._group_actions)._group_actions.remove(action)
        group._group_actions.append(action)


def model_keywords(arguments: argparse.Namespace, flags_in_preset: Collection[str] = ()) -> dict[str, Any]:
    """The keywords for `from_pretrained`. A preset is not validated alone: the model and the flags may complete it."""
    preset: dict[str, Any] = {}
    if arguments.config is not None:
        if not arguments.config.expanduser().exists():
            raise ConfigError(f"The preset {arguments.config} doesn't exist.")
        values = read_config_file(arguments.config)
        preset = read_inputs({key: value for key, value in values.items() if key not in flags_in_preset}).given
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


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max_new_tokens",
        "--max_tokens",
        dest="max_tokens",
        metavar="N",
        help="The most new tokens. By default the rest of the context.",
    )
    parser.add_argument("--stop", action="append", metavar="TEXT", help="End the output before this. May be repeated.")
    parser.add_argument(
        "--logit_bias", action="append", metavar="ID=BIAS", help="Add to a token's logit. May be repeated."
    )
    parser.add_argument("--bad_words", action="append", metavar="WORD", help="Never write this. May be repeated.")
    declared = ("max_tokens", "stop", "logit_bias", "bad_words")
    add_flags(parser, "sampling", SamplingParams, {"min_new_tokens": "min_tokens"}, declared)


def sampling_params(arguments: argparse.Namespace, writes_json: bool) -> SamplingParams:
    values = given(arguments, SamplingParams)
    if arguments.logit_bias:
        if malformed := [item for item in arguments.logit_bias if "=" not in item]:
            raise ConfigError(f"--logit_bias takes ID=BIAS, as in 42=-1.5, not {malformed[0]!r}.")
        values["logit_bias"] = dict(item.split("=", 1) for item in arguments.logit_bias)
    params = SamplingParams(**values)
    if params.logprobs is not None and not writes_json:
        raise ConfigError("--logprobs has nowhere to go in plain text. Add --json.")
    return params
