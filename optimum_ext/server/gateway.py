"""What every request passes first: its id, CORS, the host and the key, the wait for the model, and the access log."""

import hashlib
import json
import re
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any

from prometheus_client import CollectorRegistry, Counter
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .._progress import logger
from .access import Access
from .errors import ApiError

HEALTH_ROUTES = ("/health", "/ping")  # which need no key
METRIC_PREFIX = "optimum_ext_"
CLIENT_CLOSED = 499  # a status for the log, which no client reads

_EXCHANGE = "optimum_ext.exchange"  # in a request's scope
_REQUEST_ID = re.compile(r"[!-~]{1,128}")
_ID_HEADERS = ("x-request-id", "request-id")  # where OpenAI's clients look, and Anthropic's
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}
_LONGEST_PATH = 200

# In ASCII, so that no character can be taken for a line's end.
encode_json = json.JSONEncoder(separators=(",", ":")).encode


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode_json(value), status, headers, "application/json")


@dataclass
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0


@dataclass
class Exchange:
    """What is known of one request and its response."""

    id: str
    is_anthropic: bool
    key_digest: str | None = None
    status: int = CLIENT_CLOSED
    error_code: str | None = None
    usage: Usage | None = None
    field_names: Mapping[str, str] = field(default_factory=dict)  # its API's names for those of a chat completion

    @staticmethod
    def of(scope: Scope) -> "Exchange":
        return scope[_EXCHANGE]

    def reported(self, error: ApiError) -> ApiError:
        """Note an error for the log, and return it in the words of the request's own API."""
        self.error_code, message, param = error.code, error.message, error.param
        for ours, theirs in self.field_names.items():
            if param and ours in param:
                message, param = message.replace(ours, theirs), param.replace(ours, theirs)
        return ApiError(message, param, error.status, error.code)

    def error_response(self, error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
        error = self.reported(error)
        body = error.anthropic_body | {"request_id": self.id} if self.is_anthropic else error.body
        return json_response(body, error.status, headers or _ERROR_HEADERS.get(error.status))


class Gateway:
    """The ASGI application that the port opens with. It answers 503 until it is given the `app` that has the routes."""

    def __init__(self, access: Access, allowed_origins: Sequence[str], logs_access: bool) -> None:
        self.app: ASGIApp | None = None
        self.registry = CollectorRegistry()
        description = "Requests that got a status of 4xx or 503, by that status and the error's code."
        self._refusals = Counter(f"{METRIC_PREFIX}refusals", description, ("status", "code"), registry=self.registry)
        self._access, self._logs_access = access, logs_access
        self._digests = {hashlib.sha256(key.encode()).hexdigest() for key in access.keys}
        self._inner: ASGIApp = self._admit
        if allowed_origins:
            exposed = (*_ID_HEADERS, "retry-after")
            self._inner = CORSMiddleware(self._admit, allowed_origins, ("GET", "POST"), ("*",), expose_headers=exposed)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, began = Headers(scope=scope), time.perf_counter()
        given = headers.get(_ID_HEADERS[0], "")
        exchange = scope[_EXCHANGE] = Exchange(
            given if _REQUEST_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}",
            is_anthropic=scope["path"].startswith("/v1/messages") or "anthropic-version" in headers,
        )

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                MutableHeaders(scope=message).update(dict.fromkeys(_ID_HEADERS, exchange.id))
                is_refusal = 400 <= exchange.status < CLIENT_CLOSED or exchange.status == 503
                if is_refusal and scope["path"] not in HEALTH_ROUTES:
                    self.count_refusal(exchange.status, exchange.error_code)
            await send(message)

        try:
            await self._inner(scope, receive, send_with_id)
        finally:
            if self._logs_access:
                logger.info("%s", _log_line(scope, exchange, time.perf_counter() - began))

    def count_refusal(self, status: int, code: str | None) -> None:
        self._refusals.labels(status, code or "none").inc()

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        error = self._check_access(scope)
        if self.app and not error:
            return await self.app(scope, receive, send)
        error = error or ApiError("The model is still loading. Try again shortly.", None, 503, "model_loading")
        return await Exchange.of(scope).error_response(error)(scope, receive, send)

    def _check_access(self, scope: Scope) -> ApiError | None:
        headers = Headers(scope=scope)
        if not self._access.answers_to(host := headers.get("host", "localhost")):
            message = f"This server doesn't answer to the Host {host!r:.200}. Start it with --allowed_hosts, or a key."
            return ApiError(message, None, 403, "host_not_allowed")
        if not self._digests or scope["path"] in HEALTH_ROUTES:
            return None
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            digest = hashlib.sha256(key.strip().encode()).hexdigest()
            if digest in self._digests:  # the time to compare digests says nothing of a key
                Exchange.of(scope).key_digest = digest
                return None
        message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        return ApiError(message, None, 401, "invalid_api_key")


def _log_line(scope: Scope, exchange: Exchange, seconds: float) -> str:
    """One line of JSON. It has neither the query nor an error's message, which could quote a prompt."""
    line = {
        "time": datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
        "request_id": exchange.id,
        "client": (scope.get("client") or [None])[0],
        "method": scope["method"],
        "path": scope["path"][:_LONGEST_PATH],
        "status": exchange.status,
        "error": exchange.error_code,
        "seconds": round(seconds, 4),
    }
    return encode_json(line | (vars(exchange.usage) if exchange.usage else {}))
