"""Reading text however it was saved, and writing so that a failure loses nothing."""

import errno
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import DestinationError, DiskFullError, InputError, OptimumExtError

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def decode(data: bytes, strict: bool = True) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, and drop a byte order mark. Unless strict, a stray byte becomes a surrogate."""
    encoding = json.detect_encoding(data)
    return data.decode(encoding, "surrogateescape" if not strict and encoding.startswith("utf-8") else "strict")


def with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, what: str, strict: bool = True) -> str:
    """A user's file, with every line ending as a line feed."""
    try:
        return with_line_feeds(decode(path.read_bytes(), strict))
    except OSError as cause:
        raise InputError(f"{what} {path} can't be read: {cause.strerror}.") from cause
    except UnicodeError as cause:
        raise InputError(f"{what} {path} is not text in UTF-8 or UTF-16: {cause}. Save it as UTF-8.") from cause


def parse_json(data: bytes, name: str, error: type[OptimumExtError]) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except ValueError as cause:
        raise error(f"{name} is not valid JSON: {cause}.") from cause
    if not isinstance(value, dict):
        raise error(f"{name} must hold a JSON object, not a {type(value).__name__}.")
    return value


def dump_json(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def is_disk_full(cause: BaseException) -> bool:
    """Whether the cause is a full disk, which other programs report only as text."""
    return getattr(cause, "errno", None) in _FULL or any(os.strerror(code) in str(cause) for code in _FULL)


@contextmanager
def writing(destination: Path, advice: str = "choose another place") -> Iterator[None]:
    """Turn the system's errors in writing to the destination into ours."""
    try:
        yield
    except OptimumExtError:
        raise
    except OSError as cause:
        reason = cause.strerror or cause
        if is_disk_full(cause):
            raise DiskFullError(
                f"The disk of {destination} is full ({reason}). Free some space or {advice}."
            ) from cause
        raise DestinationError(f"Can't write to {destination} ({reason}). Fix that or {advice}.") from cause


def check_writable(path: Path) -> None:
    """Before the work that is to end in this file."""
    with writing(path):
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if path.exists() and not path.is_file():
            raise DestinationError(f"{path} is a folder or a device, not a plain file. Choose another name.")
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise DestinationError(f"Can't write to {path}: {folder} is no writable folder. Choose another place.")


def write_synced(path: Path, data: bytes | bytearray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def replace_file(path: Path, data: bytes | bytearray) -> None:
    """Leave at `path` the old file or the new one, whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        try:
            write_synced(partial, data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
