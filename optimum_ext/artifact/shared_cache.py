"""A compile cache that machines share: a Hub repository with their compiled files, under the same names."""

import os
import warnings
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath

from huggingface_hub import CommitOperationAdd, HfApi, constants, hf_hub_download
from huggingface_hub.file_download import repo_folder_name

from .._files import read_text, replace_file, writing
from ..checkpoint.location import check_repo_id, create_if_absent, explain_hub_error, pushing, without_progress_bars
from ..configs.loading import LoadOptions
from ..configs.validated import read_token
from .cache import DATA_SUFFIX, entries, first_intact, has_key, holds_local_path, is_intact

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
