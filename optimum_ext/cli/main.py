"""The entry point: building each command's parser, running it, and turning its errors into exit codes."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from types import ModuleType

from .._files import is_disk_full
from .._progress import logger
from .._version import __version__
from ..errors import DiskFullError, OptimumExtError
from . import benchmark, cache, calibrate, chat, doctor, export, generate, inspect, plan, push, serve, verify
from .flags import add_common_flags
from .reporting import SIGNAL_EXIT_BASE, report_interrupt, reporting

_MODULES = export, generate, chat, serve, calibrate, verify, benchmark, plan, inspect, push, doctor, cache
COMMANDS = {module.__name__.rpartition(".")[2]: module for module in _MODULES}


def configure(parser: argparse.ArgumentParser, command: ModuleType) -> None:
    parser.description, parser.allow_abbrev = command.__doc__, False
    parser.usage = f"%(prog)s {command.USAGE}"
    command.add_arguments(parser)
    add_common_flags(parser)


def run(command: ModuleType, arguments: argparse.Namespace) -> int:
    """Run a command, and return its exit code."""
    with reporting():
        try:
            command.run(arguments)
            sys.stdout.flush()
        except KeyboardInterrupt:
            return report_interrupt()
        except BrokenPipeError:  # the reader has seen enough, as `head` does
            _drop_output()
            return SIGNAL_EXIT_BASE + signal.SIGPIPE
        except Exception as error:
            code, message = _explain(error)
            logger.error("error: %s", message, exc_info=arguments.debug)
            return code
    return 0


def _explain(error: Exception) -> tuple[int, str]:
    if isinstance(error, OptimumExtError):
        return error.exit_code, str(error)
    if is_disk_full(error):  # our writes raise DiskFullError, so this is a redirected stdout
        _drop_output()
        return DiskFullError.exit_code, "The disk that the output goes to is full."
    return 1, f"{error!r}. This is unexpected; --debug shows where."


def _drop_output() -> None:
    """Point stdout at /dev/null, or Python would flush it again at exit and print that failure."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m optimum_ext", description="Export language models, and run them.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        configure(subparsers.add_parser(name, help=command.__doc__, prog=f"{parser.prog} {name}"), command)
    arguments = parser.parse_args(argv)
    return run(COMMANDS[arguments.command], arguments)
