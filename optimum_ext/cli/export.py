"""Compile a checkpoint, check its logits against transformers, and write it as an artifact."""

import argparse
import json
import time

from ..configs.loading import Bound
from ..configs.validated import require
from ..errors import DestinationError
from .flags import add_flags, add_model_flags, model_keywords
from .plan import precision
from .verify import as_json

USAGE = "-m MODEL [flags] OUTPUT"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", metavar="OUTPUT", help="The artifact's folder.")
    parser.add_argument("--overwrite", action="store_true", help="Replace OUTPUT if it is an artifact.")
    parser.add_argument("--disable_validation", action="store_true", help="Don't check the logits.")
    parser.add_argument(
        "--defer_compile",
        action="store_true",
        help="For a Neuron target, with no SDK: leave compiling to the artifact's first load on the device.",
    )
    parser.add_argument(
        "--no_weights", action="store_true", help="Leave the weights out, and pin the checkpoint's commit."
    )
    parser.add_argument("--push_to_hub", metavar="REPO", help="Publish the artifact, with a model card.")
    parser.add_argument("--private", action="store_true", help="Create that repository as a private one.")
    add_flags(parser, "the check", Bound)
    add_model_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    started, keywords = time.perf_counter(), model_keywords(arguments)
    atol = Bound.of(vars(arguments).get("atol"), arguments.disable_validation)
    require(arguments.push_to_hub is not None or not arguments.private, "--private needs --push_to_hub.")

    from ..artifact.publishing import Repository
    from ..backends.registry import stand_in_backend
    from ..distributed.launch import reporting_to_rank_0
    from ..export.pipeline import export_artifact
    from ..export.writing import Output
    from ..plan.ranks import warn_if_alone
    from ..plan.resolve import make_plan

    with reporting_to_rank_0():
        plan = make_plan(arguments.model, keywords)
        warn_if_alone(plan.config)
        require(
            plan.source.options.draft_model is None or plan.source.draft_head is not None,
            "--draft_model names a whole model, but only a draft head is exported with another. Export it by itself, "
            "and name it when loading.",
        )
    repository = None
    if arguments.push_to_hub is not None:
        repository = Repository(arguments.push_to_hub, arguments.private or None, token=plan.source.options.token)

    def prepare() -> Output:
        output = Output.checked(plan, arguments.output, arguments.overwrite, arguments.no_weights, plan.source.options)
        if repository:
            repository.prepare()
        return output

    done = export_artifact(plan, prepare, not arguments.disable_validation, arguments.defer_compile, atol)
    try:
        commit = repository and repository.push(done.folder)
    except DestinationError as cause:
        raise DestinationError(f"{cause} The artifact is in {done.folder}, and `push` tries again.") from cause
    folder, manifest, backend = done.folder, done.manifest, done.backend
    size, seconds = sum(entry.size for entry in manifest.files.values()), time.perf_counter() - started
    settings = plan.config.neuron_config.model_dump(mode="json")
    weight_bytes = 0 if arguments.no_weights else plan.weight_bytes
    on_host = arguments.defer_compile or not backend.has_device(plan)
    if arguments.json:
        report = {"output": str(folder), "backend": backend.name, "parameters": plan.parameters, "bytes": size}
        report |= {"weight_bytes": weight_bytes, "graphs": list(manifest.toolchains), "commit": commit and commit.oid}
        report["validation"] = done.report and as_json(done.report)
        report["validated_on"] = done.report and (stand_in_backend(plan).device.type if on_host else plan.config.target)
        print(json.dumps(report | {"compiled": done.compiled, "seconds": seconds, "neuron_config": settings}, indent=2))
    else:
        if done.report:
            print(done.report)
        split = [name for name in ("tp_degree", "pp_degree", "ep_degree") if settings[name] > 1]
        degrees = "".join(f", {name} {settings[name]}" for name in split)
        print(
            f"Wrote {folder} in {seconds:.0f} s: {size / 1e6:,.0f} MB ({weight_bytes / 1e6:,.0f} of weights), "
            f"{settings['task']}, {precision(settings)}, batch_size {settings['batch_size']}, sequence_length "
            f"{settings['sequence_length']}{degrees}, {backend.name} back end."
        )
        if on_host:
            state = "not compiled" if arguments.defer_compile else "compiled, but have not run"
            print(f"Its programs for {plan.config.target} are {state}.")
        if on_host and done.report:
            print("The check above ran on the CPU. The first load on the device checks the compiled programs.")
        if manifest.validation and (unchecked := [name for name in manifest.toolchains if name != backend.description]):
            print(f"The check didn't run the graphs for {', '.join(unchecked)}. `verify` does, on such a machine.")
        if commit:
            print(f"Pushed to {commit.commit_url}")
