"""This machine's compile cache: files named `<key>-<digest>`, so that each is whole or absent, and damage shows.

Each back end has a folder. All that is in it was built here, so it may run without trust_remote_code.
"""

import os
import re
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from pydantic import ByteSize, TypeAdapter, ValidationError

from .._files import writing
from ..errors import ConfigError
from .atomic import remove_abandoned, working_folder
from .manifest import digest_file

DATA_SUFFIX = ".program"  # of the files that aren't native code
_LOCKS = "locks"  # a folder within each back end's
SIZE_VARIABLE, _DEFAULT_SIZE = "OPTIMUM_EXT_CACHE_SIZE", "20GB"
_NAME = re.compile(r"\w[\w-]*-[0-9a-f]{32}\.(so|program|pt|zip)")
_BUILD_PREFIX = ".building-"
_IN_USE_SECONDS = 3600  # a model that is loading has found its files, and opens them later
_SOURCE_FILE = re.compile(rb"\0/(?!usr/include/|usr/lib/gcc/)[^\0\n]{1,4096}\.(?:h|hpp|cpp)\0")  # as __FILE__ leaves it
_SYSTEM_FOLDERS = ("/", "/usr", "/usr/local", "/tmp")


class Entry(NamedTuple):
    path: Path
    size: int
    used: float

    @property
    def name(self) -> str:
        return f"{self.path.parent.name}/{self.path.name}"


def cache_folder() -> Path:
    if given := os.environ.get("OPTIMUM_EXT_CACHE"):
        return Path(given).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "optimum-ext"


def read_size(text: str, name: str) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        raise ConfigError(f"{name} is {text!r}, but should be a size such as 500MB or 20GB.") from None


def size_cap() -> int:
    return read_size(os.environ.get(SIZE_VARIABLE) or _DEFAULT_SIZE, SIZE_VARIABLE)


def has_key(name: str, key: str) -> bool:
    """Whether a file's name has this key, or a longer one that begins with it."""
    return name.startswith(f"{key}-")


def is_intact(path: Path) -> bool:
    """Whether a compiled file has the digest that its name ends in."""
    with suppress(OSError):
        return path.stem.endswith(digest_file(path))
    return False


def holds_local_path(compiled: Path) -> bool:
    """Whether a compiled file names a source file by its full path, or names one of this user's folders."""
    data, folders = compiled.read_bytes(), map(str, (Path.home(), sys.prefix, cache_folder()))
    named = (f"{folder}/".encode(errors="surrogateescape") for folder in folders if folder not in _SYSTEM_FOLDERS)
    return any(name in data for name in named) or _SOURCE_FILE.search(data) is not None


def first_intact(paths: Iterable[Path | None]) -> Path | None:
    return next((path for path in paths if path and is_intact(path)), None)


def entries(root: Path) -> list[Entry]:
    """The cache's files, least recently used first. The root may also hold other programs' folders."""
    found = []
    for path in root.glob("*/*"):
        if not (_NAME.fullmatch(path.name) and path.is_file()):
            continue
        with suppress(OSError):  # another process has just removed it
            if (path.parent / _LOCKS).is_dir() or is_intact(path):
                status = path.stat()
                found.append(Entry(path, status.st_size, status.st_mtime))
    return sorted(found, key=lambda entry: entry.used)


def trim(root: Path, cap: int, spared_seconds: float = 0.0) -> list[Entry]:
    """Remove the least recently used files until the rest fit in `cap` bytes. Returns the entries removed."""
    cached, removed = entries(root), []
    size = sum(entry.size for entry in cached)
    for entry in cached:
        if size <= cap or (spared_seconds and entry.used > time.time() - spared_seconds):
            break
        entry.path.unlink(missing_ok=True)
        removed.append(entry)
        size -= entry.size
    return removed


def clean(root: Path, cap: int) -> list[Entry]:
    """Remove damaged files and what killed builds have left, and then trim. Returns the entries removed."""
    with writing(root, "set OPTIMUM_EXT_CACHE to another folder"):
        for locks in root.glob(f"*/{_LOCKS}"):
            remove_abandoned(locks.parent, _BUILD_PREFIX)
        damaged = [entry for entry in entries(root) if not is_intact(entry.path)]
        for entry in damaged:
            entry.path.unlink(missing_ok=True)
        return damaged + trim(root, cap)


class CompileCache:
    """One back end's folder of the cache."""

    def __init__(self, backend: str, root: Path | None = None) -> None:
        self._folder = (root or cache_folder()) / backend

    def path_of(self, name: str) -> Path:
        return self._folder / name

    def find(self, key: str) -> Path | None:
        if path := first_intact(sorted(self._folder.glob(f"{key}-*"))):
            with suppress(OSError):  # a cache may be read-only
                os.utime(path)
        return path

    def replace(self, key: str, data: bytes, suffix: str) -> None:
        """Store a file in place of any that has its key."""

        def make(folder: Path) -> Path:
            (path := folder / f"made{suffix}").write_bytes(data)
            return path

        for path in self._folder.glob(f"{key}-*"):
            path.unlink(missing_ok=True)
        self.build(key, make)

    def build(self, key: str, make: Callable[[Path], Path]) -> Path:
        """Store the file that `make` leaves in a working folder, unless another process does so first."""
        cap = size_cap()
        with writing(self._folder, "set OPTIMUM_EXT_CACHE to another folder"):
            (self._folder / _LOCKS).mkdir(parents=True, exist_ok=True)
            with FileLock(self._folder / _LOCKS / key):
                if found := self.find(key):
                    return found
                with working_folder(self._folder, _BUILD_PREFIX) as folder:
                    made = make(folder)
                    path = made.replace(self._folder / f"{key}-{digest_file(made)}{made.suffix}")
            trim(self._folder.parent, cap, _IN_USE_SECONDS)
            return path
