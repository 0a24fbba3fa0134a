"""Getting a compiled file: from a store that may be trusted, or by building it."""

import errno
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from .._files import is_disk_full
from .._progress import announce, logger
from ..artifact.cache import is_intact
from ..artifact.manifest import TORCH_OPS, digest
from ..artifact.stores import Stores

PACKAGE = Path(__file__).parents[1]


def short_digest(*parts: object) -> str:
    return digest(repr(parts).encode())[:16]


@cache
def source_digest(folder: Path, pattern: str) -> str:
    return short_digest([(path.name, path.read_bytes()) for path in sorted(folder.rglob(pattern))])


def traced_digest(backend: str) -> str:
    """A digest of the package's source files that shape this back end's graphs."""
    folders = ("ops", "modeling", "quantization", f"backends/{backend}")
    return short_digest([source_digest(PACKAGE / folder, "*.py") for folder in folders])


class Builds:
    """The compiled files of one platform, such as "cpu/avx2", that a model has found or built."""

    def __init__(self, platform: str, toolchain: Mapping[str, str], compiler: str | None, stores: Stores) -> None:
        """`compiler` is the compiler's version, or None if there is no compiler."""
        self.platform, self._compiler, self._stores = platform, compiler, stores
        self.toolchain = {**toolchain, "compiler": compiler or "none"}
        self.files: dict[str, bytes] = {}  # by name, for an artifact to bundle
        self.built: list[str] = []
        self.torch_ops: set[str] = set()  # ops that the graphs leave to torch, for lack of a kernel

    @property
    def record(self) -> dict[str, str]:
        """The toolchain, as an artifact's manifest records it."""
        return self.toolchain | ({TORCH_OPS: "; ".join(sorted(self.torch_ops))} if self.torch_ops else {})

    def find(self, key: str) -> Path | None:
        return self._stores.find(self.platform, key, self._local_key(key))

    def stores_with(self, key: str) -> list[str]:
        return self._stores.stores_with(self.platform, key, self._local_key(key))

    def find_data(self, key: str) -> Path | None:
        """Find a file that isn't code, and so needs no trust."""
        return self._stores.find_data(self.platform, key)

    def store_data(self, key: str, what: str, data: bytes, suffix: str) -> None:
        """Bundle and cache a data file. It is quickly made again, so a read-only cache is no error."""
        path = self._stores.cache(self.platform).path_of(self.bundle(key, data, suffix))
        if not is_intact(path):
            self.built.append(what)
            with suppress(OSError):
                self._stores.cache(self.platform).replace(key, data, suffix)

    def bundle(self, key: str, data: bytes, suffix: str) -> str:
        """Add a file to those for an artifact, and return its name."""
        self.files[name := f"{key}-{digest(data)}{suffix}"] = data
        return name

    def obtain(self, key: str, what: str, build: Callable[[Path], Path], remark: str = "") -> Path | None:
        """Find or build a file. None if building it takes a compiler that isn't here."""
        if (path := self.find(key)) is None:
            if self._compiler is None:
                return None
            if not self.built and (reason := self.why_not_found(key)):
                action = "Rebuilding the artifact's graphs" if self._bundled_platforms else "Compiling"
                logger.warning("%s: %s.", action, reason)
            run = partial(self._run_build, what, remark, build)
            path = self._stores.cache(self.platform).build(self._local_key(key), run)
        self.files[path.name] = path.read_bytes()
        return path

    def why_not_found(self, key: str) -> str | None:
        """Explain why no stored build was used, or None if none was to be expected."""
        stores, bundled = self._stores, self._stores.toolchains.get(self.platform)
        for name, value in self.toolchain.items():
            if bundled is not None and bundled.get(name) != value and name != "compiler":
                return f"they were built with {name} {bundled.get(name)!r}, and this is {value!r}"
        if not stores.is_trusted and (stores_with_it := self.stores_with(key)):
            return f"this machine's cache has none, and those of {stores_with_it[0]} run only with trust_remote_code"
        if damaged := stores.bundled_files(self.platform, key):
            return f"{damaged[0]} is missing or damaged"
        if bundled is not None:
            return "it has none for these settings"
        if self._bundled_platforms:
            return f"it has them for {', '.join(self._bundled_platforms)}, and this is {self.platform}"
        return None

    @property
    def _bundled_platforms(self) -> list[str]:
        """The platforms of this back end that the artifact has files for."""
        return [name for name in self._stores.toolchains if name.partition("/")[0] == self.platform.partition("/")[0]]

    def _local_key(self, key: str) -> str:
        """The key in this machine's cache. It names the compiler if there is one; otherwise any build will do."""
        return f"{key}-{short_digest(self._compiler)[:8]}" if self._compiler else key

    def _run_build(self, what: str, remark: str, build: Callable[[Path], Path], folder: Path) -> Path:
        announce(f"Compiling {what}. {remark}" if remark else f"Compiling {what}")
        self.built.append(what)
        try:
            return build(folder)
        except Exception as error:
            if is_disk_full(error):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            raise
