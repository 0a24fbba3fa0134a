"""The files of a checkpoint or an artifact: fetched when they are needed, and checked against any manifest."""

import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import jinja2
from torch import Tensor

from .._files import check_not_lfs_pointer, decode, first_bytes, parse_json, read_json
from ..checkpoint.location import Location
from ..checkpoint.names import (
    ADAPTER_CONFIG_NAME,
    SENTENCE_MODULES_NAME,
    SMALL_FILES,
    WEIGHT_FILES,
    check_folder_format,
)
from ..checkpoint.tensors import DTYPE_NAMES, Header, SourceTensors, TensorFiles, Tensors
from ..configs.files import CONFIG_NAME, parse_settings
from ..configs.loading import LoadOptions
from ..configs.neuron_config import NeuronConfig
from ..errors import ArtifactError, CheckpointError, ConfigError
from ..quantization.matrix import Quantized, dequantize, describe
from .encryption import Head, SealedFile, SealedTensors, opening_cipher
from .manifest import (
    GRAPHS_FOLDER,
    MANIFEST_NAME,
    REFERENCE_NAME,
    WEIGHTS_FOLDER,
    Manifest,
    QuantizedEntry,
    is_editable,
)

# What is downloaded before it is known whether a repository holds a checkpoint, an adapter or an artifact.
FIRST_FILES = (*SMALL_FILES, "model.safetensors.index.json", ADAPTER_CONFIG_NAME, MANIFEST_NAME, CONFIG_NAME)
_PARALLEL_FETCHES = 4
_COPY_AGAIN = "Copy or export the artifact again."
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")  # transformers' extension to Jinja


def holds_artifact(folder: Path) -> bool:
    """Whether a folder is an artifact, even a damaged one: any two of its config, manifest and folders will do."""
    if any((folder / name).exists() for name in WEIGHT_FILES):
        return False
    parts = (CONFIG_NAME, MANIFEST_NAME, WEIGHTS_FOLDER, GRAPHS_FOLDER, REFERENCE_NAME)
    return sum((folder / name).exists() for name in parts) >= 2


class ModelFolder:
    """Reads a model's files. `manifest` is None for a checkpoint, and `error` is the class of error to raise."""

    def __init__(self, location: Location, label: str) -> None:
        self._location, self._label = location, label
        self.error: type[ArtifactError | CheckpointError] = CheckpointError
        with self.reading():
            if is_artifact := holds_artifact(location.folder):
                self.error = ArtifactError
            self.manifest = Manifest.read(self.fetch(MANIFEST_NAME)) if is_artifact else None

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except PermissionError as cause:
            raise self.error(f"Can't read {cause.filename}: {cause.strerror}.") from cause

    def fetch(self, name: str) -> Path:
        """The path of a file that the model must have."""
        path = self._location.folder / name
        if path.is_file() or (name not in FIRST_FILES and self._location.fetch(name)):
            return path
        if self.error is ArtifactError:
            raise ArtifactError(f"The artifact {self._label} has no {name}. Copy or export it again.")
        if not self._location.has_any(WEIGHT_FILES):
            check_folder_format(self._label, self._location.file_names())
        raise CheckpointError(f"The checkpoint {self._label} has no {name}.")

    def fetch_verified(self, name: str) -> Path:
        """The path of a file that must also match the manifest's digest."""
        path = self.fetch(name)
        if self.manifest and not self.manifest.matches(name, path):
            check_not_lfs_pointer(first_bytes(path), f"{path.name} of {self._label}", ArtifactError)
            advice = f"Delete {path.resolve()} to fetch it again." if self._location.commit else _COPY_AGAIN
            raise ArtifactError(f"{name} of {self._label} doesn't match the manifest's digest. {advice}")
        return path

    def fetch_all_verified(self, names: list[str]) -> dict[str, Path]:
        pool = ThreadPoolExecutor(_PARALLEL_FETCHES)
        try:
            with self.reading():
                return dict(zip(names, pool.map(self.fetch_verified, names), strict=True))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def read_small_files(self, folder: Path) -> dict[str, bytes]:
        paths = [path for pattern in SMALL_FILES for path in sorted(folder.glob(pattern))]
        return {path.relative_to(folder).as_posix(): self.read_small_file(path) for path in paths}

    def read_small_file(self, path: Path) -> bytes:
        """Read a file, giving JSON and templates in plain UTF-8, which is all that transformers reads."""
        data, subject = path.read_bytes(), f"{path.name} of {self._label}"
        try:
            data = decode(data).encode() if path.suffix in (".json", ".jinja") else data
        except UnicodeError as cause:
            raise self.error(f"{subject} is not text: {cause}.") from cause
        if path.suffix == ".json" and path.name not in ("tokenizer.json", "vocab.json"):  # those are slow to parse
            (read_json if path.name == SENTENCE_MODULES_NAME else parse_json)(data, subject, self.error)
        return data

    def read_saved_config(self) -> NeuronConfig:
        path = self.fetch(CONFIG_NAME)
        try:
            settings = parse_settings(path.read_bytes(), path)
        except ConfigError as cause:
            raise ArtifactError(str(cause)) from cause
        try:
            return NeuronConfig.from_dict(settings)
        except ConfigError as cause:
            raise type(cause)(f"In {path}: {cause}") from cause

    def check_edits(self, small_files: Mapping[str, bytes]) -> list[str]:
        """Warn of an artifact's text files that were changed or added, and return their names."""
        if self.manifest is None:
            return []
        sizes = {name: entry.size for name, entry in self.manifest.files.items() if is_editable(name)}
        edits = {name: "changed" for name in sizes if not self.manifest.matches(name, self.fetch(name))}
        edits |= {name: "added" for name in small_files if name not in sizes}
        for name in edits.keys() & small_files.keys():
            _check_not_damaged(name, small_files[name], sizes.get(name), f"{name} of {self._label}")
        for name, what in edits.items():
            warnings.warn(f"{name} of {self._label} was {what} after export. Using it as it is.", stacklevel=2)
        return list(edits)

    def open_weights(self, modules: Collection[str] | None, options: LoadOptions) -> SourceTensors:
        """Open an artifact's weights, of these modules or of all."""
        assert self.manifest is not None
        label, names = self._label, self.manifest.under(WEIGHTS_FOLDER)
        names = [name for name in names if modules is None or Path(name).name.partition(".")[0] in modules]
        tensors: SourceTensors
        if encryption := self.manifest.encryption:
            cipher = opening_cipher(encryption.scheme, options, label)
            head = Head("weights", encryption.scheme, bytes.fromhex(encryption.id))
            paths = self.fetch_all_verified(names)
            files = [SealedFile(path, cipher, head, name, f"{name} of {label}") for name, path in paths.items()]
            tensors = SealedTensors(files, label)
        else:
            tensors = TensorFiles(list(self.fetch_all_verified(names).values()), label, self.error)
        return QuantizedFiles(tensors, self.manifest.quantized) if self.manifest.quantized else tensors


