"""Look into the compile cache, trim it, or share it through a Hub repository."""

import argparse
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._progress import logger
from ..errors import ConfigError
from .flags import TOKEN_HELP, add_common_flags, add_model_flags, model_keywords

USAGE = "ACTION [flags]"
Answer = tuple[Any, str]  # an action's result, for --json and as text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION", prog=parser.prog)

    def action(act: Callable[[argparse.Namespace], Answer]) -> argparse.ArgumentParser:
        subparser = actions.add_parser(act.__name__[1:], help=act.__doc__, description=act.__doc__, allow_abbrev=False)
        subparser.set_defaults(act=act)
        add_common_flags(subparser, default=argparse.SUPPRESS)
        return subparser

    action(_status)
    lookup = action(_lookup)
    lookup.usage = "%(prog)s MODEL [flags]"
    lookup.add_argument("model_id", nargs="?", metavar="MODEL", help="As -m.")
    lookup.add_argument("--repo_id", metavar="REPO", help="A shared cache other than the one that is set.")
    add_model_flags(lookup, required=False)
    cleanup = action(_cleanup).add_mutually_exclusive_group()
    cleanup.add_argument("--max_size", metavar="SIZE", help="As in 5GB. By default the cache's cap.")
    cleanup.add_argument("--all", action="store_const", const="0", dest="max_size", help="Remove every compiled file.")
    create = action(_create)
    create.add_argument("--token", help=TOKEN_HELP)
    create.add_argument("-n", "--name", default="optimum-ext-cache", help="By default %(default)s, under your account.")
    create.add_argument("--public", action="store_true", help="By default it is private.")
    choice = action(_set).add_mutually_exclusive_group(required=True)
    choice.add_argument("name", nargs="?", metavar="REPO", help="The repository's id.")
    choice.add_argument("--clear", action="store_true", help="Use no shared cache.")
    synchronize = action(_synchronize)
    synchronize.add_argument("--token", help=TOKEN_HELP)
    synchronize.add_argument("--repo_id", metavar="REPO", help="By default the one that is set.")
    synchronize.add_argument("--cache_dir", type=Path, help="A compile cache other than this machine's.")


def run(arguments: argparse.Namespace) -> None:
    report, words = arguments.act(arguments)
    print(json.dumps(report, indent=2) if arguments.json else words)


def _status(arguments: argparse.Namespace) -> Answer:
    """Say where the cache is, how large, and which repository it is shared through."""
    from ..artifact.cache import cache_folder, entries, size_cap
    from ..artifact.stores import chosen_repo

    files, cap, shared = entries(folder := cache_folder()), size_cap(), chosen_repo()
    size = sum(entry.size for entry in files)
    report = {"folder": str(folder), "files": len(files), "bytes": size, "max_bytes": cap, "shared_cache": shared}
    words = f"{folder} holds {len(files)} files: {size / 1e6:,.1f} MB, of at most {cap / 1e6:,.0f} MB."
    return report, f"{words}\n{f'The shared cache is {shared}.' if shared else 'No shared cache is set.'}"


def _lookup(arguments: argparse.Namespace) -> Answer:
    """Say which of the files that a model needs under these settings are compiled already, and where."""
    if (arguments.model is None) == (arguments.model_id is None):
        raise ConfigError("Name the model once, by itself or with -m.")
    keywords = model_keywords(arguments)

    from ..artifact.stores import SharedCache
    from ..plan.compilation import look_up
    from ..plan.resolve import make_plan

    plan = make_plan(arguments.model or arguments.model_id, keywords, reads_weights=False)
    if arguments.repo_id:
        plan.source.stores.shared = SharedCache(arguments.repo_id, plan.source.options)
    report = look_up(plan)
    lines = [f"{file['for']:<18}{file['key']:<32}{', '.join(file['in']) or 'not compiled'}" for file in report["files"]]
    summary = f"{report['to_compile']} of {len(lines)} would be compiled"
    if report["to_compile"] != report["to_compile_if_trusted"]:
        summary += f", or {report['to_compile_if_trusted']} with trust_remote_code"
    return report, "\n".join([*lines, f"{summary}."])


def _cleanup(arguments: argparse.Namespace) -> Answer:
    """Remove what is damaged or half-built, and then the least recently used files down to a size."""
    from ..artifact.cache import cache_folder, clean, read_size, size_cap

    cap = size_cap() if arguments.max_size is None else read_size(arguments.max_size, "--max_size")
    removed = clean(cache_folder(), cap)
    size = sum(entry.size for entry in removed)
    report = {"removed": [entry.name for entry in removed], "bytes": size}
    return report, f"Removed {len(removed)} files: {size / 1e6:,.1f} MB."


def _create(arguments: argparse.Namespace) -> Answer:
    """Create a Hub repository, and make it the shared cache."""
    from ..artifact.stores import create_repo

    return _choose(create_repo(arguments.name, not arguments.public, arguments.token))


def _set(arguments: argparse.Namespace) -> Answer:
    """Name the Hub repository that is the shared cache."""
    return _choose(arguments.name)


def _choose(repo_id: str | None) -> Answer:
    from ..artifact.stores import REPO_VARIABLE, choose_repo, chosen_repo

    choose_repo(repo_id)
    if chosen_repo() != repo_id:
        logger.warning("warning: %s=%r overrides this while it is set.", REPO_VARIABLE, os.environ[REPO_VARIABLE])
    return {"shared_cache": repo_id}, f"The shared cache is {repo_id}." if repo_id else "No shared cache is set."


def _synchronize(arguments: argparse.Namespace) -> Answer:
    """Upload what this machine has compiled and the shared cache lacks."""
    from ..artifact.cache import cache_folder
    from ..artifact.stores import REPO_VARIABLE, chosen_repo, synchronize

    if not (repo_id := arguments.repo_id or chosen_repo()):
        raise ConfigError(f"No shared cache is set. Use `cache create`, `cache set`, --repo_id or {REPO_VARIABLE}.")
    if (folder := arguments.cache_dir and arguments.cache_dir.expanduser()) and not folder.is_dir():
        raise ConfigError(f"--cache_dir {folder} is not a folder.")
    uploaded = synchronize(repo_id, folder or cache_folder(), arguments.token)
    return {"shared_cache": repo_id, "uploaded": uploaded}, f"Uploaded {len(uploaded)} files to {repo_id}."
