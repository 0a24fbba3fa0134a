"""A model's folder, on disk or on the Hub."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import filter_repo_objects

from .._files import is_disk_full
from ..artifact.atomic import recover
from ..configs.loading import LoadOptions
from ..errors import CheckpointError, DiskFullError, InputError
from .formats import check_file_format, check_folder_format
from .hub import status_of, without_progress_bars
from .names import MODEL_CONFIG_NAME, WEIGHT_FILES


class Location:
    """On the Hub, files are fetched as they are asked for, all from one commit."""

    def __init__(self, name: str | os.PathLike[str], options: LoadOptions, first_files: Sequence[str]) -> None:
        if not isinstance(name, str | os.PathLike) or not os.fspath(name):
            raise InputError(f"A model is named by a folder or a Hub id, not by {name!r}.")
        self._options = options
        self.commit: str | None = None
        root = Path(name).expanduser()
        recover(root / (options.subfolder or ""))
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
            root = self._download(first_files)
            self.commit = root.name
        self.folder = root.absolute() / (options.subfolder or "")

    def file_names(self) -> list[str]:
        """The model's files, without fetching one: as the Hub lists them, or else those here, to two levels."""
        with suppress(CheckpointError):
            if self.commit:
                return self._listed_in_folder()
        return [path.relative_to(self.folder).as_posix() for level in ("*", "*/*") for path in self.folder.glob(level)]

    def _listed_in_folder(self) -> list[str]:
        prefix = os.path.join(self._options.subfolder or "", "")
        return [name.removeprefix(prefix) for name in self._listed if name.startswith(prefix)]

    def has_any(self, names: Sequence[str]) -> bool:
        """Without fetching one. Where the Hub can't be asked, only what is already here counts."""
        with suppress(CheckpointError):
            return any((self.folder / name).is_file() for name in names) or any(map(self._is_listed, names))
        return False

    def fetch_first(self, names: Sequence[str]) -> Path | None:
        """Of files that stand for each other: one that is already here, or else the first that there is."""
        here = (self.folder / name for name in names if (self.folder / name).is_file())
        return next(here, None) or next((self.fetch(name) for name in names if self._is_listed(name)), None)

    def _is_listed(self, name: str) -> bool:
        return bool(self.commit) and os.path.join(self._options.subfolder or "", name) in self._listed

    @cached_property
    def _listed(self) -> list[str]:
        with self._reaching_hub(f"The weights of {self.id} aren't downloaded"):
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
            with self._reaching_hub(f"{name} of {self.id} isn't downloaded"):
                try:
                    self._get(os.path.join(self._options.subfolder or "", name), self.commit)
                except hub_errors.LocalEntryNotFoundError:  # the Hub wasn't asked, or didn't answer
                    raise
                except hub_errors.EntryNotFoundError:
                    return None
        return path if path.is_file() else None

    def _get(self, name: str, revision: str | None) -> Path:
        """Returns the folder of the commit that the file came from."""
        options = self._options.model_dump(include={"cache_dir", "local_files_only"})
        path = huggingface_hub.hf_hub_download(self.id, name, revision=revision, token=self._options.token, **options)
        return Path(path).parents[name.count("/")]

    def _download(self, names: Sequence[str]) -> Path:
        """One request, if the revision hasn't moved since its files were fetched. Otherwise the first file settles the
        commit, and the client records it. snapshot_download would list that commit, which not every mirror can.
        """
        options, root = self._options, None
        patterns = [MODEL_CONFIG_NAME, *(os.path.join(glob.escape(options.subfolder or ""), name) for name in names)]
        with self._reaching_hub(f"{self.id!r} is not a folder"), without_progress_bars():
            try:
                commit, self._listed = self._list(options.revision)
            except Exception as cause:
                if isinstance(cause, hub_errors.RevisionNotFoundError) or not (root := self._cached(patterns)):
                    raise
                return root
            cached = self._cached(patterns)
            revision = commit if cached and cached.name == commit else options.revision
            for name in filter_repo_objects(self._listed, allow_patterns=patterns):
                root = self._get(name, revision)
                revision = root.name
        if root is None:
            if not set(WEIGHT_FILES).intersection(listed := self._listed_in_folder()):
                check_folder_format(self.label, listed)
            raise CheckpointError(f"{self.label} has no {MODEL_CONFIG_NAME}.")
        return root

    def _cached(self, patterns: list[str]) -> Path | None:
        where = self._options.model_dump(include={"cache_dir", "revision"})
        with suppress(FileNotFoundError):
            return Path(
                huggingface_hub.snapshot_download(self.id, allow_patterns=patterns, local_files_only=True, **where)
            )
        return None

    @contextmanager
    def _reaching_hub(self, lack: str) -> Iterator[None]:
        try:
            yield
        except Exception as cause:  # the Hub's HTTP client, and so its errors, differ between versions
            if is_disk_full(cause):
                raise DiskFullError(
                    f"The disk filled up while downloading {self.id}. Free some space or use another cache_dir."
                ) from cause
            raise CheckpointError(f"{lack}, and {self._why(cause)}.") from cause

    def _why(self, cause: Exception) -> str:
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
