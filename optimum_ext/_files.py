"""Reading text however it was saved, and writing so that a failure loses nothing."""

import errno
import io
import json
import os
import secrets
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .errors import DestinationError, DiskFullError, InputError, OptimumExtError

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ACL = "system.posix_acl_access"
_LFS_POINTER = b"version https://git-lfs"


def decode(data: bytes, strict: bool = True) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, and drop a byte order mark. Unless strict, a stray byte becomes a surrogate."""
    encoding = json.detect_encoding(data)
    return data.decode(encoding, "surrogateescape" if not strict and encoding.startswith("utf-8") else "strict")


def with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, what: str, strict: bool = True) -> str:
    """Read a user's text file, with every line ending as a line feed. `what` names it in errors."""
    with _reading_text(path, what):
        return with_line_feeds(decode(path.read_bytes(), strict))


def read_lines(path: Path, what: str) -> Iterator[str]:
    """As `read_text`, a line at a time, for a file that may be far larger than what is wanted of it."""
    with (
        _reading_text(path, what),
        path.open("rb") as file,
        io.TextIOWrapper(file, json.detect_encoding(file.peek(4))) as lines,
    ):
        yield from lines


@contextmanager
def _reading_text(path: Path, what: str) -> Iterator[None]:
    try:
        yield
    except OSError as cause:
        raise InputError(f"{what} {path} can't be read: {cause.strerror}.") from cause
    except UnicodeError as cause:
        raise InputError(f"{what} {path} is not text in UTF-8 or UTF-16: {cause}. Save it as UTF-8.") from cause


def is_plain_text(text: str) -> bool:
    """False for what decodes as text, but is a binary file or a formatted document."""
    return "\0" not in text and not text.startswith(("%PDF-", "{\\rtf"))


def first_bytes(path: Path) -> bytes:
    """Read enough of a file to recognise its format, or nothing if it can't be read."""
    if os.path.isfile(path):  # opening a pipe would block
        with suppress(OSError), path.open("rb") as file:
            return file.read(32)
    return b""


def check_not_lfs_pointer(data: bytes, name: str, error: type[OptimumExtError]) -> None:
    if data.startswith(_LFS_POINTER):
        raise error(f"{name} is only a Git LFS pointer. Run `git lfs pull` there.")


def read_json(data: bytes, name: str, error: type[OptimumExtError]) -> Any:
    check_not_lfs_pointer(data, name, error)
    try:
        return json.loads(data)
    except ValueError as cause:
        raise error(f"{name} is not valid JSON: {cause}.") from cause


def parse_json(data: bytes, name: str, error: type[OptimumExtError]) -> dict[str, Any]:
    if not isinstance(value := read_json(data, name, error), dict):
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
    """Refuse a path that no file can be written to, so that long work fails before it starts."""
    with writing(path):
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if path.exists() and not path.is_file():
            raise DestinationError(f"{path} is a folder or a device, not a plain file. Choose another name.")
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise DestinationError(f"Can't write to {path}: {folder} is no writable folder. Choose another place.")


def check_replaceable(path: Path, what: str, is_ours: Callable[[Path], bool]) -> None:
    """Refuse to write `what` over a file, unless the file is empty or `is_ours` knows it by its content."""
    check_writable(path)
    with writing(path):
        if path.exists() and path.stat().st_size and not is_ours(path):
            raise DestinationError(
                f"{path} exists and is not {what}, so it is never replaced. Move it away, or choose another name."
            )


def check_distinct(files: Mapping[str, Path | None]) -> None:
    """Refuse two flags that name one file, however they spell it. The file need not exist yet."""
    flags: dict[str, str] = {}
    for flag, path in files.items():
        if path and (first := flags.setdefault(os.path.realpath(path.expanduser()), flag)) != flag:
            raise DestinationError(f"{first} and {flag} both name {path}. Give each a file of its own.")


def copy_permissions(old: Path, new: Path) -> None:
    """Give `new` the owner, group, access list and mode of `old`, so that nobody gains access by the replacement."""
    status = old.stat()
    mode = stat.S_IMODE(status.st_mode)
    with suppress(OSError):  # only root may give a file away
        os.chown(new, status.st_uid, -1)
    with suppress(OSError):
        os.chown(new, -1, status.st_gid)
    if hasattr(os, "setxattr"):
        with suppress(OSError):  # drop the access list that it inherited from its folder
            os.removexattr(new, _ACL)
        with suppress(OSError):  # most files have no access list
            os.setxattr(new, _ACL, os.getxattr(old, _ACL))
    if new.stat().st_gid != status.st_gid:  # the new group gets only what everyone had
        mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    if stat.S_IMODE(new.stat().st_mode) != mode:  # a file system without modes refuses any chmod
        new.chmod(mode)


def write_synced(path: Path, data: bytes | bytearray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def replace_file(path: Path, data: bytes | bytearray) -> None:
    """Replace a file atomically, preserving its permissions. A symbolic link is written through."""
    with writing(path):
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        partial, exists = target.with_name(f".optimum-ext-{secrets.token_hex(6)}.partial"), target.exists()
        try:
            partial.touch(0o600 if exists else 0o666, exist_ok=False)
            write_synced(partial, data)
            if exists:
                copy_permissions(target, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def backup_path(folder: Path) -> Path:
    """Where a folder waits while it is replaced in two renames."""
    return folder.with_name(f".{folder.name}.previous")


def restore_backup(folder: Path) -> None:
    """Put a folder back if the process that was replacing it died between its two renames."""
    with suppress(OSError):
        folder = folder.resolve()
        if folder.name and not folder.exists():
            backup_path(folder).rename(folder)
