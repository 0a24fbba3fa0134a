"""The form of neuron_config.json: every value, and which of them the user set."""

from collections.abc import Collection, Mapping
from typing import Any

from pydantic import BaseModel

from ..errors import ArtifactError, ConfigError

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
