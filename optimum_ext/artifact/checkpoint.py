"""Finding a checkpoint's files: its weights, and a tokenizer from elsewhere."""

from collections.abc import Callable
from pathlib import Path

from .._files import parse_json
from ..configs.loading import LoadOptions
from ..errors import CheckpointError
from .location import Location
from .names import BARE_TOKENIZER_CONFIG, TOKENIZER_CONFIG_NAME, TOKENIZER_FILES, VOCABULARY_FILES, WEIGHT_FILES


def find_weights(location: Location, weight_file: str | None) -> list[Path]:
    """`weight_file` is a path, or else a name among the checkpoint's own files."""
    if weight_file is not None:
        path = Path(weight_file).expanduser()
        if path.is_file():
            own = location.folder / weight_file
            if own.is_file() and not own.samefile(path):
                raise CheckpointError(
                    f"weight_file={weight_file!r} is a file both here and in {location.label}. Give a full path."
                )
            return _shards(path, lambda name: path.with_name(name) if path.with_name(name).is_file() else None)
        if path.is_absolute() or path.exists() or not (found := location.fetch(weight_file)):
            raise CheckpointError(f"weight_file={weight_file!r} is no file, here or in {location.label}.")
        return _shards(found, location.fetch)
    if found := location.fetch_first(WEIGHT_FILES):
        return _shards(found, location.fetch)
    raise CheckpointError(
        f"The checkpoint {location.label} has no weights: none of {', '.join(WEIGHT_FILES)}. "
        "If they are elsewhere, name them with weight_file."
    )


def _shards(path: Path, fetch: Callable[[str], Path | None]) -> list[Path]:
    if path.suffix != ".json":
        return [path]
    files = parse_json(path.read_bytes(), str(path), CheckpointError).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise CheckpointError(f"{path} has no weight_map from tensors to files.")
    shards = []
    for name in sorted(set(files.values())):
        if not (shard := fetch(name)):
            raise CheckpointError(f"The checkpoint in {path.parent} has no {name}, which {path.name} lists.")
        shards.append(shard)
    return shards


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
