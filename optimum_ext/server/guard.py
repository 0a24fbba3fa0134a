"""What every request passes before its route: the host, the key, the body's size, and the body's shape."""

import traceback
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from .._files import decode
from .._progress import logger
from . import bodies
from .access import Access, key_digest
from .bodies import MOST_BODY_BYTES
from .dispatch import HungUp
from .refusals import Refusal
from .responses import refusal_response
from .unknown_fields import LONGEST_NAME, logging_passed_over, meant_by

_CLIENT_CLOSED = 499  # nobody reads it
KEY_DIGEST = "api_key_digest"  # in a request's scope, if the server has keys
_FIELDS = {
    name
    for body in vars(bodies).values()
    if isinstance(body, type) and issubclass(body, bodies.Body)
    for name in body.names()
}


class Gate:
    """Middleware that checks the Host header, and asks for a key everywhere but at /health."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access
        self._digests = set(map(key_digest, access.keys))  # the time to compare digests says nothing of a key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._check(scope)
        await (refusal_response(refusal) if refusal else self._app)(scope, receive, send)

    def _check(self, scope: Scope) -> Refusal | None:
        headers = Headers(scope=scope)
        if not self._access.answers_to(host := headers.get("host", "localhost")):
            message = f"This server doesn't answer to the Host {host!r:.200}. Start it with --allowed_hosts, or a key."
            return Refusal(message, None, 403, "host_not_allowed")
        if not self._digests or scope["path"] == "/health":
            return None
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if (digest := key_digest(key.strip())) in self._digests:
                scope[KEY_DIGEST] = digest
                return None
        message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        return Refusal(message, None, 401, "invalid_api_key")


class GuardedRoute(APIRoute):
    """Whatever goes wrong in it is answered in OpenAI's form."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            try:
                with logging_passed_over():
                    return await handle(await _Read.of(request) if request.method == "POST" else request)
            except Refusal as refusal:
                return refusal_response(refusal)
            except RequestValidationError as error:
                return refusal_response(_explain(error.errors(), error.body))
            except (HungUp, ClientDisconnect):
                return Response(status_code=_CLIENT_CLOSED)
            except Exception as error:  # without its message, which may quote a prompt
                logger.error(
                    "error: %s in\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
                )
                return refusal_response(Refusal("The server failed unexpectedly. Its log says where.", None, 500))

        return guarded


class _Read(Request):
    """With its body parsed by pydantic, which refuses NaN, half a surrogate pair and endless nesting."""

    _data: bytearray
    _value: Any

    @classmethod
    async def of(cls, request: Request) -> "_Read":
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            # A web page can post any other type to a local port without the browser asking first.
            raise Refusal("The body must be sent with 'Content-Type: application/json'.", None, 415)
        read = cls(request.scope, request.receive)
        read._data = bytearray()
        _check_size(int(request.headers.get("content-length", 0)))
        async for piece in request.stream():
            read._data += piece
            _check_size(len(read._data))
        try:
            read._value = from_json(decode(bytes(read._data)), allow_inf_nan=False, cache_strings="keys")
        except ValueError as cause:
            raise Refusal(f"The body is not valid JSON: {cause}.") from cause
        if not isinstance(read._value, dict):
            raise Refusal("The body must be a JSON object.")
        return read

    async def body(self) -> Any:
        return self._data

    async def json(self) -> Any:
        return self._value


def _check_size(size: int) -> None:
    if size > MOST_BODY_BYTES:
        raise Refusal(f"The body is above the limit of {MOST_BODY_BYTES:,} bytes.", None, 413, "body_too_large")


def _explain(problems: Sequence[Any], body: Any) -> Refusal:
    """The first field's problem. Of a union's, the one from the alternative that fitted best."""
    own = [problem for problem in problems[:64] if problem["loc"][:2] == problems[0]["loc"][:2]]
    problem = max(own, key=lambda own: (_path(own, body).count("."), not own["type"].endswith("_type")))
    param, name = _path(problem, body), str(problem["loc"][-1])[:LONGEST_NAME]
    if problem["type"] == "extra_forbidden":
        advice = "" if name in _FIELDS else meant_by(name, _FIELDS)
        return Refusal(f"This server doesn't support {param}.{advice}", param, code="unsupported_parameter")
    if problem["type"] == "missing":
        return Refusal(f"{param} is required.", param, code="missing_required_parameter")
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    message = f"{param or 'The body'} is not valid: {reason.replace(' after validation', '')}."
    return Refusal(message, param or None, code="invalid_value")


def _path(problem: Any, value: Any) -> str:
    """As in messages[0].content. Pydantic's also holds the names of a union's alternatives."""
    path, steps = "", problem["loc"][1:]
    for at, step in enumerate(steps, 1):
        if isinstance(step, int) and isinstance(value, list):
            path, value = f"{path}[{step}]", value[step]
        elif isinstance(value, dict) and (step in value or (at == len(steps) and problem["type"] == "missing")):
            path, value = f"{path}.{str(step)[:LONGEST_NAME]}", value.get(step)
            if path == ".logit_bias":  # its keys aren't fields
                break
    return path.removeprefix(".")
