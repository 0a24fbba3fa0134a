"""The FastAPI application and its routes.

A generating route has the Preprocessor make jobs of its body, the Dispatcher hand those to replicas, and `respond`
turn the replicas' updates into the response.
"""

import asyncio
import hashlib
import json
import time
from collections.abc import Callable, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .._version import __version__
from . import bodies
from .access import Access
from .dispatch import Dispatcher, PendingRequest
from .handoff import PREFILL_ROUTE
from .middleware import KEY_DIGEST, AccessMiddleware, ApiRoute
from .preprocessing import Preprocessor
from .protocol import ApiError, Job, Prefilled
from .responses import ChatChoices, CompletionChoices, json_response, respond


def build_app(model_name: str, preprocessor: Preprocessor, dispatcher: Dispatcher, access: Access) -> FastAPI:
    app = FastAPI(title="optimum-ext", version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False)
    app.router.route_class = ApiRoute
    app.add_exception_handler(HTTPException, _no_route)
    app.add_middleware(AccessMiddleware, access=access)
    vocabulary, length = preprocessor.vocabulary, {"max_model_len": preprocessor.limits.sequence_length}
    card = {"id": model_name, "object": "model", "created": int(time.time()), "owned_by": "optimum-ext", **length}

    def check_name(name: str | None) -> None:
        if name is not None and name.rstrip("/") != model_name.rstrip("/"):
            message = f"The model {name!r:.200} isn't here. This server has {model_name!r}."
            raise ApiError(message, "model", 404, "model_not_found")

    async def submit(make_jobs: Callable[[Any, str], Sequence[Job]], body: Any, request: Request) -> PendingRequest:
        check_name(body.model)
        dispatcher.check_room(1)  # before the work of tokenizing
        arrived = time.perf_counter()
        pending = dispatcher.submit(await asyncio.to_thread(make_jobs, body, _salt(body, request)), arrived)
        pending.watcher = asyncio.create_task(abort_on_disconnect(request, pending))
        return pending

    async def abort_on_disconnect(request: Request, pending: PendingRequest) -> None:
        # ASGI also reports a disconnection once the response is complete, so no job outlives its request.
        while (await request.receive())["type"] != "http.disconnect":
            pass
        if pending.job_ids:
            dispatcher.abort(pending, ClientDisconnect())

    @app.post("/v1/completions")
    async def completions(body: bodies.Completion, request: Request) -> Response:
        pending = await submit(preprocessor.completion, body, request)
        return await respond(pending, CompletionChoices(body, pending.jobs, vocabulary), body, model_name)

    @app.post("/v1/chat/completions")
    async def chat_completions(body: bodies.Chat, request: Request) -> Response:
        pending = await submit(preprocessor.chat, body, request)
        return await respond(pending, ChatChoices(body, vocabulary), body, model_name)

    if preprocessor.limits.prefill_only:

        @app.post(PREFILL_ROUTE)
        async def prefill(body: bodies.Prefill, request: Request) -> Response:
            pending = await submit(preprocessor.prefill, body, request)
            (chunks,) = [update.chunks async for _, update in pending.updates() if isinstance(update, Prefilled)]
            return Response(b"".join(chunks), media_type="application/octet-stream")

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        check_name(name)
        return json_response(card)

    @app.post("/tokenize")
    async def tokenize(body: bodies.Tokenize) -> Response:
        check_name(body.model)
        tokens = await asyncio.to_thread(preprocessor.tokenize, body)
        return json_response({"tokens": tokens, "count": len(tokens), **length})

    @app.post("/detokenize")
    async def detokenize(body: bodies.Detokenize) -> Response:
        check_name(body.model)
        return json_response({"prompt": await asyncio.to_thread(preprocessor.detokenize, body)})

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        """503 once an engine is dead. This route needs no key, so only the log gives the cause."""
        if dispatcher.death:
            raise ApiError("An engine is dead. Restart the server.", None, 503, "engine_dead")
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(dispatcher.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def _salt(body: bodies.CacheLabels, request: Request) -> str:
    """Derive the salt that hides a request's cached pages from other clients, who could probe them for its prompt."""
    labels = [getattr(body, name) for name in bodies.CacheLabels.model_fields]
    return hashlib.sha256(json.dumps([request.scope.get(KEY_DIGEST), *labels]).encode()).hexdigest()


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{request.method} {request.scope['path']!r:.200}: {error.detail}. /openapi.json lists the routes."
    return json_response(ApiError(message, None, error.status_code).body, error.status_code, error.headers)
