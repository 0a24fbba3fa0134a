"""The base of every settings class: frozen, strict about names, and plain in its errors."""

import difflib
import os
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from ..errors import ConfigError, IncompatibleConfigError


def _no_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number, not a switch")
    return value


Integer = Annotated[int, BeforeValidator(_no_switch)]
Count = Annotated[int, Field(ge=0, lt=2**31), BeforeValidator(_no_switch)]
Positive = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_no_switch)]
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
    """Without the line end that a file gives it. The HTTP client would refuse a bad one by quoting it."""
    if isinstance(token, bool | None):
        return token
    if not (isinstance(token, str) and token.isascii() and token.strip().isprintable()):
        raise ConfigError("token is not valid: it should be one line of ASCII text.")
    return token.strip() or None


class Validated(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True)

    def __init__(self, /, **values: Any) -> None:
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
