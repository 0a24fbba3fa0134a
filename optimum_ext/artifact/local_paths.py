"""Keeping this machine's paths out of what is pushed. The artifact on disk keeps them, so `verify` finds its source."""

import json
import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._files import dump_json, parse_json
from ..configs.files import CONFIG_NAME, with_values
from ..errors import ArtifactError
from .cache import holds_local_path
from .kv_scales import BUNDLED_SCALES
from .manifest import GRAPHS_FOLDER, MANIFEST_NAME, Manifest, Provenance
from .source import Source

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_PATH = re.compile(r"(/|~/|\.\.?/|[A-Za-z]:[\\/]|\\\\|file://).*\w.*")
_PATH_KEY = re.compile(r".*(path|file|dir|directory|folder)")
_TEXT_KEY = re.compile(r"content|id2label|.*(token|tokens|template|prompt|strings)")  # what the model reads or writes
_VOCABULARIES = ("tokenizer.json", "vocab.json", "added_tokens.json")  # where any string may be a token


@dataclass(frozen=True)
class PublicArtifact:
    """An artifact as it is pushed."""

    manifest: Manifest
    settings: dict[str, Any]  # of neuron_config.json
    files: dict[str, Path | bytes]  # the file on disk, or the content that stands in for it


def public_artifact(source: Source) -> PublicArtifact:
    """Check an artifact's files, and take every local path out of them."""
    assert source.manifest is not None
    folder, manifest = source.location.folder, source.manifest.model_copy(deep=True)
    files: dict[str, Path | bytes] = {name: folder / name for name in source.check_files()}
    saved = parse_json((folder / CONFIG_NAME).read_bytes(), f"{CONFIG_NAME} of {source.label}", ArtifactError)
    if saved.get("kv_scale_dir") not in (None, BUNDLED_SCALES):
        raise ArtifactError(
            f"{CONFIG_NAME} of {source.label} takes its KV scales from a local folder, which isn't pushed. Export it "
            "again, which copies them in."
        )
    settings = without_local_paths(_without_local_source(saved, manifest))
    rewritten = {CONFIG_NAME: dump_json(settings)} if settings != saved else {}
    for name, data in source.small_files.items():
        if (public := public_content(name, data)) != data:
            rewritten[name] = public
    files |= rewritten
    for name in rewritten.keys() - source.edited:  # an edited file must go on differing from the manifest
        manifest.record(name, rewritten[name])
    for name in _drop_graphs_with_paths(manifest, folder):
        del files[name]
    files[MANIFEST_NAME] = manifest.to_bytes()
    return PublicArtifact(manifest, settings, files)


def public_content(name: str, data: bytes) -> bytes:
    """A small file's content without local paths. It is unchanged unless it is JSON that has some."""
    if name.endswith(".json") and name not in _VOCABULARIES:
        with suppress(ValueError):
            if (public := without_local_paths(values := json.loads(data))) != values:
                return dump_json(public)
    return data


def without_local_paths(value: Any) -> Any:
    """A JSON value less the entries that name a local file or folder, which mean nothing on another machine."""
    if isinstance(value, list):
        return [None if _is_path("", item) else without_local_paths(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: item if _TEXT_KEY.fullmatch(key) else without_local_paths(item)
        for key, item in value.items()
        if not _is_path(key, item)
    }


def _is_path(key: str, value: Any) -> bool:
    if not isinstance(value, str) or _TEXT_KEY.fullmatch(key):
        return False
    if key.endswith("name_or_path"):  # "runs/best" may be a folder or a Hub id, and loading sets it anew
        return bool(value)
    return bool(_PATH.fullmatch(value) or (_PATH_KEY.fullmatch(key) and re.search(r"[\\/]", value)))


def _without_local_source(settings: dict[str, Any], manifest: Manifest) -> dict[str, Any]:
    """Clear the record of the source, in the manifest and in the settings that are returned, if any of it is local.

    What remained of it would lead `verify` to another model, such as the checkpoint without its local weight_file.
    """
    provenance = manifest.provenance
    provenance.config_overrides = without_local_paths(provenance.config_overrides)
    repositories = filter(None, (settings.get("checkpoint_id"), provenance.base_model))
    if all(map(_HUB_ID.fullmatch, repositories)) and not _is_path("", provenance.weight_file):
        return settings
    manifest.provenance = Provenance(config_overrides=provenance.config_overrides)
    return with_values(settings, {"checkpoint_id": None, "checkpoint_revision": None})


def _drop_graphs_with_paths(manifest: Manifest, folder: Path) -> list[str]:
    """Take graphs that hold a local path out of the manifest, and return their names. They are only a cache."""
    dropped = []
    for platform in list(manifest.toolchains):
        names = manifest.under(f"{GRAPHS_FOLDER}/{platform}")
        if leaking := next((name for name in names if holds_local_path(folder / name)), None):
            warnings.warn(
                f"The graphs for {platform} aren't pushed, since {leaking} holds a local path. They will be compiled "
                "where the model is loaded. If an earlier version built them, export the model again.",
                stacklevel=2,
            )
            del manifest.toolchains[platform]
            dropped += names
    manifest.files = {name: entry for name, entry in manifest.files.items() if name not in dropped}
    return dropped
