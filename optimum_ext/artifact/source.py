"""What a model is read from: a checkpoint or an artifact."""

import os
import warnings
from pathlib import Path
from typing import Any

from .._files import decode, parse_json
from ..configs.files import CONFIG_NAME, parse_settings
from ..configs.loading import LoadOptions
from ..configs.neuron_config import NeuronConfig
from ..errors import ArtifactError, CheckpointError, ConfigError
from .location import Location
from .manifest import GRAPHS_FOLDER, MANIFEST_NAME, WEIGHTS_FOLDER, Manifest
from .names import MODEL_CONFIG_NAME, SMALL_FILES, is_small_file
from .tensors import TensorFiles

_WEIGHTS_NAME, _INDEX_NAME = "model.safetensors", "model.safetensors.index.json"


class Source:
    """Opening one reads its small files alone. The weights are fetched and checked by `open_tensors`."""

    def __init__(self, name: str | os.PathLike[str], options: LoadOptions) -> None:
        self.options = options
        self.location = Location(name, options, (*SMALL_FILES, _INDEX_NAME, MANIFEST_NAME, CONFIG_NAME))
        self.label, folder = self.location.label, self.location.folder
        self.error: type[ArtifactError | CheckpointError] = CheckpointError
        try:
            if is_artifact := self._is_artifact():
                self.error = ArtifactError
            self.manifest = Manifest.read(self._need(MANIFEST_NAME)) if is_artifact else None
            self._need(MODEL_CONFIG_NAME)
            paths = [path for pattern in SMALL_FILES for path in sorted(folder.glob(pattern))]
            self.small_files = {path.relative_to(folder).as_posix(): self._read_clean(path) for path in paths}
            self.saved_config = self._read_saved_config() if is_artifact else None
            self._compare_small_files()
        except PermissionError as cause:
            raise self.error(f"Can't read {cause.filename}: {cause.strerror}.") from cause

    def json(self, name: str) -> dict[str, Any]:
        return parse_json(self.small_files[name], f"{name} of {self.label}", self.error)

    def check_json(self) -> None:
        """Parse the tokenizer's files too, which opening leaves out for speed."""
        for name in self.small_files:
            if name.endswith(".json"):
                self.json(name)

    def open_tensors(self) -> TensorFiles:
        if self.manifest is None:
            return TensorFiles([self._need(name) for name in self._checkpoint_files()], self.label, self.error)
        paths = {name: self._need(name) for name in self.manifest.under(WEIGHTS_FOLDER)}
        tensors = TensorFiles(list(paths.values()), self.label, self.error)
        for name, path in paths.items():
            if not self.manifest.matches(name, path):
                raise ArtifactError(
                    f"{name} of {self.label} doesn't match the manifest's digest. Copy or export the artifact again."
                )
        return tensors

    def trusted_graphs(self) -> list[Path]:
        """An artifact's compiled files are code, which runs only for a user who trusts it."""
        if self.manifest is None or not self.options.trust_remote_code:
            return []
        return [path for name in self.manifest.under(GRAPHS_FOLDER) if (path := self.location.fetch(name))]

    def _is_artifact(self) -> bool:
        """A damaged one counts: any two of its config, its manifest and its weights will do."""
        folder = self.location.folder
        if (folder / _WEIGHTS_NAME).exists() or (folder / _INDEX_NAME).exists():
            return False
        return sum((folder / name).exists() for name in (CONFIG_NAME, MANIFEST_NAME, WEIGHTS_FOLDER)) >= 2

    def _need(self, name: str) -> Path:
        path = self.location.folder / name  # a small file came with the first download if there is one
        if path.is_file() or (name.endswith(".safetensors") and self.location.fetch(name)):
            return path
        if self.error is ArtifactError:
            raise ArtifactError(f"The artifact {self.label} has no {name}. Copy or export it again.")
        raise CheckpointError(f"The checkpoint {self.label} has no {name}.")

    def _read_clean(self, path: Path) -> bytes:
        """Text as UTF-8 with no byte order mark, which is all that transformers reads."""
        data = path.read_bytes()
        if path.suffix not in (".json", ".jinja"):
            return data
        try:
            data = decode(data).encode()
        except UnicodeError as cause:
            raise self.error(f"{path.name} of {self.label} is not text: {cause}.") from cause
        if path.suffix == ".json" and path.name not in ("tokenizer.json", "vocab.json"):
            parse_json(data, f"{path.name} of {self.label}", self.error)
        return data

    def _read_saved_config(self) -> NeuronConfig:
        path = self._need(CONFIG_NAME)
        try:
            settings = parse_settings(path.read_bytes(), path)
        except ConfigError as cause:
            raise ArtifactError(str(cause)) from cause
        return NeuronConfig.from_dict(settings)

    def _compare_small_files(self) -> None:
        if self.manifest is None:
            return
        listed = [name for name in self.manifest.files if name == CONFIG_NAME or is_small_file(name)]
        edits = {name: "changed" for name in listed if not self.manifest.matches(name, self._need(name))}
        edits |= {name: "added" for name in self.small_files if name not in listed}
        if edits:
            self.check_json()
        for name, what in edits.items():
            warnings.warn(f"{name} of {self.label} was {what} after export. Using it as it is.", stacklevel=2)

    def _checkpoint_files(self) -> list[str]:
        index = self.location.folder / _INDEX_NAME
        if (self.location.folder / _WEIGHTS_NAME).is_file() or not index.is_file():
            if not self.location.fetch(_WEIGHTS_NAME):
                raise CheckpointError(
                    f"The checkpoint {self.label} has no {_WEIGHTS_NAME} and no {_INDEX_NAME}. "
                    "Only safetensors weights are read."
                )
            return [_WEIGHTS_NAME]
        files = parse_json(index.read_bytes(), str(index), CheckpointError).get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise CheckpointError(f"{index} has no weight_map from tensors to files.")
        return sorted(set(files.values()))
