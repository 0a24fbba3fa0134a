"""--lora_modules: the adapters that a server or a batch job offers by name."""

import argparse
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING

from .._progress import logger
from ..configs.validated import require
from ..errors import ConfigError, OptimumExtError

if TYPE_CHECKING:
    from ..api.model import NeuronModelForCausalLM


def add_lora_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--lora_modules",
        action="extend",
        nargs="+",
        metavar="NAME=PATH",
        help="LoRA adapters, each a folder or a Hub id. A request or a row picks one by its model.",
    )


def read_lora_modules(arguments: argparse.Namespace) -> dict[str, str]:
    """Each adapter's path, by its name. vLLM's other spelling, a JSON object, is taken too."""
    modules: dict[str, str] = {}
    for given in arguments.lora_modules or ():
        name, _, path = given.partition("=")
        if given.lstrip().startswith("{"):
            try:
                name, path = (str(json.loads(given)[key]) for key in ("name", "path"))
            except (ValueError, KeyError) as cause:
                raise ConfigError(f"--lora_modules has JSON without a name and a path: {given!r}.") from cause
        require(bool(name and path), f"--lora_modules takes NAME=PATH, as in sql=adapters/sql, not {given!r}.")
        require(name not in modules, f"--lora_modules names {name!r} twice.")
        modules[name] = path
    return modules


def load_lora_modules(model: "NeuronModelForCausalLM", modules: Mapping[str, str]) -> dict[str, str | None]:
    """Load the adapters that can be. Returns each name, with the reason if that adapter was refused."""
    refusals: dict[str, str | None] = dict.fromkeys(modules)
    for name, path in modules.items():
        try:
            model.load_adapter(path, name)
        except OptimumExtError as error:
            refusals[name] = str(error)
            logger.error("error: going on without the adapter %r. %s", name, error)
    return refusals
