"""A whole export: compile, validate, write."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..artifact.manifest import Manifest, Validation
from ..backends.backend import Backend
from ..backends.memory import available_memory
from ..distributed.joining import reporting_to_rank_0
from ..distributed.model import ModelLoader
from ..plan.compilation import bundled_graphs, check_runnable, compile_plan
from ..plan.plan import Plan
from ..plan.sizing import check_neuron_fit
from ..plan.tensors import CheckedTensors
from ..runner.assets import ModelAssets
from ..runner.loading import LoadedModel
from ..validation.comparison import Report
from ..validation.finding import reference_for_export
from ..validation.reference import Reference
from ..validation.verifier import Verifier
from .writing import Contents, Output, write_artifact


@dataclass(frozen=True)
class Exported:
    folder: Path
    manifest: Manifest
    backend: Backend
    compiled: list[str]
    report: Report | None


def export_artifact(
    plan: Plan,
    prepare: Callable[[], Output],
    validate: bool,
    defer_compile: bool = False,
    atol: float | None = None,
    small_files: dict[str, bytes] | None = None,
) -> Exported:
    """Only validation holds the model, once the reference has gone. Whatever is quick to refuse is refused first.

    Only rank 0 calls `prepare`. `small_files` are written in place of the source's own.
    """
    with reporting_to_rank_0():
        check_runnable(plan, must_run=False, defer_compile=defer_compile)
        check_neuron_fit(plan)
    source, report, record = plan.source, None, None
    with ModelLoader(plan, defer_compile, is_needed=validate) as loading:
        output = prepare()
        source.check_json()
        tensors = CheckedTensors(plan)
        backend = compile_plan(plan, defer_compile)
        graphs, compiled = bundled_graphs(plan, backend)
        reference, kept = None, plan.reference_logits()
        if validate:
            reference, kept = reference_for_export(
                plan, ModelAssets(source, plan.config.torch_dtype).working_tokenizer()
            )
        needed = loading.plan.shard_bytes * loading.plan.config.local_ranks_size
        if reference and needed > (memory := available_memory()):
            warnings.warn(
                f"The export is not validated: its weights take {needed / 1e9:,.1f} GB, and "
                f"{memory / 1e9:,.1f} GB of memory is free. Run verify where it fits.",
                stacklevel=2,
            )
        elif reference:
            report, record = check_export(loading.place(backend, tensors), reference, atol)
    contents = Contents(tensors.read, small_files or source.small_files, graphs, kept, record)
    manifest = write_artifact(plan, contents, output)
    return Exported(output.folder, manifest, backend, compiled, report)


def check_export(loaded: LoadedModel, reference: Reference, atol: float | None) -> tuple[Report, Validation]:
    """With the record that an artifact keeps of it."""
    report, backend = Verifier(loaded, atol).validate(reference), loaded.backend
    if loaded.plan.config.is_neuron and not loaded.is_on_neuron:
        ran_on = "cpu, standing in for the device"
    else:
        ran_on = backend.builds.flavour if backend.builds else f"{backend.device.type}/{backend.name}"
    figures = {name: getattr(report, name) for name in ("positions", "worst_error", "mean_kl", "top1_agreement")}
    return report, Validation(against_checkpoint=reference.columns is None, ran_on=ran_on, **figures)
