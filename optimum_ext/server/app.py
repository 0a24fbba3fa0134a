"""The FastAPI application and its routes."""

import asyncio
import hashlib
import json
import time
from collections.abc import Sequence
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from .._version import __version__
from . import bodies, prefill_node
from .access import Access
from .dispatch import Dispatcher, PendingRequest
from .middleware import KEY_DIGEST, AccessMiddleware, ApiRoute
from .preprocessing import Preprocessor
from .protocol import ApiError, Job, Prefilled
from .responses import ChatChoices, CompletionChoices, error_response, json_response, respond


class _Routes:
    def __init__(self, name: str, preprocessor: Preprocessor, dispatcher: Dispatcher) -> None:
        self._name, self._preprocessor, self._dispatcher = name, preprocessor, dispatcher
        self._created, self._watchers = int(time.time()), set[asyncio.Task[None]]()

    async def completions(self, body: bodies.Completion, request: Request) -> Response:
        arrived = self._admit(body)
        jobs = await asyncio.to_thread(self._preprocessor.completion, body, _salt(body, request))
        choices = CompletionChoices(body, jobs, self._preprocessor.vocabulary)
        return await respond(self._submit(jobs, arrived, request), choices, body, self._name)

    async def chat_completions(self, body: bodies.Chat, request: Request) -> Response:
        arrived = self._admit(body)
        job = await asyncio.to_thread(self._preprocessor.chat, body, _salt(body, request))
        choices = ChatChoices(body, self._preprocessor.vocabulary)
        return await respond(self._submit([job], arrived, request), choices, body, self._name)

    async def prefill(self, body: bodies.Prefill, request: Request) -> Response:
        arrived = self._admit(body)
        job = await asyncio.to_thread(self._preprocessor.prefill, body, _salt(body, request))
        pending = self._submit([job], arrived, request)
        (chunks,) = [update.chunks async for _, update in pending.updates() if isinstance(update, Prefilled)]
        return Response(b"".join(chunks), media_type="application/octet-stream")

    async def tokenize(self, body: bodies.Tokenize) -> Response:
        self._check_name(body.model)
        tokens = await asyncio.to_thread(self._preprocessor.tokenize, body)
        longest = self._preprocessor.limits.sequence_length
        return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": longest})

    async def detokenize(self, body: bodies.Detokenize) -> Response:
        self._check_name(body.model)
        return json_response({"prompt": await asyncio.to_thread(self._preprocessor.detokenize, body)})

    async def models(self) -> Response:
        return json_response({"object": "list", "data": [self._card()]})

    async def model(self, name: str) -> Response:
        self._check_name(name)
        return json_response(self._card())

    async def health(self) -> Response:
        """503 once an engine is dead. This route needs no key, so only the log gives the cause."""
        if self._dispatcher.death:
            raise ApiError("An engine is dead. Restart the server.", None, 503, "engine_dead")
        return json_response({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self._dispatcher.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _card(self) -> dict[str, Any]:
        card = {"id": self._name, "object": "model", "created": self._created, "owned_by": "optimum-ext"}
        return card | {"max_model_len": self._preprocessor.limits.sequence_length}

    def _check_name(self, name: str | None) -> None:
        if name is not None and name.rstrip("/") != self._name.rstrip("/"):
            message = f"The model {name!r:.200} isn't here. This server has {self._name!r}."
            raise ApiError(message, "model", 404, "model_not_found")

    def _admit(self, body: bodies.SamplingBody) -> float:
        """Refuse a request early if it can't be served. Returns its time of arrival."""
        self._check_name(body.model)
        self._dispatcher.check_room(1)
        return time.perf_counter()

    def _submit(self, jobs: Sequence[Job], arrived: float, request: Request) -> PendingRequest:
        pending = self._dispatcher.submit(jobs, arrived)

        async def abort_on_disconnect() -> None:
            # ASGI also reports a disconnection once the response is complete, so no job outlives its request.
            while (await request.receive())["type"] != "http.disconnect":
                pass
            self._dispatcher.abort(pending)

        self._watchers.add(watcher := asyncio.create_task(abort_on_disconnect()))
        watcher.add_done_callback(self._watchers.discard)
        return pending


def _salt(body: bodies.CacheLabels, request: Request) -> str:
    """Derive the salt that hides a request's cached pages from other clients, who could probe them for its prompt."""
    labels = [getattr(body, name) for name in bodies.CacheLabels.model_fields]
    return hashlib.sha256(json.dumps([request.scope.get(KEY_DIGEST), *labels]).encode()).hexdigest()


def build_app(name: str, preprocessor: Preprocessor, dispatcher: Dispatcher, access: Access) -> FastAPI:
    routes, router = _Routes(name, preprocessor, dispatcher), APIRouter(route_class=ApiRoute)
    router.post("/v1/completions")(routes.completions)
    router.post("/v1/chat/completions")(routes.chat_completions)
    router.get("/v1/models")(routes.models)
    router.get("/v1/models/{name:path}")(routes.model)
    router.post("/tokenize")(routes.tokenize)
    router.post("/detokenize")(routes.detokenize)
    router.get("/health")(routes.health)
    router.head("/health", include_in_schema=False)(routes.health)
    router.get("/metrics")(routes.metrics)
    if preprocessor.limits.prefill_only:
        router.post(prefill_node.ROUTE)(routes.prefill)
    app = FastAPI(title="optimum-ext", version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False)
    app.include_router(router)
    app.add_exception_handler(HTTPException, _no_route)
    app.add_middleware(AccessMiddleware, access=access)
    return app


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{request.method} {request.scope['path']!r:.200}: {error.detail}. /openapi.json lists the routes."
    response = error_response(ApiError(message, None, error.status_code))
    response.headers.update(error.headers or {})
    return response
