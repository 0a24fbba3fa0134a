"""What this machine has, and the back end that a model would get on it."""

import argparse
import json
import os
import platform
from typing import Any

from .._version import __version__

USAGE = "[--json]"
_NEURON_VARIABLES = ("NEURON_", "TORCH_NEURONX_")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(arguments: argparse.Namespace) -> None:
    report = _examine()
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(_lines(report)))


def _examine() -> dict[str, Any]:
    from importlib import metadata

    import torch

    from ..artifact.cache import cache_folder
    from ..artifact.stores import Stores
    from ..backends.cores import thread_count
    from ..backends.cpu.library import usual_instruction_set
    from ..backends.cpu.toolchain import cpu_features, find_compiler
    from ..backends.memory import host_memory
    from ..backends.neuron.host import PACKAGES, Sdk, find_devices, usable_chip
    from ..configs.neuron_config import NeuronConfig
    from ..plan.compilation import choose_backend
    from ..plan.resolve import usable_targets

    compiler, devices, sdk, target = find_compiler(), find_devices(), Sdk.find(), usable_targets()[0]
    backend, reason = choose_backend(NeuronConfig(target=target), Stores())
    no_gpu = [f"torch {torch.__version__} finds no GPU."] * (target == "cpu")
    versions = {"torch": str(torch.__version__), "transformers": metadata.version("transformers")}
    return {
        "versions": {"optimum-ext": __version__, "Python": platform.python_version(), **versions},
        "cpu": {
            "machine": platform.machine(),
            "threads": thread_count(),
            "memory_bytes": host_memory(),
            "kernels": usual_instruction_set(),
            "features": sorted(cpu_features()),
            "compiler": compiler and compiler.version,
        },
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "neuron": {
            "family": devices and devices.family,
            "devices": devices.count if devices else 0,
            "packages": {name: sdk.versions.get(name) for name in PACKAGES},
            "placeholders": sdk.placeholders,
            "route": sdk.route,
            "advice": sdk.advice(),
            "environment": {name: value for name, value in os.environ.items() if name.startswith(_NEURON_VARIABLES)},
        },
        "cache": str(cache_folder()),
        "target": target,
        "backend": backend,
        "reason": " ".join((usable_chip()[1], *no_gpu, reason)),
    }


def _lines(report: dict[str, Any]) -> list[str]:
    cpu, neuron = report["cpu"], report["neuron"]
    packages = ", ".join(f"{name} {version or 'not installed'}" for name, version in neuron["packages"].items())
    rows = [
        ("versions", ", ".join(f"{name} {version}" for name, version in report["versions"].items())),
        (
            "CPU",
            f"{cpu['machine']}, {cpu['threads']} threads, {cpu['memory_bytes'] / 1e9:,.1f} GB",
        ),
        ("", f"{cpu['kernels']} kernels, for {' '.join(cpu['features']) or 'unknown features'}"),
        ("C++", cpu["compiler"] or "no compiler"),
        ("GPUs", ", ".join(report["gpus"]) or "none"),
        ("Neuron", f"{neuron['devices']} x {neuron['family']}" if neuron["devices"] else "no devices"),
        ("SDK", packages),
        ("", neuron["advice"]),
        *(("", f"{name}={value!r}") for name, value in neuron["environment"].items()),
        ("cache", report["cache"]),
        ("back end", f"{report['backend']}, for the target {report['target']}. {report['reason']}"),
    ]
    return [f"{label:<10}{text}" for label, text in rows]
