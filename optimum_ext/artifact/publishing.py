"""Pushing an artifact to the Hub, in one commit."""

import posixpath
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from .._files import read_text
from .._progress import announce
from ..checkpoint.location import create_if_absent, pushing, status_of, without_progress_bars
from ..checkpoint.names import ADAPTER_CONFIG_NAME, WEIGHT_FILES, is_small_file
from ..configs.loading import LoadOptions
from ..configs.validated import read_token
from ..errors import ArtifactError, DestinationError
from .contents import describe_contents, require_artifact, write_card
from .local_paths import public_artifact, public_content
from .manifest import MANIFEST_NAME, Manifest, is_editable
from .source import Source

_CARD_NAME = "README.md"


@dataclass
class Repository:
    """A place on the Hub to push to. An artifact that is there is replaced, and other files stay as they are."""

    repo_id: str
    private: bool | None = None
    revision: str | None = None
    subfolder: str | None = None
    token: str | bool | None = None
    endpoint: str | None = None

    def prepare(self) -> None:
        """Create the repository, so that a refusal comes before a long export. One with another model is refused."""
        self._api = api = HfApi(self.endpoint, read_token(self.token))
        if self.subfolder and (posixpath.isabs(self.subfolder) or ".." in self.subfolder.split("/")):
            raise DestinationError(f"subfolder={self.subfolder!r} lies outside the repository.")
        self.repo_id = create_if_absent(api, self.repo_id, self.private)
        with pushing(self.repo_id):
            if self.revision:
                api.create_branch(self.repo_id, branch=self.revision, exist_ok=True)
            found = api.model_info(self.repo_id, revision=self.revision)
        self._commit, prefix = found.sha, self._path("")
        names = (file.rfilename for file in found.siblings or ())
        self._remote_files = {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
        foreign = {*WEIGHT_FILES, ADAPTER_CONFIG_NAME}
        if MANIFEST_NAME not in self._remote_files:
            foreign.update(filter(is_small_file, self._remote_files))
        if clash := foreign & self._remote_files:
            raise DestinationError(
                f"{self.repo_id} holds {min(clash)}, of a model that isn't one of our artifacts, so it is never "
                "replaced. Name another repository, branch or subfolder."
            )

    def push(self, folder: Path, message: str | None = None) -> Any:
        """Push the artifact's files and a model card, and return the Hub client's CommitInfo."""
        source = Source(folder, LoadOptions())
        require_artifact(source)
        public = public_artifact(source)
        contents = describe_contents(source, public)
        self.prepare()
        announce(f"Pushing {contents['bytes'] / 1e6:,.0f} MB to {self.repo_id}")
        with pushing(self.repo_id), tempfile.TemporaryDirectory() as scratch:
            earlier = self._earlier_manifest(scratch)
            outgoing = self._outgoing(earlier, public.files)
            files = public.files | self._user_file_backups(outgoing, earlier, public.files, scratch)
            card = self._download(_CARD_NAME, scratch) or next(folder.glob(_CARD_NAME), None)
            where = {name: value for name in ("revision", "subfolder") if (value := getattr(self, name))}
            text = write_card(read_text(card, "The card") if card else None, contents, self.repo_id, where)
            operations: list[Any] = [
                *(CommitOperationAdd(self._path(name), content) for name, content in files.items()),
                CommitOperationAdd(self._path(_CARD_NAME), text.encode(errors="replace")),
                *(CommitOperationDelete(self._path(name)) for name in sorted(outgoing - files.keys())),
            ]
            try:
                return self._api.create_commit(
                    self.repo_id,
                    operations,
                    commit_message=message or "Export with optimum-ext",
                    revision=self.revision,
                    parent_commit=self._commit,
                )
            except Exception as cause:
                if status_of(cause) == 412:
                    raise DestinationError(f"{self.repo_id} changed while this was pushed. Push again.") from cause
                raise

    def _outgoing(self, earlier: Manifest, files: dict[str, Path | bytes]) -> set[str]:
        """The repository's files that this push replaces or deletes. Any small file would be read with the model."""
        taken = {*earlier.files, *files, *filter(is_small_file, self._remote_files)}
        return (taken & self._remote_files) - {MANIFEST_NAME, _CARD_NAME}

    def _user_file_backups(
        self, outgoing: set[str], earlier: Manifest, files: dict[str, Path | bytes], scratch: str
    ) -> dict[str, bytes]:
        """The outgoing files that someone added or edited there, each under a free name that ends in .old."""
        backups = {}
        for name in sorted(outgoing):
            is_listed = name in earlier.files
            if not is_editable(name):
                if is_listed:
                    continue
                raise DestinationError(
                    f"{self.repo_id} holds a {name} that is no part of one of our artifacts, so it is never replaced. "
                    "Name another repository, branch or subfolder."
                )
            path, new = self._download(name, scratch), files.get(name)
            assert path is not None
            is_pushed_again = path.read_bytes() == (new.read_bytes() if isinstance(new, Path) else new)
            if is_pushed_again or (is_listed and earlier.matches(name, path)):
                continue
            free = f"{name}.old"
            while free in self._remote_files:
                free += ".old"
            warnings.warn(f"{name} of {self.repo_id} belonged to the old model, and is kept as {free}.", stacklevel=2)
            backups[free] = public_content(name, path.read_bytes())
        return backups

    def _earlier_manifest(self, scratch: str) -> Manifest:
        """The repository's manifest, or an empty one if it has none."""
        try:
            return Manifest.read(path) if (path := self._download(MANIFEST_NAME, scratch)) else Manifest(files={})
        except ArtifactError as cause:
            raise DestinationError(
                f"{self.repo_id} has a {MANIFEST_NAME} that this version can't read, so it is never replaced."
            ) from cause

    def _download(self, name: str, scratch: str) -> Path | None:
        if name not in self._remote_files:
            return None
        with without_progress_bars():
            return Path(
                self._api.hf_hub_download(self.repo_id, self._path(name), revision=self._commit, cache_dir=scratch)
            )

    def _path(self, name: str) -> str:
        folder = posixpath.normpath(self.subfolder or ".")
        return name if folder == "." else f"{folder}/{name}"
