"""Encrypted safetensors files, sealed piece by piece with AES-256-GCM or with a user's pair of functions."""

import base64
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple, Protocol

import torch
import xxhash
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from torch import Tensor

from .._files import decode
from ..checkpoint.tensors import DTYPES, Header, SourceTensors
from ..configs.loading import Function, LoadOptions, import_function
from ..errors import ArtifactError, InputError
from .manifest import CipherName

Kind = Literal["weights", "prefix"]
Piece = bytes | memoryview

_KEY_BYTES, _NONCE_BYTES, _DIGEST_BYTES = 32, 12, 16
_MAX_KEY_FILE_BYTES = 1024
SUFFIX = ".enc"
ID_BYTES = 16
_MAGIC, _VERSION = b"OEXTENC", 1
_KINDS: dict[bytes, Kind] = {b"W": "weights", b"P": "prefix"}
_SCHEMES: dict[bytes, CipherName] = {b"K": "aes-256-gcm", b"C": "custom"}
_HEAD_BYTES = len(_MAGIC) + 3 + ID_BYTES
_PIECE_BYTES = 4 << 20


class Cipher(Protocol):
    """A piece opens only in the context that it was sealed in, so none can be moved or swapped."""

    scheme: CipherName
    likely_cause: str  # of a piece that won't open, for the error

    def seal(self, piece: Piece, context: bytes) -> bytes: ...
    def open(self, sealed: bytes, context: bytes) -> Piece | None: ...


class KeyCipher:
    scheme: CipherName = "aes-256-gcm"

    def __init__(self, key_file: str) -> None:
        self._aead, self.likely_cause = AESGCM(_read_key(key_file)), f"key_file={key_file!r} is the wrong key"

    def seal(self, piece: Piece, context: bytes) -> bytes:
        return (nonce := os.urandom(_NONCE_BYTES)) + self._aead.encrypt(nonce, piece, context)

    def open(self, sealed: bytes, context: bytes) -> Piece | None:
        with suppress(InvalidTag, ValueError):
            return self._aead.decrypt(sealed[:_NONCE_BYTES], memoryview(sealed)[_NONCE_BYTES:], context)
        return None


class CustomCipher:
    """A user's encrypt function, which only seals, or decrypt function, which only opens."""

    scheme: CipherName = "custom"
    likely_cause = "decrypt doesn't undo what encrypted it"

    def __init__(self, function: Function, option: str) -> None:
        self._function, self._option = import_function(function, option), option

    def seal(self, piece: Piece, context: bytes) -> bytes:
        plain = _digest(piece, context) + piece  # so that a wrong key shows
        if (sealed := self._call(plain, InputError)) == plain:
            raise InputError("encrypt returned its input as it was, so nothing would be encrypted.")
        return sealed

    def open(self, sealed: bytes, context: bytes) -> Piece | None:
        plain = memoryview(self._call(sealed, ArtifactError))
        piece = plain[_DIGEST_BYTES:]
        return piece if plain[:_DIGEST_BYTES] == _digest(piece, context) else None

    def _call(self, data: bytes, error: type[Exception]) -> bytes:
        try:
            result = self._function(data)
        except Exception as cause:
            raise error(f"{self._option} raised {cause!r:.200}.") from cause
        if not isinstance(result, bytes | bytearray | memoryview):
            raise InputError(f"{self._option} must return bytes, not a {type(result).__name__}.")
        return bytes(result)


def opening_cipher(scheme: CipherName, options: LoadOptions, label: str) -> Cipher:
    if scheme == KeyCipher.scheme and options.key_file is not None:
        return KeyCipher(options.key_file)
    if scheme == CustomCipher.scheme and options.decrypt is not None:
        return CustomCipher(options.decrypt, "decrypt")
    means = "a key. Give its file as key_file" if scheme == KeyCipher.scheme else "a function. Give its twin as decrypt"
    raise ArtifactError(f"{label} is encrypted with {means}.")


def sealing_cipher(options: LoadOptions, opened_with: CipherName | None) -> Cipher | None:
    """The cipher for what a model saves, if any. A model that was loaded encrypted never saves plain files."""
    if options.encrypt is not None:
        if options.key_file is not None and opened_with != KeyCipher.scheme:
            raise InputError("key_file and encrypt are two ways to encrypt. Give one.")
        return CustomCipher(options.encrypt, "encrypt")
    if options.key_file is not None:
        return KeyCipher(options.key_file)
    if opened_with is not None:
        raise InputError("This model is encrypted, and so is all that it saves. Give encrypt or key_file as well.")
    return None


