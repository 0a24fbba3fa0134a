"""optimum-neuron's exports. Their compiled files are of no use here, so we take their settings and their checkpoint."""

import warnings
from typing import Any, NamedTuple

from .._files import parse_json
from ..configs.files import CONFIG_NAME
from ..configs.loading import LoadOptions
from ..configs.neuron_config import NeuronConfig
from ..configs.optimum_neuron import is_from_optimum_neuron
from ..errors import CheckpointError
from .location import Location
from .names import FIRST_FILES, MODEL_CONFIG_NAME, WEIGHT_FILES

_INNER = "checkpoint"  # where its early versions kept a copy


class Former(NamedTuple):
    config: NeuronConfig
    checkpoint: Location
    options: LoadOptions  # for that


def read_former_export(
    export: Location, options: LoadOptions, moved_to: str | None, revision: str | None
) -> Former | None:
    """None if it isn't one. `moved_to` and `revision` are what the user says of its checkpoint."""
    if (saved := _saved_settings(export)) is None:
        return None
    config = NeuronConfig.from_dict(saved)
    name, recorded = moved_to or config.checkpoint_id, config.checkpoint_revision
    if name == config.checkpoint_id:
        revision = revision or recorded
    elif recorded and not revision:
        warnings.warn(f"{export.label} was made from the commit {recorded}. Check that {name} is that.", stacklevel=2)
    config = config.replace(checkpoint_id=None, checkpoint_revision=None)
    if not moved_to and (export.has_any(WEIGHT_FILES) or (options.weight_file and not name)):
        return Former(config, export, options)
    advice = "Name it, as a folder or a Hub id, with checkpoint_id."
    if not name:
        if not any((export.folder / _INNER / own).is_file() for own in WEIGHT_FILES):
            raise CheckpointError(f"optimum-neuron's export {export.label} doesn't record its checkpoint. {advice}")
        name = str(export.folder / _INNER)
    options = options.model_copy(update={"revision": revision, "subfolder": None})
    try:
        return Former(config, Location(name, options, FIRST_FILES), options)
    except CheckpointError as cause:
        raise CheckpointError(
            f"optimum-neuron's export {export.label} needs its checkpoint: {cause} {advice}"
        ) from cause


def _saved_settings(export: Location) -> dict[str, Any] | None:
    for name in (CONFIG_NAME, MODEL_CONFIG_NAME):
        try:
            data = parse_json((export.folder / name).read_bytes(), name, CheckpointError)
        except OSError:  # what is wrong with it is for whoever reads it next to say
            continue
        return data if is_from_optimum_neuron(data) else None
    return None
