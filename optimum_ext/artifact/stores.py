"""The places that compiled files may come from, a cache shared on the Hub among them, and which of them may run."""

import os
import shutil
import tempfile
import warnings
import weakref
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath

from huggingface_hub import CommitOperationAdd, HfApi, constants, hf_hub_download
from huggingface_hub.file_download import repo_folder_name

from .._files import read_text, replace_file, writing
from ..checkpoint.location import (
    Location,
    check_repo_id,
    create_if_absent,
    explain_hub_error,
    pushing,
    without_progress_bars,
)
from ..configs.loading import LoadOptions
from ..configs.validated import read_token
from ..errors import CheckpointError
from .cache import DATA_SUFFIX, CompileCache, entries, first_intact, has_key, holds_local_path, is_intact
from .manifest import GRAPHS_FOLDER, Manifest

REPO_VARIABLE = "CUSTOM_CACHE_REPO"
_LISTING_SECONDS = 10


def setting_file() -> Path:
    """The file that names the shared cache. It lies beside the Hub's token, since a cache may be deleted."""
    return Path(constants.HF_HOME) / "optimum_ext_cache_repo"


def chosen_repo() -> str | None:
    if REPO_VARIABLE in os.environ:
        return os.environ[REPO_VARIABLE].strip() or None
    return (read_text(setting_file(), "The setting").strip() or None) if setting_file().is_file() else None


def choose_repo(repo_id: str | None) -> None:
    if repo_id is None:
        with writing(setting_file()):
            setting_file().unlink(missing_ok=True)
    else:
        replace_file(setting_file(), f"{check_repo_id(repo_id)}\n".encode())


def create_repo(repo_id: str, private: bool, token: str | None) -> str:
    """Create a repository for a shared cache, and return its full id."""
    return create_if_absent(HfApi(token=read_token(token)), repo_id, private)


def synchronize(repo_id: str, root: Path, token: str | None) -> list[str]:
    """Upload, in one commit, what was built here and isn't there. Returns those files' names."""
    api = HfApi(token=read_token(token))
    with pushing(check_repo_id(repo_id)):
        remote_files = {file.rfilename for file in api.model_info(repo_id).siblings or ()}
        code = (entry for entry in entries(root) if entry.path.suffix != DATA_SUFFIX)
        new = [entry for entry in code if entry.name not in remote_files and is_intact(entry.path)]
        if private := [entry for entry in new if holds_local_path(entry.path)]:
            warnings.warn(
                f"{len(private)} files, such as {private[0].name}, aren't uploaded, since they hold local paths.",
                stacklevel=2,
            )
            new = [entry for entry in new if entry not in private]
        if new:
            additions = [CommitOperationAdd(entry.name, entry.path) for entry in new]
            api.create_commit(repo_id, additions, commit_message=f"Add {len(new)} compiled files")
    return [entry.name for entry in new]


class SharedCache:
    """Reads a shared cache. Its files stay among the Hub's downloads, since whatever is in the local cache may run."""

    def __init__(self, repo_id: str, options: LoadOptions) -> None:
        self.repo_id, self._options = repo_id, options

    def holds(self, backend: str, key: str) -> bool:
        return bool(self._downloaded(backend, key) or self._listed(backend, key))

    def fetch(self, backend: str, key: str) -> Path | None:
        return self._downloaded(backend, key) or first_intact(map(self._download, self._listed(backend, key)))

    def _downloaded(self, backend: str, key: str) -> Path | None:
        root = Path(self._options.cache_dir or constants.HF_HUB_CACHE).expanduser()
        with suppress(ValueError):  # a bad name, which listing reports
            folder = root / repo_folder_name(repo_id=self.repo_id, repo_type="model")
            return first_intact(folder.glob(f"snapshots/*/{backend}/{key}-*"))
        return None

    def _listed(self, backend: str, key: str) -> list[str]:
        return [str(path) for path in self._files if path.parent.parts == (backend,) and has_key(path.name, key)]

    @cached_property
    def _files(self) -> list[PurePosixPath]:
        if self._options.local_files_only or constants.HF_HUB_OFFLINE:
            return []
        try:
            found = HfApi(token=self._options.token).model_info(self.repo_id, timeout=_LISTING_SECONDS)
        except Exception as cause:  # the Hub's HTTP client, and so its errors, differ between versions
            self._disable(explain_hub_error(cause))
            return []
        return [PurePosixPath(file.rfilename) for file in found.siblings or ()]

    def _download(self, name: str) -> Path | None:
        options = self._options
        try:
            with without_progress_bars():
                path = Path(hf_hub_download(self.repo_id, name, token=options.token, cache_dir=options.cache_dir))
        except Exception as cause:
            self._disable(explain_hub_error(cause))
            return None
        if not is_intact(path):
            warnings.warn(f"{name} of the shared cache {self.repo_id} is damaged, so it isn't used.", stacklevel=2)
        return path

    def _disable(self, reason: str) -> None:
        self._files = []
        warnings.warn(f"The shared cache {self.repo_id!r} isn't used: {reason}.", stacklevel=2)


LOCAL_CACHE, BUNDLED, SHARED_CACHE = "this machine's cache", "the artifact", "the shared cache"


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
        path = first_intact(
            self._fetch(name) for name in self.bundled_files(platform, key) if not name.endswith(DATA_SUFFIX)
        )
        return path or (self.shared.fetch(_backend(platform), key) if self.shared else None)

    def find_data(self, platform: str, key: str) -> Path | None:
        """Find a file that isn't code, which its reader must check. The shared cache is slower than making it."""
        return self.cache(platform).find(key) or first_intact(map(self._fetch, self.bundled_files(platform, key)))

    def stores_with(self, platform: str, key: str, local_key: str) -> list[str]:
        """Name the stores that have a file, trusted or not, without fetching it."""
        found = {
            LOCAL_CACHE: self.cache(platform).find(local_key),
            BUNDLED: self.bundled_files(platform, key),
            SHARED_CACHE: self.shared and self.shared.holds(_backend(platform), key),
        }
        return [store for store, has_it in found.items() if has_it]

    def bundled_files(self, platform: str, key: str | None = None) -> list[str]:
        """The names of the artifact's compiled files for a platform, with this key if one is given."""
        names = self._artifact[1].under(f"{GRAPHS_FOLDER}/{platform}") if self._artifact else []
        return [name for name in names if key is None or has_key(PurePosixPath(name).name, key)]

    def read_trusted_files(self, platform: str) -> dict[str, bytes] | None:
        """Read the artifact's files for a platform, to bundle in another. None if any is damaged or untrusted."""
        files = {}
        for name in map(PurePosixPath, self.bundled_files(platform)):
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
