"""The errors that clients get, in OpenAI's form and in Anthropic's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..chat.grammars import GrammarError
from ..engine.admission import TOO_LONG
from ..errors import InputError

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {403: "permission_error", 404: "not_found_error", 413: "request_too_large"}
_ANTHROPIC_TYPES |= {500: "api_error", 503: "api_error"}
_MAX_MESSAGE_LENGTH = 2000


class ApiError(Exception):
    """An error response. `param` is the request's field that is at fault."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message, param, status, code)
        self.message, self.param, self.status, self.code = message, param, status, code

    @classmethod
    def of(cls, error: InputError, param: str | None = None, code: str | None = None) -> "ApiError":
        """Blame the error's own field, or else `param`, or else the setting that its message begins with."""
        param = getattr(error, "field", None) or param or str(error).split()[0].partition("=")[0]
        code = "context_length_exceeded" if str(error).startswith(TOO_LONG) else code
        return cls(str(error), param, code="invalid_schema" if isinstance(error, GrammarError) else code)

    @property
    def text(self) -> str:
        """The message, which names the field."""
        is_named = self.param is None or self.param in self.message
        return (self.message if is_named else f"{self.param}: {self.message}")[:_MAX_MESSAGE_LENGTH]

    @property
    def body(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.text, "type": kind, "param": self.param, "code": self.code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.text}}


@contextmanager
def as_api_error(param: str | None = None, code: str | None = None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ApiError.of(error, param, code) from error
