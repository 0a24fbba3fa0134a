"""The places that compiled files may come from, and the rule for which of them may run."""

import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath

from ..checkpoint.location import Location
from ..configs.loading import LoadOptions
from ..errors import CheckpointError
from .cache import DATA_SUFFIX, CompileCache, first_intact, has_key
from .manifest import GRAPHS_FOLDER, Manifest
from .shared_cache import SharedCache, chosen_repo

OWN, SHIPPED, SHARED = "this machine's cache", "the artifact", "the shared cache"


class Stores:
    """Finds compiled files in the local cache, the artifact and the shared cache.

    Native code runs only with trust_remote_code, unless this machine built it. A program that is data needs no trust.
    A platform is what files were built for, such as cpu/avx2 or neuron/trn2.
    """

    def __init__(self, options: LoadOptions | None = None, artifact: tuple[Location, Manifest] | None = None) -> None:
        self._options, self._artifact = options or LoadOptions(), artifact
        self.is_trusted = self._options.trust_remote_code
        self.toolchains = artifact[1].toolchains if artifact else {}
        repo_id = None if self._options.disable_neuron_cache else chosen_repo()
        self.shared = SharedCache(repo_id, self._options) if repo_id else None

    def cache(self, platform: str) -> CompileCache:
        root = self._scratch if self._options.disable_neuron_cache else None
        return CompileCache(_backend(platform), root)

    def find(self, platform: str, key: str, local_key: str) -> Path | None:
        """Find native code that may run. In the local cache it has `local_key`, which also names the compiler."""
        if (path := self.cache(platform).find(local_key)) or not self.is_trusted:
            return path
        # A file that is named as data is passed on with no trust, so it must never run as code.
        path = first_intact(self._fetch(name) for name in self.shipped(platform, key) if not name.endswith(DATA_SUFFIX))
        return path or (self.shared.fetch(_backend(platform), key) if self.shared else None)

    def find_data(self, platform: str, key: str) -> Path | None:
        """Find a file that isn't code, which its reader must check. The shared cache is slower than making it."""
        return self.cache(platform).find(key) or first_intact(map(self._fetch, self.shipped(platform, key)))

    def holders(self, platform: str, key: str, local_key: str) -> list[str]:
        """Name the stores that have a file, trusted or not, without fetching it."""
        found = {
            OWN: self.cache(platform).find(local_key),
            SHIPPED: self.shipped(platform, key),
            SHARED: self.shared and self.shared.holds(_backend(platform), key),
        }
        return [store for store, has_it in found.items() if has_it]

    def shipped(self, platform: str, key: str | None = None) -> list[str]:
        """The names of the artifact's compiled files for a platform, with this key if one is given."""
        names = self._artifact[1].under(f"{GRAPHS_FOLDER}/{platform}") if self._artifact else []
        return [name for name in names if key is None or has_key(PurePosixPath(name).name, key)]

    def vouched_for(self, platform: str) -> dict[str, bytes] | None:
        """Read the artifact's files for a platform, to bundle in another. None if any is damaged or untrusted."""
        files = {}
        for name in map(PurePosixPath, self.shipped(platform)):
            path = first_intact([self.cache(platform).path_of(name.name)])
            if path is None and (self.is_trusted or name.suffix == DATA_SUFFIX):
                path = first_intact([self._fetch(str(name))])
            if path is None:
                return None
            files[name.name] = path.read_bytes()
        return files

    def _fetch(self, name: str) -> Path | None:
        assert self._artifact is not None
        with suppress(CheckpointError):  # it can't be downloaded, and graphs are only a cache
            return self._artifact[0].fetch(name)
        return None

    @cached_property
    def _scratch(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="optimum-ext-"))
        weakref.finalize(self, _remove_scratch, folder, os.getpid())
        return folder


def _remove_scratch(folder: Path, owner: int) -> None:
    """A forked child leaves the folder to its parent, whose model still needs the files."""
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _backend(platform: str) -> str:
    return platform.partition("/")[0]
