"""The form of neuron_config.json: every value, and which of them the user set."""

import json
import os
import re
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from .._files import check_replaceable, decode, dump_json, replace_file, with_line_feeds
from ..errors import ArtifactError, ConfigError
from .validated import suggest

FORMAT_VERSION = 1
CLASS_KEY = "_serialized_key"
_VERSION_KEY, _SET_KEY, _WORKED_OUT_KEY = "_format_version", "_set_by_user", "_worked_out"


def to_saved(
    class_name: str, values: dict[str, Any], set_by_user: Collection[str], worked_out: dict[str, Any]
) -> dict[str, Any]:
    head = {CLASS_KEY: class_name, _VERSION_KEY: FORMAT_VERSION}
    return head | values | {_SET_KEY: sorted(set_by_user), _WORKED_OUT_KEY: worked_out}


def is_saved(data: Mapping[str, Any]) -> bool:
    """Whether `to_saved` made these settings, rather than a person or optimum-neuron."""
    return {CLASS_KEY, _VERSION_KEY, _SET_KEY} <= data.keys()


def with_values(data: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Saved settings with these values changed, also in the record of what was worked out."""
    worked_out = {name: values.get(name, value) for name, value in data.get(_WORKED_OUT_KEY, {}).items()}
    return {**data, **values, _WORKED_OUT_KEY: worked_out}


def _same(a: object, b: object) -> bool:
    """An editor may have put a number in quotes."""
    return a == b or str(a).lower() == str(b).lower()


def read_saved(data: Mapping[str, Any], cls: type[BaseModel]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values that the user set, and those that had been worked out.

    A value that differs from what was worked out, or from its default, was edited by hand, and so counts as set.
    A plain dict of settings has no record: there, every value is the user's.
    """
    values = dict(data)
    values.pop(CLASS_KEY, None)
    version = values.pop(_VERSION_KEY, FORMAT_VERSION)
    if not _same(version, FORMAT_VERSION):
        raise ArtifactError(
            f"This config has format {version}, but this version reads format {FORMAT_VERSION}. Upgrade optimum-ext."
        )
    set_by_user, worked_out = values.pop(_SET_KEY, list(values)), values.pop(_WORKED_OUT_KEY, {})
    if not isinstance(set_by_user, list) or not isinstance(worked_out, dict):
        raise ConfigError(f"{_SET_KEY} must be a list of names, and {_WORKED_OUT_KEY} a mapping.")
    if unnamed := [name for name in values if not isinstance(name, str)]:
        raise ConfigError(f"A setting's name must be text, but {unnamed[0]!r} isn't.")

    def is_untouched(name: str) -> bool:
        return name in cls.model_fields and _same(values[name], worked_out.get(name, cls.model_fields[name].default))

    return {name: values[name] for name in values if name in set_by_user or not is_untouched(name)}, worked_out


CONFIG_NAME = "neuron_config.json"
_OLDEST_NAME = "config.json"  # optimum-neuron 0.1 kept its settings there, under "neuron"


def read_config_file(name_or_path: str | os.PathLike[str], subfolder: str | None = None, **hub: Any) -> dict[str, Any]:
    path = Path(name_or_path).expanduser()
    if path.is_dir():
        folder = path / (subfolder or "")
        path = folder / (CONFIG_NAME if (folder / CONFIG_NAME).exists() else _OLDEST_NAME)
    elif not path.exists() and not path.is_absolute() and path.suffix.lower() not in (".json", ".yaml", ".yml"):
        path = _download(str(name_or_path), subfolder, hub)
    if path.name == _OLDEST_NAME and Path(name_or_path).name != _OLDEST_NAME:
        data = read_settings(path) if path.exists() else {}
        if "neuron" not in data:
            raise ConfigError(f"{name_or_path} holds no {CONFIG_NAME}.")
        return data
    return read_settings(path)


def write_config_file(folder: str | os.PathLike[str], settings: dict[str, Any]) -> None:
    path = Path(folder).expanduser() / CONFIG_NAME
    check_replaceable(path, "a config that optimum-ext saved", _is_saved_config)
    replace_file(path, dump_json(settings))


def _is_saved_config(path: Path) -> bool:
    try:
        return is_saved(read_settings(path))
    except ConfigError:
        return False


def read_settings(path: Path) -> dict[str, Any]:
    try:
        return parse_settings(path.read_bytes(), path)
    except OSError as cause:
        raise ConfigError(f"Can't read the config {path}: {cause.strerror}.") from cause


def parse_settings(data: bytes, path: Path) -> dict[str, Any]:
    try:
        text = decode(data)
        if path.suffix.lower() == ".json" or (not path.suffix and text.lstrip().startswith("{")):
            settings = json.loads(text, object_pairs_hook=partial(_unique, text))
        else:
            from .yaml_text import parse_yaml  # not at the top, where --help would wait for it

            settings = parse_yaml(text)
    except (ValueError, RecursionError) as cause:
        raise ConfigError(f"Can't read the config {path}: {' '.join(str(cause).split())}.") from cause
    if not isinstance(settings, dict):
        raise ConfigError(f"The config {path} must map names to values, as in `batch_size: 4`.")
    settings.pop("$schema", None)  # for an editor
    return settings


def refuse_unknown(names: Iterable[str], known: Collection[str], name_or_path: str | os.PathLike[str]) -> None:
    """If they come from a file that is named, which gives the line."""
    path = Path(name_or_path).expanduser()
    for name in (name for name in names if name not in known and path.is_file()):
        where = "".join(f", on line {line}" for line in _lines_of(name, decode(path.read_bytes()))[:1])
        raise ConfigError(f"{path} has the unknown setting {name!r}{where}.{suggest(name, known)}")


def _lines_of(key: str, text: str) -> list[int]:
    text = with_line_feeds(text)
    found = re.finditer(rf"""(?:^|[{{,])[ \t]*["']?{re.escape(key)}["']?\s*:""", text, re.MULTILINE)
    return [text.count("\n", 0, own.start()) + 1 for own in found]


def _unique(text: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            lines = " or ".join(map(str, dict.fromkeys(_lines_of(name, text)[1:])))  # a nested object may have it too
            raise ValueError(f"{name!r} is given twice{lines and f', again on line {lines}'}")
        found[name] = value
    return found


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
