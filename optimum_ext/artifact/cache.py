"""The compile cache: files named `<key>-<digest>`, so that each is whole or absent, and damage shows."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from .._files import writing
from .atomic import working_folder
from .manifest import digest_file


def cache_folder() -> Path:
    if given := os.environ.get("OPTIMUM_EXT_CACHE"):
        return Path(given).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "optimum-ext"


def first_intact(paths: Iterable[Path], key: str) -> Path | None:
    """The first file with this key, or a longer one that begins with it, whose content matches its name."""
    for path in paths:
        if path.name.startswith(f"{key}-") and path.stem.endswith(digest_file(path)):
            return path
    return None


@dataclass(frozen=True)
class Shipped:
    """An artifact's compiled files for one back end."""

    toolchain: dict[str, str]
    names: list[str]
    trusted: list[Path]  # all of them if they may run, and else none

    def wants_trust(self, key: str) -> bool:
        """Whether it holds this file, which may not run."""
        return not self.trusted and any(name.startswith(f"{key}-") for name in self.names)


class CompileCache:
    def __init__(self, backend: str) -> None:
        self._folder = cache_folder() / backend

    def find(self, key: str) -> Path | None:
        return first_intact(sorted(self._folder.glob(f"{key}-*")), key)

    def build(self, key: str, make: Callable[[Path], Path]) -> Path:
        """Store the file that `make` leaves in a working folder, unless another process does so first."""
        with writing(self._folder, "set OPTIMUM_EXT_CACHE to another folder"):
            (self._folder / "locks").mkdir(parents=True, exist_ok=True)
            with FileLock(self._folder / "locks" / key):
                if found := self.find(key):
                    return found
                with working_folder(self._folder, ".building-") as folder:
                    made = make(folder)
                    return made.replace(self._folder / f"{key}-{digest_file(made)}{made.suffix}")
