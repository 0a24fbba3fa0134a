"""An encrypted safetensors file: its header, and then each tensor, in pieces that are sealed one by one.

So a tensor can be read alone, straight into its memory. docs/artifact.md has the layout.
"""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

import torch
from torch import Tensor

from ..errors import ArtifactError, OptimumExtError
from .ciphers import Cipher, Piece, Scheme
from .tensors import FLOATS, Header

SUFFIX = ".enc"
ID_BYTES = 16
Kind = Literal["weights", "prefix"]

_MAGIC, _VERSION = b"OEXTENC", 1
_KINDS: dict[bytes, Kind] = {b"W": "weights", b"P": "prefix"}
_SCHEMES: dict[bytes, Scheme] = {b"K": "aes-256-gcm", b"C": "custom"}
_HEAD_BYTES = len(_MAGIC) + 3 + ID_BYTES
_PIECE_BYTES = 4 << 20
_DTYPES = FLOATS | {"U8": torch.uint8}


class Head(NamedTuple):
    kind: Kind
    scheme: Scheme
    id: bytes  # one for all the files that were written together

    @classmethod
    def of(cls, path: Path) -> "Head | None":
        with path.open("rb") as file:
            data = file.read(_HEAD_BYTES)
        version, kind, scheme = (data[at : at + 1] for at in range(len(_MAGIC), len(_MAGIC) + 3))
        if not data.startswith(_MAGIC):
            return None
        if version > bytes([_VERSION]):
            raise ArtifactError(f"{path} is encrypted in format {version[0]}, which is newer. Upgrade optimum-ext.")
        return cls(_KINDS[kind], _SCHEMES[scheme], data[-ID_BYTES:]) if kind in _KINDS and scheme in _SCHEMES else None

    def to_bytes(self) -> bytes:
        letters = {value: letter for letter, value in (*_KINDS.items(), *_SCHEMES.items())}
        return _MAGIC + bytes([_VERSION]) + letters[self.kind] + letters[self.scheme] + self.id


def seal(data: bytes, cipher: Cipher, head: Head, name: str) -> bytearray:
    """`data` is a safetensors file. It opens only under this name."""
    end = 8 + int.from_bytes(data[:8], "little")
    sealed, spans = bytearray(head.to_bytes()), [(0, end)]
    spans += [(end + start, end + stop) for own in _spans(data[:end]).values() for start, stop in own]
    for index, (start, stop) in enumerate(spans):
        piece = cipher.seal(memoryview(data)[start:stop], _context(head, name, index))
        sealed += len(piece).to_bytes(8, "little")
        sealed += piece
    return sealed


class SealedFile:
    def __init__(self, path: Path, cipher: Cipher, head: Head, name: str, label: str) -> None:
        self._path, self._cipher, self._head, self._name, self._label = path, cipher, head, name, label
        with path.open("rb") as file:
            self._places = list(_places(file))
        self._header = bytes(self._open(0))
        self.layouts = {name: own for name, own in json.loads(self._header[8:]).items() if name != "__metadata__"}
        self._pieces, count = dict[str, range](), 1
        for tensor, spans in _spans(self._header).items():
            self._pieces[tensor], count = range(count, count + len(spans)), count + len(spans)

    def read(self, name: str) -> Tensor:
        layout = self.layouts[name]
        tensor, at = torch.empty(layout["shape"], dtype=_DTYPES[layout["dtype"]], device="cpu"), 0
        memory = tensor.view(-1).view(torch.uint8).numpy().data
        for piece in map(self._open, self._pieces[name]):
            memory[at : (at := at + len(piece))] = piece
        return tensor

    def read_all(self) -> bytes:
        """The safetensors file."""
        return b"".join([self._header, *(self._open(index) for own in self._pieces.values() for index in own)])

    def _open(self, index: int) -> Piece:
        if index >= len(self._places):
            raise ArtifactError(f"{self._label} is cut short.")
        (start, size), context = self._places[index], _context(self._head, self._name, index)
        with self._path.open("rb") as file:
            file.seek(start)
            sealed = file.read(size)
        try:
            piece = self._cipher.open(sealed, context)
        except ArtifactError as cause:
            raise ArtifactError(f"{self._label} can't be decrypted: {cause}") from cause
        if piece is None:
            raise ArtifactError(f"{self._label} can't be decrypted: {self._cipher.blame}, or the file was altered.")
        return piece


class SealedTensors:
    """An encrypted artifact's weights."""

    error: type[OptimumExtError] = ArtifactError

    def __init__(self, files: Sequence[SealedFile], label: str) -> None:
        self.label, self._files = label, {name: file for file in files for name in file.layouts}
        layouts = {name: file.layouts[name] for name, file in self._files.items()}
        self.headers = {name: Header(tuple(own["shape"]), own["dtype"]) for name, own in layouts.items()}

    def read(self, name: str) -> Tensor:
        return self._files[name].read(name)


def _spans(header: bytes) -> dict[str, list[tuple[int, int]]]:
    """Each tensor's pieces within the data that follows a safetensors header, in their order there."""
    offsets = {name: own["data_offsets"] for name, own in json.loads(header[8:]).items() if name != "__metadata__"}
    return {
        name: [(at, min(at + _PIECE_BYTES, stop)) for at in range(start, stop, _PIECE_BYTES)]
        for name, (start, stop) in sorted(offsets.items(), key=lambda item: item[1])
    }


def _places(file: BinaryIO) -> Iterator[tuple[int, int]]:
    """Each whole piece's start and size."""
    end, at = os.fstat(file.fileno()).st_size, _HEAD_BYTES
    while at + 8 + (size := int.from_bytes(os.pread(file.fileno(), 8, at), "little")) <= end:
        yield at + 8, size
        at += 8 + size


def _context(head: Head, name: str, index: int) -> bytes:
    return head.to_bytes() + index.to_bytes(8, "little") + name.encode()
