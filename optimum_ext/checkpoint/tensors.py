"""Reading weight files a tensor at a time."""

import pickle
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import OptimumExtError
from ..quantization.matrix import Matrix, Quantized
from ..quantization.scheme import Scheme
from .formats import check_file_magic

FLOATS = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth")
_LFS_POINTER = b"version https://git-lfs"
# What has been read through a mapping of a file stays in memory until the file is mapped anew, after so many bytes.
_BYTES_A_PICKLE_MAPPING, _BYTES_A_SAFETENSORS_MAPPING = 256 << 20, 16 << 20


@dataclass(frozen=True)
class Header:
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it: BF16


class Tensors(Protocol):
    label: str
    error: type[OptimumExtError]
    headers: dict[str, Header]

    def read(self, name: str) -> Tensor:
        """Often a view of a file, so not to be changed in place. Dropping it gives the memory back."""


@runtime_checkable
class QuantizedTensors(Tensors, Protocol):
    """In `headers` and for `read`, a quantized matrix is the floats that it stands for."""

    schemes: dict[str, Scheme]

    def read_quantized(self, name: str) -> Quantized[Tensor]: ...


def digest_tensor(tensor: Matrix) -> str:
    """Of the bytes of its values, in row-major order, or of its parts' digests."""
    if isinstance(tensor, Quantized):
        return xxhash.xxh3_128_hexdigest("".join(map(digest_tensor, tensor.parts.values())).encode())
    return xxhash.xxh3_128_hexdigest(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)


def check_not_lfs_pointer(path: Path, label: str, error: type[OptimumExtError]) -> None:
    beginning = b""
    with suppress(OSError), path.open("rb") as file:
        beginning = file.read(len(_LFS_POINTER))
    check_not_lfs_content(beginning, f"{path.name} of {label}", error)


def check_not_lfs_content(data: bytes, subject: str, error: type[OptimumExtError]) -> None:
    if data.startswith(_LFS_POINTER):
        raise error(f"{subject} is only a Git LFS pointer. Run `git lfs pull` there.")


@dataclass
class _Mapping:
    """An open safetensors file."""

    file: Any
    version: tuple[int, ...]  # tells it from any other file, and from itself after a change
    bytes_read: int = 0


class TensorFiles:
    """Safetensors, or torch's pickles, of which nothing but tensors is ever built."""

    def __init__(self, paths: Sequence[Path], label: str, error: type[OptimumExtError]) -> None:
        self.label, self.error = label, error
        self.headers: dict[str, Header] = {}
        self._paths: dict[str, Path] = {}
        self._unpickled: dict[Path, dict[str, Tensor]] = {}  # the last file alone
        self._bytes_read = 0
        self._mapping: _Mapping | None = None
        for path in paths:
            for name, header in self._headers(path).items():
                self._paths[name], self.headers[name] = path, header  # the last file wins, as in transformers

    def read(self, name: str) -> Tensor:
        path = self._paths[name]
        if path.suffix not in _PICKLE_SUFFIXES:
            return self._read_safetensor(path, name)
        tensor = self._unpickle(path)[name].detach()
        self._bytes_read += tensor.nbytes
        if self._bytes_read > _BYTES_A_PICKLE_MAPPING and zipfile.is_zipfile(path):
            self._unpickled, self._bytes_read = {}, 0
        return tensor

    def _read_safetensor(self, path: Path, name: str) -> Tensor:
        """Small tensors share a mapping, since opening a file parses the header of every tensor in it."""
        with self._reading(path):
            status = path.stat()
            version = status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
            if (mapping := self._mapping) is None or mapping.version != version:
                mapping = _Mapping(safe_open(path, framework="pt"), version)
            tensor = mapping.file.get_tensor(name)
        mapping.bytes_read += tensor.nbytes
        self._mapping = mapping if mapping.bytes_read < _BYTES_A_SAFETENSORS_MAPPING else None
        return tensor

    def _headers(self, path: Path) -> dict[str, Header]:
        check_not_lfs_pointer(path, self.label, self.error)
        check_file_magic(path)
        if path.suffix in _PICKLE_SUFFIXES:
            names = {dtype: name for name, dtype in FLOATS.items()}
            tensors = self._unpickle(path).items()
            return {name: Header(tuple(t.shape), names.get(t.dtype, str(t.dtype))) for name, t in tensors}
        with self._reading(path), safe_open(path, framework="pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118  (not a dict)
            return {name: Header(tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (SafetensorError, OSError) as cause:
            raise self._damaged(path, cause) from cause

    def _unpickle(self, path: Path) -> dict[str, Tensor]:
        """Mapped, but for files from before torch 1.6, which can only be read whole."""
        if path not in self._unpickled:
            self._unpickled = {}
            try:
                held = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            except pickle.UnpicklingError as cause:
                if "not in the zipfile format" in str(cause):
                    raise self.error(
                        f"{path.name} of {self.label} is damaged, or has the format from before torch 1.6, which torch "
                        f"{torch.__version__} can't read safely. Save it as safetensors, or use torch 2.13."
                    ) from cause
                raise self.error(
                    f"{path.name} of {self.label} is damaged, or holds more than tensors, which would mean running "
                    "its code. Download it again, or save its state_dict as safetensors."
                ) from cause
            except Exception as cause:  # a damaged pickle may raise anything
                raise self._damaged(path, cause) from cause
            entries = held.items() if isinstance(held, dict) else ()
            tensors = {name: value for name, value in entries if isinstance(name, str) and isinstance(value, Tensor)}
            if not tensors:
                raise self.error(f"{path.name} of {self.label} is not a state_dict: it must map names to tensors.")
            self._unpickled = {path: tensors}
        return self._unpickled[path]

    def _damaged(self, path: Path, cause: Exception) -> OptimumExtError:
        reason = str(cause).partition(". ")[0] or type(cause).__name__
        return self.error(
            f"{path.name} of {self.label} is damaged or unreadable ({reason}). Copy or download it again."
        )


_LONGEST_HEADER = 1 << 27


def has_format(path: Path, name: str) -> bool:
    """Whether the file's metadata has this `format`. The header isn't parsed, so a damaged file counts too."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        return size < _LONGEST_HEADER and f'"format":"{name}"'.encode() in file.read(size)
