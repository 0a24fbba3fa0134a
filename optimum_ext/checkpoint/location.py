"""A model's folder, on disk or on the Hub, and what other callers of the Hub's client share."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import huggingface_hub
from huggingface_hub import HfApi
from huggingface_hub import errors as hub_errors
from huggingface_hub import utils as hub_utils

from .._files import is_disk_full, restore_backup
from ..configs.loading import LoadOptions
from ..errors import CheckpointError, DestinationError, DiskFullError, InputError, OptimumExtError
from .names import MODEL_CONFIG_NAME, WEIGHT_FILES, check_file_format, check_folder_format


class Location:
    """A local folder or a Hub repository. From the Hub, `first_files` are fetched at once and others on demand.

    All of them come from one commit.
    """

    def __init__(self, name: str | os.PathLike[str], options: LoadOptions, first_files: Sequence[str]) -> None:
        if not isinstance(name, str | os.PathLike) or not os.fspath(name):
            raise InputError(f"A model is named by a folder or a Hub id, not by {name!r}.")
        self._options, self.first_files = options, first_files
        self._prefix = os.path.join(options.subfolder or "", "")  # of the model's files in a repository
        self.commit: str | None = None
        root = Path(name).expanduser()
        restore_backup(root / self._prefix)
        self.label = os.path.join(name, options.subfolder) if options.subfolder else os.fspath(name)
        if os.path.isdir(root):
            self.id = str(root.resolve())
        elif os.path.isfile(root):
            check_file_format(os.fspath(name))
            raise CheckpointError(f"{name} is a file. Name the folder that holds config.json and the weights.")
        elif isinstance(name, os.PathLike) or name.startswith((".", "/", "~")) or name.endswith("/"):
            raise CheckpointError(f"The folder {name} doesn't exist.")
        else:
            if name.count("/") > 1:  # no Hub id, but perhaps a file's address there
                check_file_format(name)
            self.id = name
            root = self._download_first_files()
            self.commit = root.name
        self.folder = root.absolute() / self._prefix

    def file_names(self) -> list[str]:
        """The model's files, without fetching one: as the Hub lists them, or else those here, to two levels."""
        with suppress(CheckpointError):
            if self.commit:
                return self._listed_in_folder()
        return [path.relative_to(self.folder).as_posix() for level in ("*", "*/*") for path in self.folder.glob(level)]

    def _listed_in_folder(self) -> list[str]:
        return [name.removeprefix(self._prefix) for name in self._listed if name.startswith(self._prefix)]

    def has_any(self, names: Sequence[str]) -> bool:
        """Whether the model has any of these files, without fetching one. Offline, only downloaded files count."""
        with suppress(CheckpointError):
            return any((self.folder / name).is_file() for name in names) or any(map(self._is_listed, names))
        return False

    def fetch_first(self, names: Sequence[str]) -> Path | None:
        """Fetch the first of several alternative files that exists, unless one of them is already here."""
        here = (self.folder / name for name in names if (self.folder / name).is_file())
        return next(here, None) or next((self.fetch(name) for name in names if self._is_listed(name)), None)

    def _is_listed(self, name: str) -> bool:
        return bool(self.commit) and self._prefix + name in self._listed

    @cached_property
    def _listed(self) -> list[str]:
        with self._translating_errors(f"The weights of {self.id} aren't downloaded"):
            return self._list(self.commit)[1]

    def _list(self, revision: str | None) -> tuple[str | None, list[str]]:
        """The commit that a revision stands for on the Hub, and the names of its files."""
        if self._options.local_files_only:
            raise FileNotFoundError(self.id)
        info = huggingface_hub.model_info(self.id, revision=revision or "main", token=self._options.token)
        return info.sha, [file.rfilename for file in info.siblings or ()]

    def fetch(self, name: str) -> Path | None:
        """The file on this machine, or None if the model has no such file."""
        path = self.folder / name
        if self.commit and not path.is_file():
            with self._translating_errors(f"{name} of {self.id} isn't downloaded"):
                try:
                    self._download(os.path.join(self._prefix, name), self.commit)
                except hub_errors.LocalEntryNotFoundError:  # the Hub wasn't asked, or didn't answer
                    raise
                except hub_errors.EntryNotFoundError:
                    return None
        return path if path.is_file() else None

    def _download(self, name: str, revision: str | None) -> Path:
        """Download one file, and return the snapshot folder of the commit that it came from."""
        options = self._options.model_dump(include={"cache_dir", "local_files_only"})
        path = huggingface_hub.hf_hub_download(self.id, name, revision=revision, token=self._options.token, **options)
        return Path(path).parents[name.count("/")]

    def _download_first_files(self) -> Path:
        """Return the snapshot folder. It takes one request if the revision hasn't moved since the last download.

        Otherwise the first file settles the commit. snapshot_download would list that commit, which some mirrors can't.
        """
        options, root = self._options, None
        patterns = [MODEL_CONFIG_NAME, *(glob.escape(self._prefix) + name for name in self.first_files)]
        with self._translating_errors(f"{self.id!r} is not a folder"), without_progress_bars():
            try:
                commit, self._listed = self._list(options.revision)
            except Exception as cause:
                if isinstance(cause, hub_errors.RevisionNotFoundError) or not (root := self._cached_snapshot(patterns)):
                    raise
                return root
            cached = self._cached_snapshot(patterns)
            revision = commit if cached and cached.name == commit else options.revision
            for name in hub_utils.filter_repo_objects(self._listed, allow_patterns=patterns):
                root = self._download(name, revision)
                revision = root.name
        if root is None:
            if not set(WEIGHT_FILES).intersection(listed := self._listed_in_folder()):
                check_folder_format(self.label, listed)
            raise CheckpointError(f"{self.label} has no {MODEL_CONFIG_NAME}.")
        return root

    def _cached_snapshot(self, patterns: list[str]) -> Path | None:
        where = self._options.model_dump(include={"cache_dir", "revision"})
        with suppress(FileNotFoundError):
            return Path(
                huggingface_hub.snapshot_download(self.id, allow_patterns=patterns, local_files_only=True, **where)
            )
        return None

    @contextmanager
    def _translating_errors(self, problem: str) -> Iterator[None]:
        try:
            yield
        except Exception as cause:  # the Hub's HTTP client, and so its errors, differ between versions
            if is_disk_full(cause):
                raise DiskFullError(
                    f"The disk filled up while downloading {self.id}. Free some space or use another cache_dir."
                ) from cause
            raise CheckpointError(f"{problem}, and {self._explain(cause)}.") from cause

    def _explain(self, cause: Exception) -> str:
        if isinstance(cause, hub_errors.HFValidationError):
            return "not a Hub id either, which has the form owner/name"
        if isinstance(cause, hub_errors.RevisionNotFoundError):
            return f"the Hub has no revision {self._options.revision!r} of it"
        if isinstance(cause, hub_errors.GatedRepoError):
            return "on the Hub it is gated. Accept its terms there, and log in or pass a token"
        if status_of(cause) in (401, 403, 404):
            return "the Hub has no such model that you can read. Check the name; for a private one, pass a token"
        if self._options.local_files_only:
            return "local_files_only keeps it from being fetched"
        return f"it can't be fetched from the Hub: {str(cause).strip().partition(chr(10))[0].rstrip('.')}"


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hide the Hub client's progress bars, which it shows even for small files that are already downloaded."""
    was_on = not hub_utils.are_progress_bars_disabled() and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ
    if was_on:
        hub_utils.disable_progress_bars()
    try:
        yield
    finally:
        if was_on:
            hub_utils.enable_progress_bars()


