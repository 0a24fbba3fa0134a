"""Writes the files that follow from the code: the reference of settings and flags, and the presets' JSON schema."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optimum_ext import NxDNeuronConfig
from optimum_ext.cli.flags import add_common_flags, add_model_flags
from optimum_ext.cli.main import COMMANDS, configure

ROOT = Path(__file__).resolve().parents[1]


def generated() -> dict[str, str]:
    """By path."""
    return {"docs/reference.md": "\n".join(_reference()), "configs/schema.json": json.dumps(_schema(), indent=2) + "\n"}


def _schema() -> dict[str, Any]:
    schema: dict[str, Any] = NxDNeuronConfig.model_json_schema() | {"title": "An optimum-ext preset"}
    schema["properties"]["$schema"] = {"type": "string"}
    return schema


def _reference() -> Iterator[str]:
    yield "# Reference\n\n`make docs` writes this page from the code. A flag is also spelt with `-` for `_`.\n"
    yield "## Settings\n\nEach is a field of `NeuronConfig` or `NxDNeuronConfig`, a key of a preset, and a flag."
    yield "[Configuration](configuration.md) says which are chosen for you.\n"
    yield "| setting | default | meaning |\n|---|---|---|"
    for name, field in NxDNeuronConfig.model_fields.items():
        yield f"| `{name}` | {'derived' if field.default_factory else f'`{field.default!r}`'} | {field.description} |"
    shared = argparse.ArgumentParser()
    add_model_flags(shared)
    add_common_flags(shared)
    yield "\n## Flags of every command that takes settings\n"
    yield from _table([own for own in shared._actions if own.dest not in NxDNeuronConfig.model_fields])
    for name, command in COMMANDS.items():
        configure(parser := argparse.ArgumentParser(prog=name), command)
        yield from _command(parser, {own.dest for own in shared._actions})


def _command(parser: argparse.ArgumentParser, shared: set[str]) -> Iterator[str]:
    takes_settings = any(own.dest == "batch_size" for own in parser._actions)
    yield f"## {parser.prog}\n\n{parser.description}{' It takes settings.' * takes_settings}\n"
    left_out = shared if takes_settings else {"help", "json", "debug"}
    yield from _table([own for own in parser._actions if own.dest not in left_out])
    for action in parser._actions:
        for inner in action.choices.values() if isinstance(action, argparse._SubParsersAction) else ():
            yield from _command(inner, shared)


def _table(actions: list[argparse.Action]) -> Iterator[str]:
    if shown := [own for own in actions if own.help not in (None, argparse.SUPPRESS) and own.dest != "help"]:
        yield "| argument | meaning |\n|---|---|"
        for action in shown:
            flags = [flag for flag in action.option_strings if flag.startswith("--")] or action.option_strings
            meaning = str(action.help)
            if isinstance(action, argparse.BooleanOptionalAction):  # Python 3.10 adds this
                meaning = meaning.removesuffix(" (default: %(default)s)")
            yield f"| `{flags[0] if flags else action.metavar}` | {meaning % vars(action)} |"
        yield ""


if __name__ == "__main__":
    for path, text in generated().items():
        (ROOT / path).write_text(text)
