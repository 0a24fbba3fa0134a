"""Finding the checkpoint that a model came from."""

import os
from dataclasses import replace
from typing import NamedTuple

from ..artifact.source import Source
from ..checkpoint.names import MODEL_CONFIG_NAME
from ..errors import CheckpointError
from ..modeling.hyperparameters import Hyperparameters
from ..modeling.registry import build_decoder
from ..plan.plan import Plan


class CheckpointLocation(NamedTuple):
    """What a user says of the source. The options are as for loading."""

    checkpoint: str | os.PathLike[str] | None = None
    weight_file: str | os.PathLike[str] | None = None
    base_model: str | os.PathLike[str] | None = None


def source_checkpoint(plan: Plan, given: CheckpointLocation) -> Plan:
    """The plan's own checkpoint, the one that its artifact recorded, or the one named, with the same overrides."""
    own, config, provenance = plan.source, plan.config, plan.source.provenance
    moved = {name: value for name in ("weight_file", "base_model") if (value := getattr(given, name)) is not None}
    if given.checkpoint is not None:
        source = Source(given.checkpoint, own.options.elsewhere(**moved))
    elif own.manifest is None and not moved:
        return plan
    elif config.checkpoint_id is None:
        raise CheckpointError(f"{own.label} doesn't record its checkpoint.")
    else:
        recorded = provenance.model_dump(exclude={"config_overrides", "base_revision"})
        options = own.options.elsewhere(config.checkpoint_revision, **(recorded | moved))
        source = Source(config.checkpoint_id, options, None if given.base_model else provenance.base_revision)
    if source.manifest is not None:
        raise CheckpointError(f"{source.label} is an artifact, not a checkpoint.")
    for overrides in provenance.config_overrides:
        source.change_config(overrides)
    decoder = build_decoder(Hyperparameters(source.json(MODEL_CONFIG_NAME)))
    ours, theirs = ({part.name: part.shape for part in each.stored()} for each in (plan.decoder, decoder))
    if ours != theirs:
        name = min(name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name))
        raise CheckpointError(f"{source.label} is another model than {own.label}: they differ in {name}.")
    return replace(plan, source=source, decoder=decoder)
