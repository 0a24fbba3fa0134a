"""Writes what follows from the code and the benchmarks: the reference, the presets' schema and the results' tables."""

import argparse
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from benchmarks.recording import as_table
from optimum_ext import NxDNeuronConfig
from optimum_ext.cli.flags import add_common_flags, add_model_flags
from optimum_ext.cli.main import COMMANDS, configure

ROOT = Path(__file__).resolve().parents[1]


def generated() -> dict[str, str]:
    """Each generated file's text, by its path."""
    return {
        "docs/reference.md": "\n".join(_reference()),
        "configs/schema.json": json.dumps(_schema(), indent=2) + "\n",
        "docs/performance.md": _with_results((ROOT / "docs/performance.md").read_text()),
    }


def _with_results(page: str) -> str:
    """Replace the table after each comment that names one."""
    return re.sub(r"(<!-- (\w+)\.csv -->\n)(\|.*\n)*", lambda found: found[1] + as_table(found[2]), page)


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
    yield from _table(shared, left_out=NxDNeuronConfig.model_fields)
    for name, command in COMMANDS.items():
        configure(parser := argparse.ArgumentParser(prog=name), command)
        yield from _command(parser, {action.dest for action in _actions(shared)})


def _actions(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    return parser._actions  # argparse has no public way to list them


def _command(parser: argparse.ArgumentParser, shared: set[str]) -> Iterator[str]:
    takes_settings = any(action.dest == "batch_size" for action in _actions(parser))
    yield f"## {parser.prog}\n\n{parser.description}{' It takes settings.' if takes_settings else ''}\n"
    yield from _table(parser, left_out=shared if takes_settings else {"json", "debug"})
    for action in _actions(parser):
        if isinstance(action.choices, dict):  # subcommands
            for subparser in action.choices.values():
                yield from _command(subparser, shared)


def _table(parser: argparse.ArgumentParser, left_out: Collection[str]) -> Iterator[str]:
    documented = [action for action in _actions(parser) if action.help not in (None, argparse.SUPPRESS)]
    if shown := [action for action in documented if action.dest not in ("help", *left_out)]:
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
