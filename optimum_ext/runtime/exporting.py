"""A whole export: compile, validate, write."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path

from ..artifact.manifest import Manifest
from ..artifact.writer import check_destination
from ..backends.backend import Backend
from ..backends.memory import available_memory
from ..export.compilation import check_runnable, compile_plan
from ..export.plan import Plan
from ..export.sizing import check_neuron_fit
from ..export.tensors import CheckedTensors
from ..export.writing import write_artifact
from ..validation.comparison import Report
from ..validation.finding import reference_for_export
from .companions import Companions
from .ranks.joining import excusing
from .ranks.spread import Loading
from .verification import Verifier


@dataclass(frozen=True)
class Exported:
    folder: Path
    manifest: Manifest
    backend: Backend
    report: Report | None


def export_artifact(
    plan: Plan, folder: str | os.PathLike[str], overwrite: bool, validate: bool, defer_compile: bool = False
) -> Exported:
    """Only validation holds the model, once the reference has gone. Whatever is quick to refuse is refused first."""
    with excusing():
        check_runnable(plan, must_run=False, defer_compile=defer_compile)
        check_neuron_fit(plan)
    source, report = plan.source, None
    with Loading(plan, defer_compile, is_needed=validate) as loading:
        destination = check_destination(folder, overwrite, plan.weight_bytes)
        source.check_json()
        tensors = CheckedTensors(plan)
        backend = compile_plan(plan, defer_compile)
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
            report = Verifier(loading.place(backend, tensors)).validate(reference)
    manifest = write_artifact(plan, backend, tensors.read, source.small_files, kept, destination, overwrite)
    return Exported(destination, manifest, backend, report)
