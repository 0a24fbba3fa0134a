"""What an artifact holds, in plain values, from its small files alone."""

from collections import Counter
from typing import Any

from ..checkpoint.names import MODEL_CONFIG_NAME
from ..configs.neuron_config import NeuronConfig
from ..errors import CheckpointError
from .local_paths import PublicArtifact
from .manifest import GRAPHS_FOLDER, WEIGHTS_FOLDER, Manifest
from .source import Source


def require_artifact(source: Source) -> tuple[Manifest, NeuronConfig]:
    if source.manifest is None or source.saved_config is None:
        kind = "an export of optimum-neuron's" if source.saved_config else "a checkpoint"
        raise CheckpointError(f"{source.label} is {kind}, not an artifact. `plan` says what exporting it would give.")
    return source.manifest, source.saved_config


def describe_contents(source: Source, public: PublicArtifact | None = None) -> dict[str, Any]:
    """The artifact as it is on disk, or with `public` as it is pushed."""
    manifest, config = require_artifact(source)
    if public:
        manifest, config = public.manifest, NeuronConfig.from_dict(public.settings)

    def size(folder: str) -> int:
        return sum(manifest.files[name].size for name in manifest.under(folder))

    formats = Counter[str]()
    for entry in manifest.quantized:
        formats[entry.kind] += len(entry.tensors)
    validation = None if MODEL_CONFIG_NAME in source.edited else manifest.validation  # which was of another model
    settings, pinned = config.model_dump(mode="json"), manifest.checkpoint
    return {
        "format_version": manifest.format_version,
        "written_by": manifest.written_by,
        "model_type": source.json(MODEL_CONFIG_NAME).get("model_type"),
        "checkpoint_id": pinned.id if pinned else config.checkpoint_id,
        "checkpoint_revision": pinned.commit if pinned else config.checkpoint_revision,
        "provenance": manifest.provenance.model_dump(exclude_defaults=True),
        "has_weights": pinned is None,
        "weight_bytes": size(WEIGHTS_FOLDER),
        "quantized_tensors": dict(formats),
        "encryption": manifest.encryption and manifest.encryption.scheme,
        "graphs": {
            flavour: {"bytes": size(f"{GRAPHS_FOLDER}/{flavour}"), **toolchain}
            for flavour, toolchain in manifest.toolchains.items()
        },
        "validation": validation and validation.model_dump(),
        "edited": source.edited,
        "files": len(manifest.files),
        "bytes": sum(entry.size for entry in manifest.files.values()),
        "set_by_user": sorted(config.model_fields_set),
        "neuron_config": settings,
    }


def main_settings(contents: dict[str, Any]) -> dict[str, Any]:
    """Those that the user set, and those that anyone would ask about."""
    always = ("target", "torch_dtype", "quantization", "batch_size", "sequence_length")
    settings = contents["neuron_config"]
    names = [*always, *(name for name in contents["set_by_user"] if not name.startswith("checkpoint_"))]
    return {name: settings[name] for name in names if settings.get(name) is not None}


def validation_in_words(validation: dict[str, Any] | None) -> str:
    if validation is None:
        return "none for the model as it is now"
    return (
        f"matches {'transformers' if validation['against_checkpoint'] else 'the logits kept from an earlier export'} "
        f"over {validation['positions']:,} positions: worst logit error {validation['worst_error']:.2g}, mean KL "
        f"{validation['mean_kl']:.2g}, top-1 agreement {validation['top1_agreement']:.1%}"
    )
