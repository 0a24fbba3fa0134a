"""manifest.json: the format's version, and each file's size and digest."""

from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

import xxhash
from pydantic import BaseModel, Field, PositiveInt, ValidationError, field_validator, model_validator

from .._files import dump_json, parse_json
from .._version import __version__
from ..checkpoint.names import is_small_file
from ..configs.files import CONFIG_NAME
from ..configs.precision import Quantization
from ..errors import ArtifactError
from ..quantization.scheme import Scheme

MANIFEST_NAME = "manifest.json"
FORMAT_NAME, FORMAT_VERSION = "optimum-ext", 1
WEIGHTS_FOLDER, GRAPHS_FOLDER = "weights", "graphs"
REFERENCE_NAME = "reference/logits.safetensors"
KV_SCALES_NAME = "kv_scales.safetensors"
TORCH_OPS = "ops left to torch"  # in a toolchain's record, if its programs have any that lack a kernel
_MAX_PATH_BYTES = 255

CipherName = Literal["aes-256-gcm", "custom"]
Platform = Annotated[str, Field(pattern=r"^\w+/\w+$")]  # names a folder of graphs, such as cpu/avx2


def digest(data: bytes | bytearray) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest_file(path: Path) -> str:
    state, buffer = xxhash.xxh3_128(), memoryview(bytearray(1 << 19))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            state.update(buffer[:count])
    return state.hexdigest()


def is_editable(name: str) -> bool:
    """Whether a user may edit this file of an artifact. A change to any other is damage."""
    return name == CONFIG_NAME or is_small_file(name)


class Entry(BaseModel):
    size: int
    xxh3_128: str


class Provenance(BaseModel):
    """The options of loading that, with the config's checkpoint_id and checkpoint_revision, give the source again."""

    subfolder: str | None = None
    weight_file: str | None = None
    base_model: str | None = None
    base_revision: str | None = None
    config_overrides: list[dict[str, Any]] = []  # in the order in which they were applied


class QuantizedEntry(BaseModel):
    """Matrices that have one scheme and one length of row."""

    kind: Quantization
    group: PositiveInt
    has_zeros: bool
    wide_scales: bool
    depth: PositiveInt
    tensors: list[str]

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.kind, self.group, self.has_zeros, self.wide_scales)


class Encryption(BaseModel):
    scheme: CipherName
    id: Annotated[str, Field(pattern="^[0-9a-f]{32}$")]


class Pin(BaseModel):
    """The checkpoint on the Hub that an artifact without weights takes them from."""

    id: str
    commit: Annotated[str, Field(pattern="^[0-9a-f]{40}$")]


class Validation(BaseModel):
    """The check that the export passed."""

    against_checkpoint: bool
    ran_on: str
    positions: int
    worst_error: float
    mean_kl: float | None  # these two are None unless the outputs are logits over the vocabulary
    top1_agreement: float | None
    quantization_kl: float | None = None  # from the checkpoint, if the export quantized it


class Manifest(BaseModel):
    format: str = FORMAT_NAME
    format_version: int = FORMAT_VERSION
    written_by: str = __version__
    toolchains: dict[Platform, dict[str, str]] = {}  # what each folder of graphs was built with
    provenance: Provenance = Provenance()
    quantized: list[QuantizedEntry] = []
    calibration_tokens: int = 0  # of the text that the 4-bit matrices were quantized with
    encryption: Encryption | None = None
    checkpoint: Pin | None = None
    validation: Validation | None = None
    files: dict[str, Entry]

    @field_validator("files")
    @classmethod
    def _stay_inside(cls, files: dict[str, Entry]) -> dict[str, Entry]:
        for name in files:
            if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or "\0" in name:
                raise ValueError(f"{name!r} lies outside the artifact")
            if len(name.encode(errors="replace")) > _MAX_PATH_BYTES:
                raise ValueError(f"{name:.40}... is too long a path")
        return files

    @model_validator(mode="after")
    def _have_one_origin(self) -> "Manifest":
        if self.encryption and self.checkpoint:
            raise ValueError("it has encrypted weights, and also takes them from a checkpoint")
        return self

    @classmethod
    def read(cls, path: Path) -> "Manifest":
        data: dict[str, Any] = parse_json(path.read_bytes(), str(path), ArtifactError)
        version = data.get("format_version")
        if data.get("format") != FORMAT_NAME or not isinstance(version, int) or version < 1:
            raise ArtifactError(f"{path} is not the manifest of an {FORMAT_NAME} artifact.")
        if version > FORMAT_VERSION:
            raise ArtifactError(
                f"{path.parent} has format {version}, but this version reads up to {FORMAT_VERSION}. "
                "Upgrade optimum-ext."
            )
        try:
            return cls.model_validate(data)
        except ValidationError as cause:
            problem = cause.errors()[0]
            where = ".".join(map(str, problem["loc"])) or "its top"
            raise ArtifactError(f"{path} is damaged at {where}: {problem['msg']}. Export to a new folder.") from None

    def to_bytes(self) -> bytes:
        return dump_json(self.model_dump())

    def record(self, name: str, data: bytes | bytearray) -> None:
        self.files[name] = Entry(size=len(data), xxh3_128=digest(data))

    def under(self, folder: str) -> list[str]:
        return [name for name in self.files if name.startswith(f"{folder}/")]

    def matches(self, name: str, path: Path) -> bool:
        entry = self.files[name]
        return path.stat().st_size == entry.size and digest_file(path) == entry.xxh3_128
