"""The base of every settings class: frozen, strict about names, and plain in its errors."""

import difflib
import os
import re
from collections.abc import Iterable
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from ..errors import ConfigError, IncompatibleConfigError


def _no_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number, not a switch")
    return value


def _read_integer(value: Any) -> Any:
    """Read a spreadsheet's integer. pydantic would refuse "1E+03", and take "1.000", a thousand in Europe, for 1."""
    if not isinstance(value, str):
        return _no_switch(value)
    if re.fullmatch(r"[1-9]\d{0,2}\.000", value.strip()):
        raise ValueError("its point may mark decimals or thousands. Write the number without one")
    return float(value) if re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d+", value) else value


Integer = Annotated[int, BeforeValidator(_read_integer)]
Count = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_read_integer)]
Positive = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_read_integer)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_no_switch)]
PathText = Annotated[str, BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)]

_MEANT = {"gpu": "cuda", "device": "target", "device_map": "target"}


def suggest(word: object, options: Iterable[str], likeness: float = 0.65) -> str:
    """A sentence that offers the nearest option, or nothing if none is near."""
    word, options = str(word).lower(), list(options)
    nearest = [_MEANT[word]] if _MEANT.get(word) in options else difflib.get_close_matches(word, options, 1, likeness)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def require(holds: bool, message: str) -> None:
    if not holds:
        raise IncompatibleConfigError(message)


def read_token(token: Any) -> Any:
    """Strip a Hub token, and refuse a bad one here, since the HTTP client's error would quote it."""
    if isinstance(token, bool | None):
        return token
    if not (isinstance(token, str) and token.isascii() and token.strip().isprintable()):
        raise ConfigError("token is not valid: it should be one line of ASCII text.")
    return token.strip() or None


def fold_case(value: Any) -> Any:
    """A choice, or a list of choices, as we spell it. Any other value is returned as it is."""
    if isinstance(value, list | tuple):
        return [fold_case(item) for item in value]
    return value.strip().lower() if isinstance(value, str) else value


def _is_choice(annotation: Any) -> bool:
    if get_origin(annotation) is Literal:
        return all(isinstance(option, str) and option.islower() for option in get_args(annotation))
    inner = [argument for argument in get_args(annotation) if argument not in (type(None), ...)]
    return bool(inner) and all(map(_is_choice, inner[:1] if get_origin(annotation) is Annotated else inner))


@cache
def _choice_fields(cls: type[BaseModel]) -> frozenset[str]:
    """The fields that take only words from a fixed list, whose case therefore means nothing."""
    return frozenset(name for name, field in cls.model_fields.items() if _is_choice(field.annotation))


class Validated(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True)

    def __init__(self, /, **values: Any) -> None:
        values |= {name: fold_case(values[name]) for name in _choice_fields(type(self)) & values.keys()}
        try:
            super().__init__(**values)
        except ValidationError as error:
            problems = [problem for problem in error.errors() if problem["type"] != "default_factory_not_called"]
            for problem in problems:
                if isinstance(cause := problem.get("ctx", {}).get("error"), IncompatibleConfigError):
                    raise cause from None  # pydantic wraps what a validator raises
            raise ConfigError(" ".join(map(self._explain, problems))) from None

    @classmethod
    def _explain(cls, problem: ErrorDetails) -> str:
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should").rstrip(".")
        if not problem["loc"]:
            return f"{reason}."
        name, value = problem["loc"][0], problem["input"]
        if problem["type"] == "extra_forbidden":
            owners = [other.__name__ for other in cls.__subclasses__() if name in other.model_fields]
            advice = f" {owners[0]} has." if owners else suggest(name, cls.model_fields)
            return f"{cls.__name__} has no setting {name!r}.{advice}"
        options = problem["ctx"]["expected"].split("'")[1::2] if problem["type"] == "literal_error" else []
        return f"{name}={value!r} is not valid: {reason}.{suggest(value, options)}"
