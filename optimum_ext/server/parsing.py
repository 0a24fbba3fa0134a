"""Reading a request's body, and explaining what is wrong with its size or its shape."""

import traceback
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from .._files import decode
from .._progress import logger
from . import bodies, messages, response_tools, responses, retrieval_bodies
from .bodies import MAX_BODY_BYTES, MAX_NAME_LENGTH, logging_ignored_fields, suggestion
from .errors import ApiError
from .gateway import CLIENT_CLOSED, HEALTH_ROUTES, Exchange

_FIELDS = {
    name
    for module in (bodies, messages, response_tools, responses, retrieval_bodies)
    for body in vars(module).values()
    if isinstance(body, type) and issubclass(body, bodies.Body)
    for name in body.names()
}


class ApiRoute(APIRoute):
    """A route that checks a request's body, and answers any error in its API's form."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handler(request: Request) -> Response:
            error_response = Exchange.of(request.scope).error_response
            has_body = request.method == "POST" and self.path not in HEALTH_ROUTES
            try:
                with logging_ignored_fields():
                    return await handle(await _ParsedRequest.of(request) if has_body else request)
            except ApiError as error:
                return error_response(error)
            except RequestValidationError as error:
                return error_response(_explain(error.errors(), error.body))
            except ClientDisconnect:
                return Response(status_code=CLIENT_CLOSED)
            except Exception as error:  # without its message, which may quote a prompt
                frames = "".join(traceback.format_tb(error.__traceback__))
                logger.error("error: %s in\n%s", type(error).__name__, frames)
                return error_response(ApiError("The server failed unexpectedly. Its log says where.", None, 500))

        return handler


class _ParsedRequest(Request):
    """A request whose body pydantic has parsed, which refuses NaN, lone surrogates and endless nesting."""

    _data: bytearray
    _value: Any

    @classmethod
    async def of(cls, request: Request) -> "_ParsedRequest":
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            # A web page can post any other type to a local port without the browser asking first.
            raise ApiError("The body must be sent with 'Content-Type: application/json'.", None, 415)
        read = cls(request.scope, request.receive)
        read._data = bytearray()
        _check_size(int(request.headers.get("content-length", 0)))
        async for piece in request.stream():
            read._data += piece
            _check_size(len(read._data))
        try:
            read._value = from_json(decode(bytes(read._data)), allow_inf_nan=False, cache_strings="keys")
        except ValueError as cause:
            raise ApiError(f"The body is not valid JSON: {cause}.") from cause
        if not isinstance(read._value, dict):
            raise ApiError("The body must be a JSON object.")
        return read

    async def body(self) -> Any:
        return self._data

    async def json(self) -> Any:
        return self._value


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(f"The body is above the limit of {MAX_BODY_BYTES:,} bytes.", None, 413, "body_too_large")


def _explain(problems: Sequence[Any], body: Any) -> ApiError:
    """Describe the first invalid field. For a union, take the problem of the alternative that fitted best."""
    of_field = [problem for problem in problems[:64] if problem["loc"][:2] == problems[0]["loc"][:2]]
    problem = max(of_field, key=lambda each: _fit(each, body))
    param, name = _path(problem, body), str(problem["loc"][-1])[:MAX_NAME_LENGTH]
    if problem["type"] == "extra_forbidden":
        advice = "" if name in _FIELDS else suggestion(name, _FIELDS)
        return ApiError(f"This server doesn't support {param}.{advice}", param, code="unsupported_parameter")
    if problem["type"] == "missing":
        return ApiError(f"{param} is required.", param, code="missing_required_parameter")
    if problem["type"] in ("union_tag_invalid", "union_tag_not_found"):
        expected = problem["ctx"].get("expected_tags", "given")
        return ApiError(f"{param}.type is not valid: it should be {expected}.", f"{param}.type", code="invalid_value")
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    message = f"{param or 'The body'} is not valid: {reason.replace(' after validation', '')}."
    return ApiError(message, param or None, code="invalid_value")


def _fit(problem: Any, body: Any) -> tuple[int, bool, bool]:
    path = _path(problem, body)
    return path.count(".") + path.count("["), not problem["type"].endswith("_type"), problem["type"] == "literal_error"


def _path(problem: Any, value: Any) -> str:
    """Name a problem's field as in messages[0].content, without the union alternatives that pydantic adds."""
    path, steps = "", problem["loc"][1:]
    for at, step in enumerate(steps, 1):
        if isinstance(step, int) and isinstance(value, list):
            path, value = f"{path}[{step}]", value[step]
        elif isinstance(value, dict) and (step in value or (at == len(steps) and problem["type"] == "missing")):
            path, value = f"{path}.{str(step)[:MAX_NAME_LENGTH]}", value.get(step)
            if path == ".logit_bias":  # its keys aren't fields
                break
    return path.removeprefix(".")