def _read_key(name: str) -> bytes:
    """Read a key of 32 bytes: raw, or in hexadecimal or base64."""
    try:
        with Path(name).expanduser().open("rb") as file:
            data = file.read(_MAX_KEY_FILE_BYTES)
    except (OSError, ValueError) as cause:
        raise InputError(f"key_file={name!r} can't be read: {getattr(cause, 'strerror', cause)}.") from cause
    is_short_line = re.fullmatch(rb"[ -~]{0,31}\r?\n", data)  # whose end would pass for part of the key
    if len(data) >= _KEY_BYTES and data[_KEY_BYTES:] in (b"", b"\n", b"\r\n") and not is_short_line:
        return data[:_KEY_BYTES]
    readers: tuple[Callable[[str], bytes], ...] = (bytes.fromhex, base64.urlsafe_b64decode)
    for read in readers:
        with suppress(ValueError):
            if len(key := read(decode(data).strip())) == _KEY_BYTES:
                return key
    raise InputError(
        f"key_file={name!r} should hold {_KEY_BYTES} bytes, as they are or in hexadecimal or base64. "
        f"Make one with `openssl rand {_KEY_BYTES} > FILE`."
    )


def _digest(piece: Piece, context: bytes) -> bytes:
    state = xxhash.xxh3_128(context)
    state.update(piece)
    return state.digest()


class Head(NamedTuple):
    """The plain bytes that an encrypted file begins with."""

    kind: Kind
    scheme: CipherName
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
    """Encrypt the safetensors file `data`. It can be decrypted only under this `name`."""
    end = 8 + int.from_bytes(data[:8], "little")
    sealed, spans = bytearray(head.to_bytes()), [(0, end)]
    spans += [(end + start, end + stop) for tensor in _spans(data[:end]).values() for start, stop in tensor]
    for index, (start, stop) in enumerate(spans):
        piece = cipher.seal(memoryview(data)[start:stop], _context(head, name, index))
        sealed += len(piece).to_bytes(8, "little")
        sealed += piece
    return sealed


class SealedFile:
    """An encrypted safetensors file, decrypted a piece at a time."""

    def __init__(self, path: Path, cipher: Cipher, head: Head, name: str, label: str) -> None:
        self._path, self._cipher, self._head, self._name, self._label = path, cipher, head, name, label
        with path.open("rb") as file:
            self._piece_ranges = list(_piece_ranges(file))
        self._header = bytes(self._open(0))
        self.headers = {
            name: Header(tuple(entry["shape"]), entry["dtype"]) for name, entry in _entries(self._header).items()
        }
        self._pieces, count = dict[str, range](), 1
        for tensor, spans in _spans(self._header).items():
            self._pieces[tensor], count = range(count, count + len(spans)), count + len(spans)

    def read(self, name: str) -> Tensor:
        header = self.headers[name]
        tensor = torch.empty(header.shape, dtype=DTYPES[header.dtype], device="cpu")
        memory, at = tensor.view(-1).view(torch.uint8).numpy().data, 0
        for piece in map(self._open, self._pieces[name]):
            memory[at : at + len(piece)] = piece
            at += len(piece)
        return tensor

    def read_all(self) -> bytes:
        """Decrypt the whole safetensors file."""
        return b"".join([self._header, *(self._open(index) for pieces in self._pieces.values() for index in pieces)])

    def _open(self, index: int) -> Piece:
        if index >= len(self._piece_ranges):
            raise ArtifactError(f"{self._label} is cut short.")
        (start, size), context = self._piece_ranges[index], _context(self._head, self._name, index)
        with self._path.open("rb") as file:
            file.seek(start)
            sealed = file.read(size)
        try:
            piece = self._cipher.open(sealed, context)
        except ArtifactError as cause:
            raise ArtifactError(f"{self._label} can't be decrypted: {cause}") from cause
        if piece is None:
            raise ArtifactError(
                f"{self._label} can't be decrypted: {self._cipher.likely_cause}, or the file was altered."
            )
        return piece


class SealedTensors(SourceTensors):
    """An encrypted artifact's weights."""

    def __init__(self, files: Sequence[SealedFile], label: str) -> None:
        self.label, self.error = label, ArtifactError
        self._files = {name: file for file in files for name in file.headers}
        self.headers = {name: file.headers[name] for name, file in self._files.items()}

    def read(self, name: str) -> Tensor:
        return self._files[name].read(name)


def _entries(header: bytes) -> dict[str, Any]:
    return {name: entry for name, entry in json.loads(header[8:]).items() if name != "__metadata__"}


def _spans(header: bytes) -> dict[str, list[tuple[int, int]]]:
    """Each tensor's pieces within the data that follows a safetensors header, in their order there."""
    offsets = {name: entry["data_offsets"] for name, entry in _entries(header).items()}
    return {
        name: [(at, min(at + _PIECE_BYTES, stop)) for at in range(start, stop, _PIECE_BYTES)]
        for name, (start, stop) in sorted(offsets.items(), key=lambda item: item[1])
    }


def _piece_ranges(file: BinaryIO) -> Iterator[tuple[int, int]]:
    """Each whole piece's start and size."""
    end, at = os.fstat(file.fileno()).st_size, _HEAD_BYTES
    while at + 8 + (size := int.from_bytes(os.pread(file.fileno(), 8, at), "little")) <= end:
        yield at + 8, size
        at += 8 + size


def _context(head: Head, name: str, index: int) -> bytes:
    return head.to_bytes() + index.to_bytes(8, "little") + name.encode()
