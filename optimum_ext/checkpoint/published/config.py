"""Reading config.json's quantization_config, and the interface that each format implements."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ...configs.precision import Quantization
from ...errors import CheckpointError, UnsupportedArchitectureError
from ...quantization.scheme import Scheme
from .module import USE_UNQUANTIZED, AnyModule, Parts

Value = TypeVar("Value")

# The libraries choose modules by class, which only a name can stand for here.
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|wpe)$")
_STACK = re.compile(r"\.(input|output)_linear$")
_CONV1D = re.compile(r"\.c_(attn|proj|fc)$")
_ROUTER = re.compile(r"\.(gate|router|router\.layer)$")


class Section:
    """A mapping in config.json, whose values are checked as they are taken. A null counts as absent."""

    def __init__(self, values: Any, path: str, label: str) -> None:
        if not isinstance(values, Mapping):
            raise CheckpointError(f"{path} in config.json of {label} is {json.dumps(values)}, but must be a mapping.")
        self.values = {key: value for key, value in values.items() if value is not None}
        self.path, self.label = path, label

    def section(self, key: str) -> "Section":
        return Section(self.values.get(key, {}), f"{self.path}.{key}", self.label)

    def over(self, defaults: "Section") -> "Section":
        return Section(defaults.values | self.values, self.path, self.label)

    def choice(self, key: str, supported: Sequence[Value], default: Value | None = None) -> Value:
        value = self.values.get(key, default)
        if value is None:
            raise CheckpointError(f"config.json of {self.label} has no {self.path}.{key}.")
        value = value.lower() if isinstance(value, str) else value
        if value not in supported:
            raise self.unsupported(key, f"Supported: {', '.join(map(str, supported))}.")
        return supported[supported.index(value)]

    def flag(self, key: str, default: bool = False) -> bool:
        if not isinstance(value := self.values.get(key, default), bool):
            raise self.invalid(key, "true or false")
        return value

    def group(self, key: str, default: int = -1) -> int | None:
        """Read a group size. None means a whole row."""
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
        """Read a list of names, flattening any lists within it."""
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
        return UnsupportedArchitectureError(f"{self._stated(key)}, which isn't supported. {reason} {USE_UNQUANTIZED}")

    def invalid(self, key: str, wanted: str) -> CheckpointError:
        return CheckpointError(f"{self._stated(key)}, but it must be {wanted}.")

    def _stated(self, key: str) -> str:
        value = json.dumps(self.values.get(key), default=str)
        return f"config.json of {self.label} has {self.path}.{key}={value if len(value) <= 60 else value[:57] + '...'}"


@dataclass(frozen=True)
class Grid:
    """A scheme before the length of a row is known."""

    kind: Quantization
    group: int | None  # None is a whole row
    has_zeros: bool = False
    bits: int = 8  # of a published integer code, which may be fewer than the kind's
    is_reordered: bool = False  # act-order

    @classmethod
    def of_integers(cls, bits: int, group: int | None, has_zeros: bool, is_reordered: bool = False) -> "Grid":
        """The grid for integer codes of up to 8 bits, which are widened to int4 or int8."""
        return cls("int4" if bits <= 4 else "int8", group, has_zeros, bits, is_reordered)

    def scheme(self, depth: int) -> Scheme:
        return Scheme(self.kind, self.group or depth, self.has_zeros, wide_scales=True).within(depth)


class QuantizationConfig(ABC):
    """One format's settings, which say which modules are quantized and how to read them."""

    markers: tuple[str, ...] = ()  # a module that has a tensor of one of these names is quantized

    def expected_scheme(self, name: str, depth: int) -> Scheme | None:
        """The scheme that the matrix of this name probably has. Only its tensors can tell for sure."""
        module, _, last = name.rpartition(".")
        grid = self._expected_grid(module) if last == "weight" and not _STACK.search(module) else None
        if grid is None or (grid.is_reordered and grid.scheme(depth).groups(depth) > 1):
            return None
        return grid.scheme(depth)

    def module_of(self, name: str) -> str | None:
        """The quantized module that this tensor is a marker of, if it is one."""
        module, _, part = name.rpartition(".")
        return module if part in self.markers else None

    @abstractmethod
    def open(self, parts: Parts) -> AnyModule:
        """Check a quantized module's headers, and return the means to read it."""

    @abstractmethod
    def _expected_grid(self, module: str) -> Grid | None:
        """The grid that the config alone suggests for a module, or None if it is probably left in floats."""


def is_embedding(module: str) -> bool:
    return bool(_EMBEDDING.search(module))


def is_conv1d(module: str) -> bool:
    """Whether a module of GPT-2's holds its float matrix with the inputs first."""
    return bool(_CONV1D.search(module))


def is_projection(module: str) -> bool:
    """Whether a module is one that is quantized unless a config says otherwise."""
    return module != "lm_head" and not is_embedding(module) and not _ROUTER.search(module)


def is_among(module: str, names: Sequence[str]) -> bool:
    """Whether a module is, or lies within, one of those that a config lists."""
    return any(f".{name}." in f".{module}." for name in names)
