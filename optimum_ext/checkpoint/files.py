"""Finding a checkpoint's weights, a tokenizer from elsewhere, and the checkpoint behind an optimum-neuron export."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from .._files import parse_json
from ..configs.files import CONFIG_NAME
from ..configs.loading import LoadOptions
from ..configs.neuron_config import NeuronConfig
from ..configs.optimum_neuron import is_from_optimum_neuron
from ..errors import CheckpointError
from .location import Location
from .names import (
    BARE_TOKENIZER_CONFIG,
    MODEL_CONFIG_NAME,
    TOKENIZER_CONFIG_NAME,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    WEIGHT_FILES,
    check_folder_format,
)

_BUNDLED_CHECKPOINT = "checkpoint"  # the folder in which early versions of optimum-neuron saved a copy
# Weights that transformers saved as a variant.
_INDEX = re.compile(r"^(model\.safetensors|pytorch_model\.bin)\.index\.[^/]+\.json$")
_SINGLE_FILE = re.compile(r"^(model\.[^/-]+\.safetensors|pytorch_model\.[^/-]+\.bin)$")


@dataclass(frozen=True)
class WeightFiles:
    """One file of weights, or the index of their shards."""

    path: Path
    fetch: Callable[[str], Path | None]

    def may_hold(self, name: str) -> bool:
        """Whether a tensor's name may end in this. An index answers with no shard fetched."""
        return self.path.suffix != ".json" or any(listed.endswith(name) for listed in self._weight_map())

    def fetch_all(self) -> list[Path]:
        if self.path.suffix != ".json":
            return [self.path]
        shards = []
        for name in sorted(set(self._weight_map().values())):
            if not (shard := self.fetch(name)):
                raise CheckpointError(
                    f"The checkpoint in {self.path.parent} has no {name}, which {self.path.name} lists."
                )
            shards.append(shard)
        return shards

    def _weight_map(self) -> dict[str, str]:
        subject = f"{self.path.name} of {self.path.parent}"
        files = parse_json(self.path.read_bytes(), subject, CheckpointError).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise CheckpointError(f"{self.path} has no weight_map from tensors to files.")
        return files


def find_weights(location: Location, weight_file: str | None, declared: Any = None) -> WeightFiles:
    """Find the weights by `weight_file`, or else by config.json's `transformers_weights`, or else by the usual names.

    `weight_file` is a path or a name among the checkpoint's files. `declared`, from config.json, is such a name.
    """
    if weight_file is not None:
        path = Path(weight_file).expanduser()
        if path.is_file():
            namesake = location.folder / weight_file
            if namesake.is_file() and not namesake.samefile(path):
                raise CheckpointError(
                    f"weight_file={weight_file!r} is a file both here and in {location.label}. Give a full path."
                )
            return WeightFiles(path, lambda name: path.parent / name if (path.parent / name).is_file() else None)
        if path.is_absolute() or path.exists() or not (found := location.fetch(weight_file)):
            raise CheckpointError(f"weight_file={weight_file!r} is no file, here or in {location.label}.")
    elif declared is not None:
        is_inside = isinstance(declared, str) and not Path(declared).is_absolute() and ".." not in Path(declared).parts
        if not is_inside or not (found := location.fetch(declared)):
            raise CheckpointError(
                f"config.json has transformers_weights={declared!r}, but {location.label} has no such file. "
                "Name the weights with weight_file."
            )
    elif not (found := _fetch_usual(location)):
        _explain_absence(location)
    return WeightFiles(found, location.fetch)


def variant_names(variant: str) -> list[str]:
    """The names that weights of this variant may have."""
    return [f".{variant}.".join(name.rsplit(".", 1)) for name in WEIGHT_FILES]


def find_variant(location: Location, variant: str) -> str:
    """The name of the weights that transformers' `variant` picks, such as model.fp16.safetensors."""
    names = variant_names(variant)
    if found := next((name for name in names if location.has_any([name])), None):
        return found
    raise CheckpointError(f"variant={variant!r} is given, but {location.label} has none of {', '.join(names)}.")


def _fetch_usual(location: Location) -> Path | None:
    """A single file wins over an index, as in transformers, although the index came with the first download."""
    single, index = WEIGHT_FILES[:2]
    if (location.folder / index).is_file() and location.has_any([single]):
        return location.fetch(single)
    return location.fetch_first(WEIGHT_FILES)


def _explain_absence(location: Location) -> NoReturn:
    names = sorted(location.file_names())
    indexes = [name for name in names if _INDEX.search(name)]
    readable = indexes or [name for name in names if _SINGLE_FILE.search(name)]
    if not readable:
        check_folder_format(location.label, names)
    advice = f"It holds {readable[0]}. To read that, name it" if readable else "If they are elsewhere, name them"
    raise CheckpointError(
        f"The checkpoint {location.label} has no weights: none of {', '.join(WEIGHT_FILES)}. {advice} with weight_file."
    )


def find_tokenizer(name: str, options: LoadOptions, read: Callable[[Path], bytes]) -> dict[str, bytes]:
    """The files of a tokenizer that is named by a folder, a Hub id or its tokenizer.json."""
    path = Path(name).expanduser()
    if path.is_file() and path.suffix == ".json":
        if "model" not in parse_json(data := read(path), name, CheckpointError):
            raise CheckpointError(f"tokenizer={name!r} is not a tokenizer.json. Name that file, or its folder.")
        return {"tokenizer.json": data, TOKENIZER_CONFIG_NAME: BARE_TOKENIZER_CONFIG}
    if path.is_file() or (path.suffix == ".json" and not path.exists()):
        raise CheckpointError(
            f"tokenizer={name!r} is not a tokenizer.json that exists. Name that, a folder or a Hub id."
        )
    folder = Location(name, options.elsewhere(), TOKENIZER_FILES).folder
    paths = [path for pattern in TOKENIZER_FILES for path in sorted(folder.glob(pattern))]
    if not any(path.name in VOCABULARY_FILES for path in paths):
        raise CheckpointError(f"tokenizer={name!r} holds no tokenizer: none of {', '.join(VOCABULARY_FILES)}.")
    return {path.relative_to(folder).as_posix(): read(path) for path in paths}


class OptimumNeuronExport(NamedTuple):
    """What is used of an export: its settings and its checkpoint. Its compiled files are of no use here."""

    config: NeuronConfig
    checkpoint: Location
    options: LoadOptions  # for reading the checkpoint


def read_optimum_neuron_export(
    export: Location, options: LoadOptions, moved_to: str | None, revision: str | None
) -> OptimumNeuronExport | None:
    """Read the export in a folder, if it holds one. `moved_to` and `revision` override its recorded checkpoint."""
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
        return OptimumNeuronExport(config, export, options)
    advice = "Name it, as a folder or a Hub id, with checkpoint_id."
    if not name:
        if not any((export.folder / _BUNDLED_CHECKPOINT / file).is_file() for file in WEIGHT_FILES):
            raise CheckpointError(f"optimum-neuron's export {export.label} doesn't record its checkpoint. {advice}")
        name = str(export.folder / _BUNDLED_CHECKPOINT)
    options = options.model_copy(update={"revision": revision, "subfolder": None})
    try:
        return OptimumNeuronExport(config, Location(name, options, export.first_files), options)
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
