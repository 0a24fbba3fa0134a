"""Compile a checkpoint, check its logits against transformers, and write it as an artifact."""

import argparse
import json
import time

from ..errors import UnsupportedSettingError
from .flags import add_model_flags, model_keywords, spellings
from .plan import precision
from .verify import as_json

USAGE = "-m MODEL [flags] OUTPUT"
_TASKS = ("text-generation", "text-generation-with-past", "auto")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", metavar="OUTPUT", help="The artifact's folder.")
    parser.add_argument("--overwrite", action="store_true", help="Replace OUTPUT if it is an artifact.")
    parser.add_argument("--task", default=_TASKS[0], help="Only text-generation.")
    parser.add_argument(*spellings("disable_validation"), action="store_true", help="Don't check the logits.")
    parser.add_argument(
        *spellings("defer_compile"),
        action="store_true",
        help="For a Neuron target, with no SDK: leave compiling to the artifact's first load on the device.",
    )
    add_model_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.task not in _TASKS:
        raise UnsupportedSettingError(f"The task {arguments.task!r} isn't supported. Use --task {_TASKS[0]}.")
    started, keywords = time.perf_counter(), model_keywords(arguments)

    from ..export.neuron import has_device
    from ..export.plan import make_plan
    from ..export.ranks import warn_if_alone
    from ..runtime.exporting import export_artifact
    from ..runtime.ranks.joining import excusing

    with excusing():
        plan = make_plan(arguments.model, keywords)
        warn_if_alone(plan.config)
    done = export_artifact(
        plan, arguments.output, arguments.overwrite, not arguments.disable_validation, arguments.defer_compile
    )
    folder, manifest, backend = done.folder, done.manifest, done.backend
    size, seconds = sum(entry.size for entry in manifest.files.values()), time.perf_counter() - started
    settings = plan.config.model_dump(mode="json")
    on_host = plan.config._is_neuron and (arguments.defer_compile or not has_device(plan))
    if arguments.json:
        report = {"output": str(folder), "backend": backend.name, "parameters": plan.parameters, "bytes": size}
        report["weight_bytes"] = plan.weight_bytes
        report["validation"] = done.report and as_json(done.report)
        report["validated_on"] = done.report and ("cpu" if on_host else plan.config.target)
        print(json.dumps(report | {"compiled": backend.built, "seconds": seconds, "neuron_config": settings}, indent=2))
    else:
        if done.report:
            print(done.report)
        print(
            f"Wrote {folder} in {seconds:.0f} s: {size / 1e6:,.0f} MB ({plan.weight_bytes / 1e6:,.0f} of weights), "
            f"{precision(settings)}, batch_size {settings['batch_size']}, sequence_length "
            f"{settings['sequence_length']}, {backend.name} back end."
        )
        if on_host:
            state = "not compiled" if arguments.defer_compile else "compiled, but have not run"
            print(f"Its programs for {plan.config.target} are {state}.")
        if on_host and done.report:
            print("The check above ran their ops on the CPU. They are checked at the first load on the device.")
