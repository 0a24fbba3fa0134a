"""Reading weight files a tensor at a time."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .._files import check_not_lfs_pointer, first_bytes
from ..errors import OptimumExtError
from ..quantization.matrix import Matrix, Quantized
from ..quantization.scheme import Scheme
from .names import check_file_magic

FLOATS = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_INTEGERS = {"U8": torch.uint8, "I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64}
_FLOAT8S = {
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
}
DTYPES = FLOATS | _INTEGERS | _FLOAT8S  # by their names in safetensors
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth")
# Pages that were read through a memory map stay resident until it is closed, so a file is reopened after so many bytes.
_PICKLE_REOPEN_BYTES, _SAFETENSORS_REOPEN_BYTES = 256 << 20, 16 << 20
_MAX_HEADER_BYTES = 1 << 27


@dataclass(frozen=True)
class Header:
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it: BF16


class Tensors(Protocol):
    """A model's named tensors, read one at a time. Errors about them have the class `error` and quote `label`."""

    label: str
    error: type[OptimumExtError]
    headers: dict[str, Header]

    def read(self, name: str) -> Tensor:
        """Read a tensor. It is often a view of a mapped file, so it must not be changed in place."""


class SourceTensors(Tensors):
    """The tensors of a checkpoint or an artifact. `headers` and `read` present the quantized ones dequantized."""

    schemes: Mapping[str, Scheme] = {}  # of the matrices that `read_quantized` gives as codes
    dequantized: Mapping[str, str] = {}  # the matrices that are stored quantized but have no scheme, with the reason

    def read_quantized(self, name: str) -> Quantized[Tensor]:
        raise KeyError(name)


def digest_tensor(tensor: Matrix) -> str:
    """Hash a tensor's bytes in row-major order, or the digests of a quantized matrix's parts."""
    if isinstance(tensor, Quantized):
        return xxhash.xxh3_128_hexdigest("".join(map(digest_tensor, tensor.parts.values())).encode())
    return xxhash.xxh3_128_hexdigest(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)


@dataclass
class _MappedFile:
    file: Any  # what safe_open gave
    version: tuple[int, ...]  # tells it from any other file, and from itself after a change
    bytes_read: int = 0


class TensorFiles(SourceTensors):
    """The tensors in safetensors files or torch's pickles. A pickle is never allowed to run code."""

    def __init__(
        self, paths: Sequence[Path], label: str, error: type[OptimumExtError], prefixed: Mapping[str, Path] = {}
    ) -> None:
        """`prefixed` are more files, each by what goes before its tensors' names."""
        self.label, self.error = label, error
        self.headers: dict[str, Header] = {}
        self._paths: dict[str, tuple[Path, str]] = {}  # with the name in that file
        self._unpickled: dict[Path, dict[str, Tensor]] = {}  # only the file that was read last
        self._bytes_read = 0
        self._mapping: _MappedFile | None = None
        for prefix, path in (*(("", path) for path in paths), *prefixed.items()):
            for name, header in self._headers(path).items():  # the last file wins, as in transformers
                self._paths[prefix + name], self.headers[prefix + name] = (path, name), header

    def read(self, name: str) -> Tensor:
        path, name = self._paths[name]
        if path.suffix not in _PICKLE_SUFFIXES:
            return self._read_safetensor(path, name)
        tensor = self._unpickle(path)[name].detach()
        self._bytes_read += tensor.nbytes
        if self._bytes_read > _PICKLE_REOPEN_BYTES and zipfile.is_zipfile(path):  # only a zip file is mapped
            self._unpickled, self._bytes_read = {}, 0
        return tensor

    def _read_safetensor(self, path: Path, name: str) -> Tensor:
        """Small tensors share a mapping, since opening a file parses the header of every tensor in it."""
        with self._reading(path):
            status = path.stat()
            version = status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
            if (mapping := self._mapping) is None or mapping.version != version:
                mapping = _MappedFile(safe_open(path, framework="pt"), version)
            tensor = mapping.file.get_tensor(name)
        mapping.bytes_read += tensor.nbytes
        self._mapping = mapping if mapping.bytes_read < _SAFETENSORS_REOPEN_BYTES else None
        return tensor

    def _headers(self, path: Path) -> dict[str, Header]:
        check_not_lfs_pointer(first_bytes(path), f"{path.name} of {self.label}", self.error)
        check_file_magic(path)
        if path.suffix in _PICKLE_SUFFIXES:
            tensors = self._unpickle(path).items()
            return {name: Header(tuple(t.shape), DTYPE_NAMES.get(t.dtype, str(t.dtype))) for name, t in tensors}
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
        if path not in self._unpickled:
            self._unpickled = {}
            try:
                loaded = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            except pickle.UnpicklingError as cause:
                raise self.error(
                    f"{path.name} of {self.label} can't be read safely: it is damaged, holds more than tensors, or "
                    "dates from before torch 1.6. Download it again, or save its state_dict as safetensors."
                ) from cause
            except Exception as cause:  # a damaged pickle may raise anything
                raise self._damaged(path, cause) from cause
            entries = loaded.items() if isinstance(loaded, dict) else ()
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


def has_format(path: Path, name: str) -> bool:
    """Whether a safetensors file's metadata has this `format`. Nothing is parsed, so a damaged file counts too."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        return size < _MAX_HEADER_BYTES and f'"format":"{name}"'.encode() in file.read(size)
