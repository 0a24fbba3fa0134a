"""Config files: reading JSON and YAML presets, and the form of neuron_config.json."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from .._files import check_replaceable, decode, dump_json, replace_file
from ..errors import ArtifactError, ConfigError
from .optimum_neuron import is_from_optimum_neuron
from .validated import suggest

CONFIG_NAME = "neuron_config.json"
_OLDEST_NAME = "config.json"  # optimum-neuron 0.1 saved its settings there, under "neuron"

FORMAT_VERSION = 1
CLASS_KEY = "_serialized_key"
_VERSION_KEY, _SET_KEY, _COMPUTED_KEY = "_format_version", "_set_by_user", "_worked_out"


def to_saved(
    class_name: str, values: dict[str, Any], set_by_user: Collection[str], computed: dict[str, Any]
) -> dict[str, Any]:
    """The contents of neuron_config.json: every value, and which were set by the user and which computed."""
    head = {CLASS_KEY: class_name, _VERSION_KEY: FORMAT_VERSION}
    return head | values | {_SET_KEY: sorted(set_by_user), _COMPUTED_KEY: computed}


def with_values(data: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Saved settings with these values changed, also in the record of what was computed."""
    computed = {name: values.get(name, value) for name, value in data.get(_COMPUTED_KEY, {}).items()}
    return {**data, **values, _COMPUTED_KEY: computed}


def _same(a: object, b: object) -> bool:
    """Whether two values are equal, even if an editor has put one in quotes."""
    return a == b or str(a).lower() == str(b).lower()


def read_saved(data: Mapping[str, Any], cls: type[BaseModel]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values that the user set, and those that had been computed.

    A value that differs from what was computed, or from its default, was edited by hand, and so counts as set.
    A plain dict of settings has no record: there, every value is the user's.
    """
    values = dict(data)
    values.pop(CLASS_KEY, None)
    version = values.pop(_VERSION_KEY, FORMAT_VERSION)
    if not _same(version, FORMAT_VERSION):
        raise ArtifactError(
            f"This config has format {version}, but this version reads format {FORMAT_VERSION}. Upgrade optimum-ext."
        )
    set_by_user, computed = values.pop(_SET_KEY, list(values)), values.pop(_COMPUTED_KEY, {})
    if not isinstance(set_by_user, list) or not isinstance(computed, dict):
        raise ConfigError(f"{_SET_KEY} must be a list of names, and {_COMPUTED_KEY} a mapping.")
    if unnamed := [name for name in values if not isinstance(name, str)]:
        raise ConfigError(f"A setting's name must be text, but {unnamed[0]!r} isn't.")

    def is_untouched(name: str) -> bool:
        return name in cls.model_fields and _same(values[name], computed.get(name, cls.model_fields[name].default))

    return {name: values[name] for name in values if name in set_by_user or not is_untouched(name)}, computed


def read_config_file(name_or_path: str | os.PathLike[str], subfolder: str | None = None, **hub: Any) -> dict[str, Any]:
    """Read the settings of a file, a folder or a Hub repository."""
    path = Path(name_or_path).expanduser()
    if path.is_dir():
        folder = path / (subfolder or "")
        path = folder / (CONFIG_NAME if (folder / CONFIG_NAME).exists() else _OLDEST_NAME)
    elif not path.exists() and not path.is_absolute() and path.suffix.lower() not in (".json", ".yaml", ".yml"):
        path = _download(str(name_or_path), subfolder, hub)
    if path.name == _OLDEST_NAME and Path(name_or_path).name != _OLDEST_NAME:
        data = _read_settings(path) if path.exists() else {}
        if not is_from_optimum_neuron(data):
            raise ConfigError(f"{name_or_path} holds no {CONFIG_NAME}.")
        return data
    return _read_settings(path)


def write_config_file(folder: str | os.PathLike[str], settings: dict[str, Any]) -> None:
    path = Path(folder).expanduser() / CONFIG_NAME
    check_replaceable(path, "a config that optimum-ext saved", _is_saved_config)
    replace_file(path, dump_json(settings))


def _is_saved_config(path: Path) -> bool:
    """Whether `to_saved` made this file, rather than a person or optimum-neuron."""
    try:
        return {CLASS_KEY, _VERSION_KEY, _SET_KEY} <= _read_settings(path).keys()
    except ConfigError:
        return False


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        return parse_settings(path.read_bytes(), path)
    except OSError as cause:
        raise ConfigError(f"Can't read the config {path}: {cause.strerror}.") from cause


def parse_settings(data: bytes, path: Path) -> dict[str, Any]:
    try:
        text = decode(data)
        is_json = path.suffix.lower() == ".json" or (not path.suffix and text.lstrip().startswith("{"))
        settings = json.loads(text, object_pairs_hook=_without_repeats) if is_json else _parse_yaml(text)
    except (ValueError, RecursionError) as cause:
        raise ConfigError(f"Can't read the config {path}: {' '.join(str(cause).split())}.") from cause
    if not isinstance(settings, dict):
        raise ConfigError(f"The config {path} must map names to values, as in `batch_size: 4`.")
    settings.pop("$schema", None)  # for an editor
    return settings


def _parse_yaml(text: str) -> Any:
    """Read values as text, for each field to parse by its type: YAML would take 010 for 8."""
    import yaml  # not at the top, where --help would wait for it

    class AsText(yaml.BaseLoader):
        def construct_scalar(self, node: Any) -> Any:
            return None if node.value.lower() in ("", "~", "null", "none") else node.value

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            return _without_repeats((str(key.value), self.construct_object(value)) for key, value in node.value)

    class Typed(yaml.SafeLoader):
        """Also reads 1e6 and 1e-5 as numbers, as JSON and YAML 1.2 do."""

    Typed.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), None)
    try:
        settings = yaml.load(text, AsText) or {}
        if isinstance(settings, dict) and "config_overrides" in settings:  # no field gives these values a type
            settings["config_overrides"] = yaml.load(text, Typed)["config_overrides"]
    except yaml.YAMLError as cause:
        raise ValueError(cause) from cause
    return settings


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"{name!r} is given twice")
        found[name] = value
    return found


def refuse_unknown(names: Iterable[str], known: Collection[str], name_or_path: str | os.PathLike[str]) -> None:
    """Refuse an unknown setting in a file, with the file's name."""
    for name in names:
        if name not in known and (path := Path(name_or_path).expanduser()).is_file():
            raise ConfigError(f"{path} has the unknown setting {name!r}.{suggest(name, known)}")


def _download(repository: str, subfolder: str | None, hub: dict[str, Any]) -> Path:
    from huggingface_hub import hf_hub_download

    failures = []
    for name in (CONFIG_NAME, _OLDEST_NAME):
        try:
            return Path(hf_hub_download(repository, name, subfolder=subfolder, **hub))
        except Exception as cause:  # its HTTP client, and so its errors, differ between versions
            failures.append(cause)
    raise ConfigError(
        f"{repository!r} is neither a file, a folder, nor a Hub repository with a {CONFIG_NAME} that can be read."
    ) from failures[0]
