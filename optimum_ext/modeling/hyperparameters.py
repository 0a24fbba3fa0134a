"""Typed reading of a checkpoint's config.json. A bad value is an error that names its key."""

from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from ..errors import CheckpointError, UnsupportedArchitectureError


class Hyperparameters:
    """A key that is absent or null takes the default; with no default it is required."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.nulls = values.keys() - self.values.keys()

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def integer(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self._get(key, default)
        if not _is_number(value) or not least <= value < 2**31 or value != int(value):
            self.reject(key, f"a whole number from {least} up")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if not _is_number(value) or not 0 < value < float("inf"):
            self.reject(key, "a positive number")
        return float(value)

    def numbers(self, key: str, count: int) -> list[float]:
        values = self._get(key, None)
        if not isinstance(values, list) or len(values) != count or not all(_is_number(v) and v > 0 for v in values):
            self.reject(key, f"a list of {count} positive numbers")
        return values

    def switch(self, key: str, default: bool = False) -> bool:
        value = self._get(key, default)
        if value not in (False, True):
            self.reject(key, "true or false")
        return bool(value)

    def section(self, key: str) -> Mapping[str, Any]:
        value = self._get(key, {})
        if not isinstance(value, dict):
            self.reject(key, "an object")
        return value

    def choice(self, key: str, supported: Collection[str], default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str) or value not in supported:
            raise UnsupportedArchitectureError(
                f"config.json has {key}={value!r}, which isn't supported. Supported: {', '.join(supported)}."
            )
        return value

    def reject(self, key: str, expected: str) -> NoReturn:
        raise CheckpointError(f"config.json has {key}={self.values.get(key)!r}, but it must be {expected}.")

    def _get(self, key: str, default: Any) -> Any:
        value = self.values.get(key, default)
        if value is None:
            raise CheckpointError(f"config.json has no {key}, which this architecture needs.")
        return value


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