def check_repo_id(repo_id: str) -> str:
    try:
        hub_utils.validate_repo_id(repo_id)
    except hub_errors.HFValidationError:
        raise InputError(f"{repo_id!r} is not a Hub id, which has the form owner/name.") from None
    return repo_id


def status_of(cause: Exception) -> int | None:
    return getattr(getattr(cause, "response", None), "status_code", None)


def explain_hub_error(cause: Exception) -> str:
    if isinstance(cause, hub_errors.HFValidationError):
        return "it is not a Hub id, which has the form owner/name"
    if status_of(cause) in (401, 403) or isinstance(cause, hub_errors.RepositoryNotFoundError):
        return "the Hub has no such repository, or this token may not do that. Log in, or pass a token"
    lines = str(cause).strip().splitlines() or [type(cause).__name__]
    return " ".join(filter(None, (lines[0], getattr(cause, "server_message", None)))).rstrip(".")


@contextmanager
def pushing(repo_id: str) -> Iterator[None]:
    """Turn the Hub client's errors in writing to a repository into ours."""
    try:
        yield
    except OptimumExtError:
        raise
    except Exception as cause:  # the Hub's HTTP client, and so its errors, differ between versions
        raise DestinationError(f"Can't push to {repo_id}: {explain_hub_error(cause)}.") from cause


def create_if_absent(api: HfApi, repo_id: str, private: bool | None) -> str:
    """Create a repository unless it exists, and return its full id, with the owner."""
    with pushing(check_repo_id(repo_id)):
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        if private and api.model_info(repo_id).private is False:
            raise DestinationError(f"{repo_id} exists and is public, but a private one was asked for. Name another.")
    return repo_id
