"""Typed reading of a checkpoint's config.json. A bad value is an error that names its key."""

import copy
import math
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

from ..errors import CheckpointError, UnsupportedArchitectureError


class Hyperparameters:
    """A config.json. A key that is absent or null takes the call's default, and without one is required."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = dict(values)
        self._spellings: dict[str, str] = {}  # the file's name for a key, for errors
        self._asked: set[str] = set()  # shared with every copy
        self._fixed: frozenset[str] = frozenset()  # keys whose value in the file counts for nothing
        self._prefix = ""

    def with_defaults(self, **defaults: Any) -> "Hyperparameters":
        """A copy with these values for absent keys. A null stays, since it often means "none"."""
        return self._with(defaults | self._values)

    def with_values(self, /, **values: Any) -> "Hyperparameters":
        """A copy with these values, whatever the file says."""
        other = self._with(values)
        other._fixed = self._fixed.union(values)
        return other

    def within(self, key: str) -> "Hyperparameters":
        """The options in a nested section."""
        inner = Hyperparameters(self.section(key))
        inner._asked, inner._prefix = self._asked, f"{self._prefix}{key}."
        return inner

    def replaced_by(self, values: Mapping[str, Any]) -> "Hyperparameters":
        """Other values altogether, whose keys count among those that this config has read."""
        other = Hyperparameters(values)
        other._asked = self._asked
        return other

    def as_dict(self) -> dict[str, Any]:
        """All the values, none of which counts as read."""
        return dict(self._values)

    def with_aliases(self, **spellings: str) -> "Hyperparameters":
        """A copy that reads the usual keys under a family's names, as in `hidden_size="n_embd"`."""
        used = {key: alias for key, alias in spellings.items() if alias in self or key not in self}
        other = self._with({key: self._values.get(alias) for key, alias in used.items()})
        other._spellings = self._spellings | used
        return other

    def with_fallbacks(self, **spellings: str) -> "Hyperparameters":
        """As `with_aliases`, but the usual name wins if the file has both, as under transformers' `attribute_map`."""
        return self.with_aliases(**{key: spelling for key, spelling in spellings.items() if key not in self})

    @property
    def keys_read(self) -> frozenset[str]:
        """The keys that have been read. One read through `within` appears as `section.key`."""
        return frozenset(self._asked)

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        """A key's value, unchecked."""
        if (name := self._spellings.get(key, key)) not in self._fixed:
            self._asked.add(self._prefix + name)
        return default if (value := self._values.get(key)) is None else value

    def integer(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self._need(key, default)
        if not _is_number(value) or not least <= value < 2**31 or value != int(value):
            self.reject(key, f"a whole number from {least} up")
        return int(value)

    def integers(self, key: str, default: list[int]) -> list[int]:
        values = self._need(key, default)
        if not isinstance(values, list) or not all(type(value) is int for value in values):
            self.reject(key, "a list of whole numbers")
        return values

    def number(self, key: str, default: float | None = None, or_zero: bool = False) -> float:
        value = self._need(key, default)
        if not _is_number(value) or not (0 < value < float("inf") or (or_zero and value == 0)):
            self.reject(key, "a number from 0 up" if or_zero else "a positive number")
        return float(value)

    def numbers(self, key: str, count: int) -> list[float]:
        values = self._need(key, None)
        if not isinstance(values, list) or len(values) != count or not all(_is_number(v) and v > 0 for v in values):
            self.reject(key, f"a list of {count} positive numbers")
        return values

    def bounds(self, key: str) -> tuple[float, float | None]:
        """A least and a most, by default 0 and None. transformers 5 writes infinity as {"__float__": "Infinity"}."""
        values, infinite = self.get(key, [0, math.inf]), (math.inf, {"__float__": "Infinity"})
        is_pair = isinstance(values, list) and len(values) == 2 and _is_number(values[0])
        if not (is_pair and (values[1] in infinite or (_is_number(values[1]) and values[0] <= values[1]))):
            self.reject(key, "two numbers, the least and the most")
        return float(values[0]), None if values[1] in infinite else float(values[1])

    def switch(self, key: str, default: bool = False) -> bool:
        value = self._need(key, default)
        if value not in (False, True):
            self.reject(key, "true or false")
        return bool(value)

    def section(self, key: str) -> dict[str, Any]:
        """A nested section as a dict, without its nulls."""
        value = self._need(key, {})
        if not isinstance(value, dict):
            self.reject(key, "an object")
        return {name: inner for name, inner in value.items() if inner is not None}

    def choice(self, key: str, supported: Collection[str], default: str | None = None) -> str:
        value = self._need(key, default)
        if not isinstance(value, str) or value not in supported:
            self._refuse(key, f"Supported: {', '.join(supported)}.")
        return value

    def only(self, **supported: Any) -> None:
        """Refuse each of these options unless it is absent or has the one value that is implemented."""
        for key, value in supported.items():
            if self.get(key, value) != value:
                self._refuse(key, "It can only be left out." if value is None else f"Only {value!r} is.")

    def reject(self, key: str, expected: str) -> NoReturn:
        raise CheckpointError(f"config.json has {self._show(key)}, but it must be {expected}.")

    def _with(self, values: Mapping[str, Any]) -> "Hyperparameters":
        other = copy.copy(self)
        other._values = {**self._values, **values}
        return other

    def _refuse(self, key: str, advice: str) -> NoReturn:
        raise UnsupportedArchitectureError(f"config.json has {self._show(key)}, which isn't supported. {advice}")

    def _show(self, key: str) -> str:
        return f"{self._spellings.get(key, key)}={self._values.get(key)!r:.200}"

    def _need(self, key: str, default: Any) -> Any:
        if (value := self.get(key, default)) is None:
            raise CheckpointError(f"config.json has no {self._spellings.get(key, key)}, which this architecture needs.")
        return value


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
