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
    """Native code runs only with trust_remote_code, unless this machine built it. The cpu back end's programs are data.

    A flavour is what an artifact's files were built for, such as cpu/avx2 or neuron/trn2.
    """

    def __init__(self, options: LoadOptions | None = None, artifact: tuple[Location, Manifest] | None = None) -> None:
        self._options, self._artifact = options or LoadOptions(), artifact
        self.is_trusted = self._options.trust_remote_code
        self.toolchains = artifact[1].toolchains if artifact else {}
        repo_id = None if self._options.disable_neuron_cache else chosen_repo()
        self.shared = SharedCache(repo_id, self._options) if repo_id else None

    def cache(self, flavour: str) -> CompileCache:
        root = self._scratch if self._options.disable_neuron_cache else None
        return CompileCache(_backend(flavour), root)

    def find(self, flavour: str, key: str, own_key: str) -> Path | None:
        """A file that may run. In this machine's cache it must have `own_key`, which names the compiler too."""
        if (path := self.cache(flavour).find(own_key)) or not self.is_trusted:
            return path
        # A file that is named as data is passed on with no trust, so it must never run as code.
        path = first_intact(self._fetch(name) for name in self.shipped(flavour, key) if not name.endswith(DATA_SUFFIX))
        return path or (self.shared.fetch(_backend(flavour), key) if self.shared else None)

    def find_data(self, flavour: str, key: str) -> Path | None:
        """A file that isn't code, which its reader must check. Making one is quicker than asking the shared cache."""
        return self.cache(flavour).find(key) or first_intact(map(self._fetch, self.shipped(flavour, key)))

    def holders(self, flavour: str, key: str, own_key: str) -> list[str]:
        """Whether trusted or not, and with nothing fetched."""
        holds = {OWN: self.cache(flavour).find(own_key), SHIPPED: self.shipped(flavour, key)}
        shared = self.shared and self.shared.holds(_backend(flavour), key)
        return [name for name, does in holds.items() if does] + [SHARED] * bool(shared)

    def shipped(self, flavour: str, key: str | None = None) -> list[str]:
        names = self._artifact[1].under(f"{GRAPHS_FOLDER}/{flavour}") if self._artifact else []
        return [name for name in names if key is None or has_key(PurePosixPath(name).name, key)]

    def vouched_for(self, flavour: str) -> dict[str, bytes] | None:
        """All of the artifact's files of a flavour, if they may run: only those are passed on to another artifact."""
        files = {}
        for name in map(PurePosixPath, self.shipped(flavour)):
            built_here = first_intact([self.cache(flavour).path_of(name.name)])
            may_pass = self.is_trusted or name.suffix == DATA_SUFFIX
            if not (path := built_here or (may_pass and first_intact([self._fetch(str(name))]))):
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


def _backend(flavour: str) -> str:
    return flavour.partition("/")[0]