def _check_not_damaged(name: str, data: bytes, exported_size: int | None, label: str) -> None:
    """Tell a user's edit from a copy that was cut short."""
    if name.endswith(".json"):
        read_json(data, label, ArtifactError)
    elif not data.strip():
        raise ArtifactError(f"{label} is empty. {_COPY_AGAIN}")
    elif name.endswith((".jinja", ".py")):
        try:
            if name.endswith(".py"):
                compile(data, name, "exec")
            else:
                template = _GENERATION_TAG.sub("", data.decode())
                jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(template)
        except (jinja2.TemplateSyntaxError, SyntaxError, ValueError) as cause:
            raise ArtifactError(f"{label} is not valid at line {getattr(cause, 'lineno', 1)}: {cause}") from cause
    elif exported_size is not None and (not name.endswith(".txt") or len(data) < exported_size - 1):
        raise ArtifactError(f"{label} doesn't match the manifest's digest. {_COPY_AGAIN}")  # nobody edits a vocabulary


class QuantizedFiles(SourceTensors):
    """An artifact's tensors, where a quantized matrix is stored as NAME.codes, NAME.scales and perhaps NAME.zeros."""

    def __init__(self, files: Tensors, entries: Sequence[QuantizedEntry]) -> None:
        self.label, self.error, self._files, self.headers = files.label, files.error, files, dict(files.headers)
        self._entries = {name: entry for entry in entries for name in entry.tensors if f"{name}.codes" in self.headers}
        self.schemes = {name: entry.scheme for name, entry in self._entries.items()}
        for name, entry in self._entries.items():
            shape = (*self.headers[f"{name}.codes"].shape[:1], entry.depth)
            for part, (sizes, dtype) in describe(entry.scheme, shape).parts.items():
                if (found := self.headers.pop(f"{name}.{part}", None)) != Header(sizes, DTYPE_NAMES[dtype]):
                    state = f"is {found.dtype} {list(found.shape)}" if found else "is missing"
                    raise self.error(
                        f"{name}.{part} of {self.label} {state}, but its manifest calls for {DTYPE_NAMES[dtype]} "
                        f"{list(sizes)}. {_COPY_AGAIN}"
                    )
            self.headers[name] = Header(shape, "F32")

    def read(self, name: str) -> Tensor:
        return dequantize(self.read_quantized(name)) if name in self._entries else self._files.read(name)

    def read_quantized(self, name: str) -> Quantized[Tensor]:
        entry = self._entries[name]
        parts = describe(entry.scheme, self.headers[name].shape).parts
        return Quantized(entry.scheme, entry.depth, *(self._files.read(f"{name}.{part}") for part in parts))
