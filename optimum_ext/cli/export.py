"""Compile a checkpoint, and write it as an artifact."""

import argparse
import json
import time

from ..errors import UnsupportedSettingError
from .flags import add_model_flags, model_keywords

USAGE = "-m MODEL [flags] OUTPUT"
_TASKS = ("text-generation", "text-generation-with-past", "auto")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", metavar="OUTPUT", help="The artifact's folder.")
    parser.add_argument("--overwrite", action="store_true", help="Replace OUTPUT if it is an artifact.")
    parser.add_argument("--task", default=_TASKS[0], help="Only text-generation.")
    add_model_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.task not in _TASKS:
        raise UnsupportedSettingError(f"The task {arguments.task!r} isn't supported. Use --task {_TASKS[0]}.")
    started, keywords = time.perf_counter(), model_keywords(arguments)

    from ..export.plan import make_plan
    from ..export.writing import export_artifact

    plan = make_plan(arguments.model, keywords)
    folder, manifest, backend = export_artifact(plan, arguments.output, arguments.overwrite)
    size, seconds = sum(entry.size for entry in manifest.files.values()), time.perf_counter() - started
    settings = plan.config.model_dump(mode="json")
    if arguments.json:
        report = {"output": str(folder), "backend": backend.name, "parameters": plan.parameters, "bytes": size}
        print(json.dumps(report | {"compiled": backend.built, "seconds": seconds, "neuron_config": settings}, indent=2))
    else:
        print(
            f"Wrote {folder} in {seconds:.0f} s: {size / 1e6:,.0f} MB, {settings['torch_dtype']}, batch_size "
            f"{settings['batch_size']}, sequence_length {settings['sequence_length']}, {backend.name} back end."
        )
