"""A whole export: compile, validate, write."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..artifact.manifest import Manifest, Validation
from ..backends.backend import Backend
from ..backends.memory import available_memory
from ..export.carried import graphs_to_carry
from ..export.compilation import compile_plan
from ..export.plan import Plan
from ..export.runnable import check_runnable
from ..export.sizing import check_neuron_fit
from ..export.tensors import CheckedTensors
from ..export.writing import Contents, Output, write_artifact
from ..validation.comparison import Report
from ..validation.finding import reference_for_export
from ..validation.reference import Reference
from .companions import Companions
from .loaded import Loaded
from .ranks.joining import excusing
from .ranks.spread import Loading
from .verification import Verifier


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
    with excusing():
        check_runnable(plan, must_run=False, defer_compile=defer_compile)
        check_neuron_fit(plan)
    source, report, record = plan.source, None, None
    with Loading(plan, defer_compile, is_needed=validate) as loading:
        output = prepare()
        source.check_json()
        tensors = CheckedTensors(plan)
        backend = compile_plan(plan, defer_compile)
        graphs, compiled = graphs_to_carry(plan, backend)
        reference, kept = None, plan.kept_reference()
        if validate:
            reference, kept = reference_for_export(
                plan, Companions(source, plan.config.torch_dtype).working_tokenizer()
            )
        needed = loading.plan.own_bytes * loading.plan.config.local_ranks_size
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


def check_export(loaded: Loaded, reference: Reference, atol: float | None) -> tuple[Report, Validation]:
    """With the record that an artifact keeps of it."""
    report, backend = Verifier(loaded, atol).validate(reference), loaded.backend
    if loaded.plan.config._is_neuron and not loaded.is_on_neuron:
        ran_on = "cpu, standing in for the device"
    else:
        ran_on = backend.builds.flavour if backend.builds else f"{backend.device.type}/{backend.name}"
    figures = {name: getattr(report, name) for name in ("positions", "worst_error", "mean_kl", "top1_agreement")}
    return report, Validation(against_checkpoint=reference.columns is None, ran_on=ran_on, **figures)
