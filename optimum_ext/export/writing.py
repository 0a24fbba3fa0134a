"""Writing a plan's weights, graphs and config as an artifact."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from .._files import dump_json
from .._progress import track
from ..artifact.encryption import Cipher, sealing_cipher
from ..artifact.kv_scales import BUNDLED_SCALES, dump_kv_scales
from ..artifact.manifest import KV_SCALES_NAME, Manifest, Pin, Validation
from ..artifact.writer import check_destination, new_artifact
from ..configs.files import CONFIG_NAME
from ..configs.loading import LoadOptions
from ..configs.validated import require
from ..errors import IncompatibleConfigError
from ..modeling.weights import StoredTensor
from ..plan.compilation import Graphs, check_mappable
from ..plan.plan import Plan
from ..runner.tower import TOWER


@dataclass(frozen=True)
class Output:
    """Where an artifact is to go, and in what form."""

    folder: Path
    overwrite: bool = False
    cipher: Cipher | None = None
    pin: Pin | None = None  # in place of the weights

    @classmethod
    def checked(
        cls, plan: Plan, folder: str | os.PathLike[str], overwrite: bool, no_weights: bool, keys: LoadOptions
    ) -> "Output":
        """Check the destination and the options, which is done before any slow work. `keys` say how to encrypt."""
        require(
            not (no_weights and (keys.encrypts or plan.source.encryption)),
            "no_weights takes the weights from their checkpoint, which isn't encrypted. Leave out one or the other.",
        )
        require(
            not (no_weights and (plan.source.learned or plan.source.calibration_tokens)),
            "no_weights quantizes the checkpoint at each load, which would lose what calibration_file gives. Leave out "
            "one or the other.",
        )
        require(
            not (no_weights and (head := plan.source.draft_head) and head.kind != "mtp"),
            "no_weights pins one checkpoint, so it can't keep an EAGLE-3 head. Name the head when loading instead.",
        )
        check_mappable(plan.config, keys.encrypts)
        cipher, pin = sealing_cipher(keys, plan.source.encryption), _pin(plan) if no_weights else None
        return cls(check_destination(folder, overwrite, 0 if no_weights else plan.weight_bytes), overwrite, cipher, pin)


def write_artifact(
    plan: Plan,
    output: Output,
    read: Callable[[StoredTensor], Any],
    files: dict[str, bytes],
    graphs: Graphs,
    validation: Validation | None = None,
    tower: Callable[[], dict[str, Any]] = dict,
    read_draft: Callable[[StoredTensor], Any] | None = None,
) -> Manifest:
    """Write the config, these other small `files`, the graphs, each weight as `read` gives it, and any tower's."""
    calibrated = plan.decoder.calibrated
    config = plan.config.neuron_config.to_dict() | ({"kv_scale_dir": BUNDLED_SCALES} if calibrated else {})
    with new_artifact(output.folder, output.overwrite, output.cipher) as artifact:
        for name, data in (files | {CONFIG_NAME: dump_json(config)}).items():
            artifact.add(name, data)
        if calibrated:
            artifact.add(KV_SCALES_NAME, dump_kv_scales({part.name: read(part) for part in calibrated}))
        manifest = artifact.manifest
        manifest.provenance, manifest.validation, manifest.checkpoint = plan.source.provenance, validation, output.pin
        manifest.calibration_tokens = plan.source.calibration_tokens
        for variant, (toolchain, graph_files) in graphs.items():
            artifact.add_graphs(variant, toolchain, graph_files)
        if not output.pin:
            for module, parts in track(plan.decoder.stored_by_module().items(), "Converting weights"):
                artifact.add_weights(module, ((part.name, read(part)) for part in parts))
            for module, parts in plan.draft_tensors.items():
                artifact.add_weights(module, ((part.name, (read_draft or read)(part)) for part in parts))
            if plan.decoder.vision:
                artifact.add_weights(TOWER, ((name, tensor.contiguous()) for name, tensor in tower().items()))
    return manifest


def _pin(plan: Plan) -> Pin:
    """The Hub commit that an artifact without weights takes them from."""
    source, config, provenance = plan.source, plan.config, plan.source.provenance
    if source.manifest and source.manifest.checkpoint:
        return source.manifest.checkpoint
    names = config.checkpoint_id, provenance.base_model, provenance.weight_file
    local = next((name for name in names if name and os.path.isabs(name)), None)
    if local is None and (source.manifest or source.location.commit):
        with suppress(ValidationError):
            return Pin.model_validate({"id": config.checkpoint_id, "commit": config.checkpoint_revision})
    raise IncompatibleConfigError(
        f"no_weights pins the weights to a commit on the Hub, but {local or source.label} has none. Export from the "
        "checkpoint's Hub id, or keep the weights."
    )
