"""Getting a compiled file: from the cache, from an artifact that is trusted, or by building it."""

import errno
import os
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path

from .._files import is_disk_full
from .._progress import announce, logger
from ..artifact.cache import CompileCache, Shipped, first_intact
from ..artifact.manifest import digest

PACKAGE = Path(__file__).parents[1]


def short_digest(*parts: object) -> str:
    return digest(repr(parts).encode())[:16]


@cache
def source_digest(folder: Path, pattern: str) -> str:
    return short_digest([(path.name, path.read_bytes()) for path in sorted(folder.rglob(pattern))])


def traced_digest(backend: str) -> str:
    """Of our own source, as far as it shapes this back end's graphs."""
    folders = ("ops", "modeling", "quantization", f"backends/{backend}")
    shared = (PACKAGE / "backends" / "tracing.py").read_bytes()
    return short_digest(shared, [source_digest(PACKAGE / folder, "*.py") for folder in folders])


class Builds:
    def __init__(
        self, backend: str, toolchain: Mapping[str, str], compiler: str | None, shipped: Shipped | None
    ) -> None:
        """`compiler` is its version."""
        self._cache, self._compiler, self._shipped = CompileCache(backend), compiler, shipped
        self.toolchain = {**toolchain, "compiler": compiler or "none"}
        self.files: dict[str, bytes] = {}
        self.built: list[str] = []

    def obtain(self, key: str, what: str, build: Callable[[Path], Path]) -> Path | None:
        """None if that takes a compiler that isn't here. Then, and in an artifact, any compiler's build will do."""
        exact_key = f"{key}-{short_digest(self._compiler)[:8]}" if self._compiler else key
        path = self._cache.find(exact_key) or first_intact(self._shipped.trusted if self._shipped else (), key)
        if path is None:
            if self._compiler is None:
                return None
            path = self._cache.build(exact_key, partial(self._run_build, key, what, build))
        self.files[path.name] = path.read_bytes()
        return path

    def _run_build(self, key: str, what: str, build: Callable[[Path], Path], folder: Path) -> Path:
        if self._shipped is not None and not self.built:
            logger.warning("Rebuilding the artifact's graphs: %s.", self._why_rebuild(self._shipped, key))
        announce(f"Compiling {what}")
        self.built.append(what)
        try:
            return build(folder)
        except Exception as error:
            if is_disk_full(error):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            raise

    def _why_rebuild(self, shipped: Shipped, key: str) -> str:
        for name, value in self.toolchain.items():
            if shipped.toolchain.get(name) != value and name != "compiler":
                return f"they were built with {name} {shipped.toolchain.get(name)!r}, and this is {value!r}"
        if shipped.wants_trust(key):
            return "this machine's cache has none for these settings, and its own run only with trust_remote_code"
        return "it holds none intact for these settings"
