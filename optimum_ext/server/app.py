"""The FastAPI application, with the routes that every model has."""

import asyncio
import hashlib
import json
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from datetime import datetime, timezone
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .._version import __version__
from ..configs.tasks import FEATURE_EXTRACTION, TEXT_CLASSIFICATION, TEXT_GENERATION
from . import bodies, messages
from .dispatch import Dispatcher, PendingRequest
from .errors import ApiError
from .gateway import Exchange, json_response
from .parsing import ApiRoute
from .protocol import Job
from .retrieval_bodies import RERANK_ROUTES

Route = Callable[..., Awaitable[Response]]

_TASKS_BY_ROUTE = {
    "/v1/embeddings": FEATURE_EXTRACTION,
    **dict.fromkeys(RERANK_ROUTES, f"{TEXT_CLASSIFICATION} or {FEATURE_EXTRACTION}"),
    **dict.fromkeys(("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"), TEXT_GENERATION),
}


class Api:
    """The application, and what a task's routes need of it. Those are added to `app` and to `invocations`."""

    def __init__(
        self, model_name: str, task: str, longest: int, dispatcher: Dispatcher, adapters: Mapping[str, str | None]
    ) -> None:
        self.model_name, self._task, self._dispatcher = model_name, task, dispatcher
        self._refused = {name for name, reason in adapters.items() if reason}
        self.adapters = [name for name in adapters if name not in self._refused]
        self.names = [model_name, *self.adapters]
        self.invocations: dict[str, tuple[type[bodies.Body], Route]] = {}  # by the field that picks each, in order
        self.app = FastAPI(
            title="optimum-ext", version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False
        )
        self.app.router.route_class = ApiRoute
        self.app.add_exception_handler(HTTPException, self._no_route)
        _add_common_routes(self, longest, dispatcher)

    def adapter_for(self, name: str | None) -> str | None:
        """The adapter that a request's model names, or None for the base. Any other name is refused."""
        if name is None or name.rstrip("/") == self.model_name.rstrip("/"):
            return None
        if name in self.adapters:
            return name
        message = f"The model {name!r:.200} isn't here. This server has {', '.join(map(repr, self.names)):.500}."
        if name in self._refused:  # the reason may hold a local path
            message = f"The adapter {name!r} couldn't be loaded. The server's log says why."
        raise ApiError(message, "model", 404, "model_not_found")

    def name_for(self, name: str | None) -> str:
        """The model that the response to such a request names."""
        return self.adapter_for(name) or self.model_name

    async def submit(
        self, make_jobs: Callable[[Any, str], Sequence[Job]], body: Any, request: Request
    ) -> PendingRequest:
        adapter = self.adapter_for(body.model)
        self._dispatcher.check_room(1)  # before the work of tokenizing
        arrived, exchange = time.perf_counter(), Exchange.of(request.scope)
        jobs = await asyncio.to_thread(make_jobs, body, _salt(body, exchange))
        pending = self._dispatcher.submit([job._replace(adapter=adapter) for job in jobs], arrived)
        pending.watcher, exchange.usage = (
            asyncio.create_task(self._abort_on_disconnect(request, pending)),
            pending.usage,
        )
        return pending

    async def _abort_on_disconnect(self, request: Request, pending: PendingRequest) -> None:
        # ASGI also reports a disconnection once the response is complete, so no job outlives its request.
        while (await request.receive())["type"] != "http.disconnect":
            pass
        if pending.job_ids:
            self._dispatcher.abort(pending, ClientDisconnect())

    async def _no_route(self, request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        path, advice = request.scope["path"], "/openapi.json lists the routes."
        if error.status_code == 404 and path in _TASKS_BY_ROUTE:
            advice = f"It needs a model for {_TASKS_BY_ROUTE[path]}, and this server's is for {self._task}."
        refusal = ApiError(f"{request.method} {path!r:.200}: {error.detail}. {advice}", None, error.status_code)
        return Exchange.of(request.scope).error_response(refusal, error.headers)


def _add_common_routes(api: Api, longest: int, dispatcher: Dispatcher) -> None:
    app, name, now = api.app, api.model_name, datetime.now(timezone.utc)
    card = {"id": name, "object": "model", "created": int(now.timestamp()), "owned_by": "optimum-ext"}
    card |= {"max_model_len": longest}
    card |= {"type": "model", "display_name": name, "created_at": now.isoformat(), "lifecycle": "active"}  # Anthropic's
    cards = {name: card} | {each: card | {"id": each, "display_name": each, "parent": name} for each in api.adapters}

    @app.post("/invocations")
    async def invocations(values: dict[str, Any], request: Request) -> Response:
        """SageMaker's one route. The body's fields pick the API."""
        if (field := next((field for field in api.invocations if values.get(field) is not None), None)) is None:
            *others, last = fields = [field for field in api.invocations if field != "anthropic_version"]
            needed = " or ".join(filter(None, (", ".join(others), last)))
            raise ApiError(f"The body needs {needed}.", fields[0], code="missing_required_parameter")
        (body_class, route), exchange = api.invocations[field], Exchange.of(request.scope)
        exchange.is_anthropic = body_class is messages.MessageRequest
        try:
            body = body_class.model_validate(values)
        except ValidationError as error:
            problems = [problem | {"loc": ("body", *problem["loc"])} for problem in error.errors()]
            raise RequestValidationError(problems, body=values) from error
        return await route(body, request)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list(cards.values()), "has_more": False})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(cards[api.name_for(name)])

    @app.head("/health", include_in_schema=False)
    @app.post("/ping", include_in_schema=False)
    @app.get("/ping")
    @app.get("/health")
    async def health() -> Response:
        """503 once an engine is dead. This route needs no key, so only the log gives the cause."""
        if dispatcher.death:
            raise ApiError("An engine is dead. Restart the server.", None, 503, "engine_dead")
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(dispatcher.metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _salt(body: bodies.CacheLabels, exchange: Exchange) -> str:
    """Derive the salt that hides a request's cached pages from other clients, who could probe them for its prompt."""
    labels = [getattr(body, name) for name in bodies.CacheLabels.model_fields]
    return hashlib.sha256(json.dumps([exchange.key_digest, *labels]).encode()).hexdigest()
