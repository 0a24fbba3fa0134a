"""Adds `export neuron` and `neuron COMMAND` to optimum-cli, which imports every module in this folder."""

import importlib.metadata
import sys
from argparse import ArgumentParser
from types import ModuleType
from typing import Any

from optimum.commands.base import BaseOptimumCLICommand, CommandInfo
from optimum.commands.export.base import ExportCommand

try:
    from optimum_ext._gc import gc_paused_for_imports

    with gc_paused_for_imports(freeze=True):
        from optimum_ext.cli import main
except KeyboardInterrupt:  # this is most of the time before a command begins
    sys.exit(130)


def _info(name: str, command: ModuleType) -> Any:
    class Command(BaseOptimumCLICommand):  # type: ignore[misc]
        @staticmethod
        def parse_args(parser: ArgumentParser) -> None:
            main.configure(parser, command)

        def run(self) -> None:
            sys.exit(main.run(command, self.args))

    return CommandInfo(name=name, help=command.__doc__, subcommand_class=Command)


class NeuronCommand(BaseOptimumCLICommand):  # type: ignore[misc]
    COMMAND = CommandInfo(name="neuron", help="Run language models on compiled graphs.")
    SUBCOMMANDS = tuple(_info(name, command) for name, command in main.COMMANDS.items())


def _commands() -> list[Any]:
    try:
        importlib.metadata.distribution("optimum-neuron")
    except importlib.metadata.PackageNotFoundError:
        return [(_info("neuron", main.COMMANDS["export"]), ExportCommand), NeuronCommand]
    return []  # its commands have the same names, and two of one name break the whole CLI


REGISTER_COMMANDS = _commands()
