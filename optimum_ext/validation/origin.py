"""Finding the checkpoint that a model came from."""

import os
from dataclasses import replace

from ..artifact.names import MODEL_CONFIG_NAME
from ..artifact.source import Source
from ..errors import CheckpointError
from ..export.plan import Plan
from ..modeling.hyperparameters import Hyperparameters
from ..modeling.registry import build_decoder


def source_checkpoint(plan: Plan, named: str | os.PathLike[str] | None) -> Plan:
    """The plan's own checkpoint, the one that its artifact recorded, or the one named, with the same overrides."""
    own, config, provenance = plan.source, plan.config, plan.source.provenance
    if named is not None:
        source = Source(named, own.options.elsewhere())
    elif own.manifest is None:
        return plan
    elif config.checkpoint_id is None:
        raise CheckpointError(f"{own.label} doesn't record its checkpoint.")
    else:
        recorded = provenance.model_dump(exclude={"config_overrides", "base_revision"})
        options = own.options.elsewhere(config.checkpoint_revision, **recorded)
        source = Source(config.checkpoint_id, options, provenance.base_revision)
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
