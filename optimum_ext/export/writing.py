"""From a plan to an artifact on disk."""

import os
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from .._files import dump_json
from .._progress import track
from ..artifact.manifest import Manifest
from ..artifact.writer import check_destination, new_artifact
from ..backends.backend import Backend
from ..configs.files import CONFIG_NAME
from ..modeling.weights import Stored
from .compilation import check_runnable, compile_plan
from .plan import Plan
from .tensors import CheckedTensors


def export_artifact(plan: Plan, folder: str | os.PathLike[str], overwrite: bool) -> tuple[Path, Manifest, Backend]:
    """Compile and write without ever holding the model. Whatever is quick to refuse is refused first."""
    check_runnable(plan)
    destination = check_destination(folder, overwrite, plan.weight_bytes)
    plan.source.check_json()
    tensors = CheckedTensors(plan)
    backend = compile_plan(plan)
    return (
        destination,
        write_artifact(plan, backend, tensors.read, plan.source.small_files, destination, overwrite),
        backend,
    )


def write_artifact(
    plan: Plan,
    backend: Backend,
    read: Callable[[Stored], Tensor],
    small_files: dict[str, bytes],
    destination: Path,
    overwrite: bool,
) -> Manifest:
    with new_artifact(destination, overwrite) as artifact:
        for name, data in (small_files | {CONFIG_NAME: dump_json(plan.config.to_dict())}).items():
            artifact.add(name, data)
        artifact.add_graphs(backend.name, backend.toolchain, backend.compiled_files)
        for stage, parts in track(plan.decoder.stored_by_stage().items(), "Converting weights"):
            artifact.add_weights(stage, ((part.name, read(part)) for part in parts))
    return artifact.manifest
