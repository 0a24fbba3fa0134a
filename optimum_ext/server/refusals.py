"""Errors in OpenAI's form."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..errors import InputError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_LONGEST_MESSAGE = 2000


class Refusal(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message, param, status, code)  # all of them, so that it survives the way between processes
        self.message, self.param, self.status, self.code = message, param, status, code

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        return error if isinstance(error, cls) else cls(str(error), None, 500, "step_failed")

    @property
    def body(self) -> dict[str, Any]:
        named = self.param is None or self.param in self.message
        message = self.message if named else f"{self.param}: {self.message}"
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": message[:_LONGEST_MESSAGE], "type": kind, "param": self.param, "code": self.code}}

    @property
    def headers(self) -> Mapping[str, str]:
        return {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status, {})


@contextmanager
def blaming(param: str | None = None, code: str | None = None) -> Iterator[None]:
    """Turn the engine's refusal into the API's. With no `param`, it is the setting that the message begins with."""
    try:
        yield
    except InputError as error:
        raise Refusal(str(error), param or str(error).split()[0].partition("=")[0], code=code) from error
