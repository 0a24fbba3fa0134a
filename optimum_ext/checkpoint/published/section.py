"""A mapping in config.json, whose values are checked as they are taken."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from ...errors import CheckpointError, UnsupportedArchitectureError

Value = TypeVar("Value")


class Section:
    """A key that is null counts as absent."""

    def __init__(self, values: Any, path: str, label: str) -> None:
        if not isinstance(values, Mapping):
            raise CheckpointError(f"{path} in config.json of {label} is {json.dumps(values)}, but must be a mapping.")
        self.values = {key: value for key, value in values.items() if value is not None}
        self.path, self.label = path, label

    def section(self, key: str) -> "Section":
        return Section(self.values.get(key, {}), f"{self.path}.{key}", self.label)

    def over(self, defaults: "Section") -> "Section":
        return Section(defaults.values | self.values, self.path, self.label)

    def choice(self, key: str, read: Sequence[Value], default: Value | None = None) -> Value:
        value = self.values.get(key, default)
        if value is None:
            raise CheckpointError(f"config.json of {self.label} has no {self.path}.{key}.")
        value = value.lower() if isinstance(value, str) else value
        if value not in read:
            raise self.unsupported(key, f"Supported: {', '.join(map(str, read))}.")
        return read[read.index(value)]

    def flag(self, key: str, default: bool = False) -> bool:
        if not isinstance(value := self.values.get(key, default), bool):
            raise self.invalid(key, "true or false")
        return value

    def group(self, key: str, default: int = -1) -> int | None:
        """None for a whole row."""
        value = self.values.get(key, default)
        if type(value) is not int or (value < 1 and value != -1):
            raise self.invalid(key, "a positive integer, or -1")
        return None if value == -1 else value

    def block(self, key: str) -> tuple[int, int]:
        value = self.values.get(key)
        if isinstance(value, str) and re.fullmatch(r"\d+x\d+", value):
            value = [int(size) for size in value.split("x")]
        if not isinstance(value, list | tuple) or len(value) != 2 or any(type(n) is not int or n < 1 for n in value):
            raise self.invalid(key, "two positive integers")
        return value[0], value[1]

    def names(self, key: str) -> list[str]:
        """Lists within the list are flattened."""
        value = self.values.get(key, [])
        if isinstance(value, list | tuple):
            names = [name for item in value for name in (item if isinstance(item, list) else [item])]
            if all(isinstance(name, str) for name in names):
                return names
        raise self.invalid(key, "a list of names")

    def pattern(self, text: str) -> re.Pattern[str]:
        try:
            return re.compile(text)
        except re.error as cause:
            raise CheckpointError(
                f"{self.path} in config.json of {self.label} has {text!r}, which is no regular expression: {cause}."
            ) from cause

    def refuse(self, key: str, reason: str) -> None:
        if self.values.get(key):
            raise self.unsupported(key, reason)

    def unsupported(self, key: str, reason: str) -> UnsupportedArchitectureError:
        return UnsupportedArchitectureError(
            f"{self._stated(key)}, which isn't supported. {reason} "
            "Use the unquantized checkpoint, with quantization='int8', 'int4' or 'fp8'."
        )

    def invalid(self, key: str, wanted: str) -> CheckpointError:
        return CheckpointError(f"{self._stated(key)}, but it must be {wanted}.")

    def _stated(self, key: str) -> str:
        value = json.dumps(self.values.get(key), default=str)
        return f"config.json of {self.label} has {self.path}.{key}={value if len(value) <= 60 else value[:57] + '...'}"
