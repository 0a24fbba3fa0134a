"""What encrypts a piece of a file: AES-256-GCM under a key file, or a user's own pair of functions."""

import base64
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, Protocol

import xxhash
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from .._files import decode
from ..configs.functions import Function, resolve
from ..configs.loading import LoadOptions
from ..errors import ArtifactError, InputError

Scheme = Literal["aes-256-gcm", "custom"]
Piece = bytes | memoryview

_KEY_BYTES, _NONCE_BYTES, _DIGEST_BYTES = 32, 12, 16
_LONGEST_KEY_FILE = 1024


class Cipher(Protocol):
    """A piece opens only in the context that it was sealed in, so none can be moved or swapped."""

    scheme: Scheme
    blame: str  # for a piece that won't open

    def seal(self, piece: Piece, context: bytes) -> bytes: ...
    def open(self, sealed: bytes, context: bytes) -> Piece | None: ...


class KeyCipher:
    scheme: Scheme = "aes-256-gcm"

    def __init__(self, key_file: str) -> None:
        self._aead, self.blame = AESGCM(_read_key(key_file)), f"key_file={key_file!r} is the wrong key"

    def seal(self, piece: Piece, context: bytes) -> bytes:
        return (nonce := os.urandom(_NONCE_BYTES)) + self._aead.encrypt(nonce, piece, context)

    def open(self, sealed: bytes, context: bytes) -> Piece | None:
        with suppress(InvalidTag, ValueError):
            return self._aead.decrypt(sealed[:_NONCE_BYTES], memoryview(sealed)[_NONCE_BYTES:], context)
        return None


class OwnCipher:
    """The functions need only be inverses: a digest inside each piece shows a wrong key."""

    scheme: Scheme = "custom"
    blame = "decrypt doesn't undo what encrypted it"

    def __init__(self, encrypt: Function | None, decrypt: Function | None) -> None:
        self._encrypt = resolve(encrypt, "encrypt") if encrypt else None
        self._decrypt = resolve(decrypt, "decrypt") if decrypt else None

    def seal(self, piece: Piece, context: bytes) -> bytes:
        plain = _digest(piece, context) + piece
        if (sealed := _call(self._encrypt, "encrypt", plain, InputError)) == plain:
            raise InputError("encrypt returned its input as it was, so nothing would be encrypted.")
        return sealed

    def open(self, sealed: bytes, context: bytes) -> Piece | None:
        plain = memoryview(_call(self._decrypt, "decrypt", sealed, ArtifactError))
        piece = plain[_DIGEST_BYTES:]
        return piece if plain[:_DIGEST_BYTES] == _digest(piece, context) else None


def opening_cipher(scheme: Scheme, options: LoadOptions, label: str) -> Cipher:
    if scheme == KeyCipher.scheme and options.key_file is not None:
        return KeyCipher(options.key_file)
    if scheme == OwnCipher.scheme and options.decrypt is not None:
        return OwnCipher(None, options.decrypt)
    means = "a key. Give its file as key_file" if scheme == KeyCipher.scheme else "a function. Give its twin as decrypt"
    raise ArtifactError(f"{label} is encrypted with {means}.")


def sealing_cipher(options: LoadOptions, opened_with: Scheme | None) -> Cipher | None:
    """For what a model writes. What came encrypted is never written plain."""
    if options.encrypt is not None:
        if options.key_file is not None and opened_with != KeyCipher.scheme:
            raise InputError("key_file and encrypt are two ways to encrypt. Give one.")
        return OwnCipher(options.encrypt, None)
    if options.key_file is not None:
        return KeyCipher(options.key_file)
    if opened_with is not None:
        raise InputError("This model is encrypted, and so is all that it saves. Give encrypt or key_file as well.")
    return None


def _read_key(name: str) -> bytes:
    """32 bytes, or those in hexadecimal or base64."""
    try:
        with Path(name).expanduser().open("rb") as file:
            data = file.read(_LONGEST_KEY_FILE)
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


def _call(function: Callable[[bytes], bytes] | None, name: str, data: bytes, error: type[Exception]) -> bytes:
    assert function is not None
    try:
        result = function(data)
    except Exception as cause:
        raise error(f"{name} raised {cause!r:.200}.") from cause
    if not isinstance(result, bytes | bytearray | memoryview):
        raise InputError(f"{name} must return bytes, not a {type(result).__name__}.")
    return bytes(result)
