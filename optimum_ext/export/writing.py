"""From a plan to an artifact on disk."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._files import dump_json
from .._progress import track
from ..artifact.kv_scales import OWN_SCALES, dump_kv_scales
from ..artifact.manifest import KV_SCALES_NAME, REFERENCE_NAME, Manifest
from ..artifact.writer import new_artifact
from ..backends.backend import Backend
from ..configs.files import CONFIG_NAME
from ..modeling.weights import Stored
from .plan import Plan


def write_artifact(
    plan: Plan,
    backend: Backend,
    read: Callable[[Stored], Any],
    small_files: dict[str, bytes],
    kept_reference: bytes | None,
    destination: Path,
    overwrite: bool,
) -> Manifest:
    config = plan.config.to_dict() | ({"kv_scale_dir": OWN_SCALES} if plan.decoder.calibrated else {})
    with new_artifact(destination, overwrite) as artifact:
        for name, data in (small_files | {CONFIG_NAME: dump_json(config)}).items():
            artifact.add(name, data)
        if kept_reference is not None:
            artifact.add(REFERENCE_NAME, kept_reference)
        if calibrated := plan.decoder.calibrated:
            artifact.add(KV_SCALES_NAME, dump_kv_scales({part.name: read(part) for part in calibrated}))
        artifact.manifest.provenance = plan.source.provenance
        artifact.add_graphs(backend.name, backend.toolchain, backend.compiled_files)
        for stage, parts in track(plan.decoder.stored_by_stage().items(), "Converting weights"):
            artifact.add_weights(stage, ((part.name, read(part)) for part in parts))
    return artifact.manifest
