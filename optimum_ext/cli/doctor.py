"""What this machine has, and the back end that a model would get on it."""

import argparse
import json
import platform
from typing import Any

from .._version import __version__

USAGE = "[--json]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """doctor takes only the flags that every command has."""


def run(arguments: argparse.Namespace) -> None:
    from importlib import metadata

    import torch

    from ..artifact.cache import cache_folder
    from ..artifact.stores import Stores
    from ..backends.registry import BACKENDS, backend_for, choose_backend, usable_targets

    target = usable_targets()[0]
    chosen, reason = choose_backend(target, False, Stores())
    diagnoses = [backend.diagnose() for backend in BACKENDS]
    # The back ends down to the target's say why no better device is used.
    remarks = [diagnosis.remark for diagnosis in diagnoses[: BACKENDS.index(backend_for(target)) + 1]]
    reason = " ".join(filter(None, (*remarks, reason)))

    versions = {"optimum-ext": __version__, "Python": platform.python_version(), "torch": str(torch.__version__)}
    versions["transformers"] = metadata.version("transformers")
    report: dict[str, Any] = {"versions": versions}
    rows = [("versions", ", ".join(f"{name} {version}" for name, version in versions.items()))]
    for diagnosis in reversed(diagnoses):  # the host first
        report |= diagnosis.facts
        rows += diagnosis.rows
    report |= {"cache": str(cache_folder()), "target": target, "backend": chosen.name, "reason": reason}
    rows += [("cache", report["cache"]), ("back end", f"{chosen.name}, for the target {target}. {reason}")]
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(f"{label:<10}{text}" for label, text in rows))
