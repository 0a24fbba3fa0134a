"""The files of a checkpoint or an artifact: fetched when they are needed, and held to the manifest if there is one."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from .._files import decode, parse_json
from ..checkpoint.formats import check_folder_format
from ..checkpoint.location import Location
from ..checkpoint.names import FIRST_FILES, SMALL_FILES, WEIGHT_FILES
from ..checkpoint.tensors import check_not_lfs_pointer
from ..configs.files import CONFIG_NAME, parse_settings
from ..configs.neuron_config import NeuronConfig
from ..errors import ArtifactError, CheckpointError, ConfigError
from .manifest import GRAPHS_FOLDER, MANIFEST_NAME, REFERENCE_NAME, WEIGHTS_FOLDER, Manifest

_FETCHED_AT_ONCE = 4


def holds_artifact(folder: Path) -> bool:
    """A damaged one counts: any two of its config, its manifest and its folders will do."""
    if any((folder / name).exists() for name in WEIGHT_FILES):
        return False
    parts = (CONFIG_NAME, MANIFEST_NAME, WEIGHTS_FOLDER, GRAPHS_FOLDER, REFERENCE_NAME)
    return sum((folder / name).exists() for name in parts) >= 2


class Folder:
    def __init__(self, location: Location, label: str) -> None:
        self._location, self._label = location, label
        self.error: type[ArtifactError | CheckpointError] = CheckpointError
        with self.reading():
            if is_artifact := holds_artifact(location.folder):
                self.error = ArtifactError
            self.manifest = Manifest.read(self.need(MANIFEST_NAME)) if is_artifact else None

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except PermissionError as cause:
            raise self.error(f"Can't read {cause.filename}: {cause.strerror}.") from cause

    def need(self, name: str) -> Path:
        path = self._location.folder / name  # a small file came with the first download if there is one
        if path.is_file() or (name not in FIRST_FILES and self._location.fetch(name)):
            return path
        if self.error is ArtifactError:
            raise ArtifactError(f"The artifact {self._label} has no {name}. Copy or export it again.")
        if not self._location.has_any(WEIGHT_FILES):
            check_folder_format(self._label, self._location.file_names())
        raise CheckpointError(f"The checkpoint {self._label} has no {name}.")

    def need_intact(self, name: str) -> Path:
        path = self.need(name)
        if self.manifest and not self.manifest.matches(name, path):
            check_not_lfs_pointer(path, self._label, ArtifactError)
            advice = f"Delete {path.resolve()} to fetch it" if self._location.commit else "Copy or export the artifact"
            raise ArtifactError(f"{name} of {self._label} doesn't match the manifest's digest. {advice} again.")
        return path

    def all_intact(self, names: list[str]) -> dict[str, Path]:
        pool = ThreadPoolExecutor(_FETCHED_AT_ONCE)
        try:
            with self.reading():
                return dict(zip(names, pool.map(self.need_intact, names), strict=True))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def read_small_files(self, folder: Path) -> dict[str, bytes]:
        paths = [path for pattern in SMALL_FILES for path in sorted(folder.glob(pattern))]
        return {path.relative_to(folder).as_posix(): self.read_clean(path) for path in paths}

    def read_clean(self, path: Path) -> bytes:
        """Text as UTF-8 with no byte order mark, which is all that transformers reads."""
        data = path.read_bytes()
        if path.suffix not in (".json", ".jinja"):
            return data
        try:
            data = decode(data).encode()
        except UnicodeError as cause:
            raise self.error(f"{path.name} of {self._label} is not text: {cause}.") from cause
        if path.suffix == ".json" and path.name not in ("tokenizer.json", "vocab.json"):
            check_not_lfs_pointer(path, self._label, self.error)
            parse_json(data, f"{path.name} of {self._label}", self.error)
        return data

    def read_saved_config(self) -> NeuronConfig:
        path = self.need(CONFIG_NAME)
        try:
            settings = parse_settings(path.read_bytes(), path)
        except ConfigError as cause:
            raise ArtifactError(str(cause)) from cause
        try:
            return NeuronConfig.from_dict(settings)
        except ConfigError as cause:
            raise type(cause)(f"In {path}: {cause}") from cause
