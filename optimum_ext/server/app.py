"""The FastAPI application and its routes.

A generating route has the Preprocessor make jobs of its body, the Dispatcher hand those to replicas, and `respond`
turn the replicas' updates into the response. Two of the APIs are first translated to a chat completion's body.
"""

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
from . import bodies, messages, responses
from .completions import ChatWriter, CompletionWriter
from .dispatch import Dispatcher, PendingRequest
from .errors import ApiError
from .gateway import Exchange, json_response
from .handoff import PREFILL_ROUTE
from .message_writer import MessageWriter
from .parsing import ApiRoute
from .preprocessing import Preprocessor
from .protocol import Job, Prefilled
from .replying import respond
from .response_writer import ResponseWriter


def build_app(model_name: str, preprocessor: Preprocessor, dispatcher: Dispatcher) -> FastAPI:
    app = FastAPI(title="optimum-ext", version=__version__, docs_url=None, redoc_url=None, redirect_slashes=False)
    app.router.route_class = ApiRoute
    app.add_exception_handler(HTTPException, _no_route)
    vocabulary, length = preprocessor.vocabulary, {"max_model_len": preprocessor.limits.sequence_length}
    now = datetime.now(timezone.utc)
    card = {"id": model_name, "object": "model", "created": int(now.timestamp()), "owned_by": "optimum-ext", **length}
    card |= {
        "type": "model",
        "display_name": model_name,
        "created_at": now.isoformat(),
        "lifecycle": "active",
    }  # Anthropic's

    def check_name(name: str | None) -> None:
        if name is not None and name.rstrip("/") != model_name.rstrip("/"):
            message = f"The model {name!r:.200} isn't here. This server has {model_name!r}."
            raise ApiError(message, "model", 404, "model_not_found")

    async def submit(make_jobs: Callable[[Any, str], Sequence[Job]], body: Any, request: Request) -> PendingRequest:
        check_name(body.model)
        dispatcher.check_room(1)  # before the work of tokenizing
        arrived, exchange = time.perf_counter(), Exchange.of(request.scope)
        pending = dispatcher.submit(await asyncio.to_thread(make_jobs, body, _salt(body, exchange)), arrived)
        pending.watcher, exchange.usage = asyncio.create_task(abort_on_disconnect(request, pending)), pending.usage
        return pending

    async def as_chat(body: Any, field_names: Mapping[str, str], request: Request) -> bodies.Chat:
        Exchange.of(request.scope).field_names = field_names
        try:
            return await asyncio.to_thread(body.as_chat)
        except ValidationError as error:  # its parts were valid, and are too many once they are joined
            problem = error.errors()[0]
            raise ApiError(f"It is not valid: {problem['msg']}.", str(problem["loc"][0])) from error

    async def abort_on_disconnect(request: Request, pending: PendingRequest) -> None:
        # ASGI also reports a disconnection once the response is complete, so no job outlives its request.
        while (await request.receive())["type"] != "http.disconnect":
            pass
        if pending.job_ids:
            dispatcher.abort(pending, ClientDisconnect())

    @app.post("/v1/completions")
    async def completions(body: bodies.Completion, request: Request) -> Response:
        pending = await submit(preprocessor.completion, body, request)
        return await respond(pending, CompletionWriter(body, model_name, pending, vocabulary), body.stream, request)

    @app.post("/v1/chat/completions")
    async def chat_completions(body: bodies.Chat, request: Request) -> Response:
        pending = await submit(preprocessor.chat, body, request)
        return await respond(pending, ChatWriter(body, model_name, pending, vocabulary), body.stream, request)

    @app.post("/v1/responses")
    async def create_response(body: responses.ResponseRequest, request: Request) -> Response:
        make_jobs = preprocessor.truncated_chat if body.truncation == "auto" else preprocessor.chat
        pending = await submit(make_jobs, await as_chat(body, responses.FIELD_NAMES, request), request)
        return await respond(pending, ResponseWriter(body, model_name, pending, vocabulary), body.stream, request)

    @app.post("/v1/messages")
    async def create_message(body: messages.MessageRequest, request: Request) -> Response:
        pending = await submit(preprocessor.chat, await as_chat(body, messages.FIELD_NAMES, request), request)
        return await respond(pending, MessageWriter(body, model_name, pending.usage), body.stream, request)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(body: messages.CountTokens, request: Request) -> Response:
        check_name(body.model)
        chat = await as_chat(body, messages.FIELD_NAMES, request)
        return json_response({"input_tokens": len(await asyncio.to_thread(preprocessor.tokenize_chat, chat))})

    by_field: dict[str, tuple[type[bodies.Body], Callable[..., Awaitable[Response]]]] = {
        "anthropic_version": (messages.MessageRequest, create_message),
        "messages": (bodies.Chat, chat_completions),
        "input": (responses.ResponseRequest, create_response),
        "prompt": (bodies.Completion, completions),
    }

    @app.post("/invocations")
    async def invocations(values: dict[str, Any], request: Request) -> Response:
        """SageMaker's one route. The first it has of anthropic_version, messages, input and prompt picks the API."""
        if (name := next((name for name in by_field if values.get(name) is not None), None)) is None:
            raise ApiError("The body needs messages, input or prompt.", "messages", code="missing_required_parameter")
        (body_class, route), exchange = by_field[name], Exchange.of(request.scope)
        exchange.is_anthropic = body_class is messages.MessageRequest
        try:
            body = body_class.model_validate(values)
        except ValidationError as error:
            problems = [problem | {"loc": ("body", *problem["loc"])} for problem in error.errors()]
            raise RequestValidationError(problems, body=values) from error
        return await route(body, request)

    if preprocessor.limits.prefill_only:

        @app.post(PREFILL_ROUTE)
        async def prefill(body: bodies.Prefill, request: Request) -> Response:
            pending = await submit(preprocessor.prefill, body, request)
            (chunks,) = [update.chunks async for _, update in pending.updates() if isinstance(update, Prefilled)]
            return Response(b"".join(chunks), media_type="application/octet-stream")

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card], "has_more": False})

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

    return app


def _salt(body: bodies.CacheLabels, exchange: Exchange) -> str:
    """Derive the salt that hides a request's cached pages from other clients, who could probe them for its prompt."""
    labels = [getattr(body, name) for name in bodies.CacheLabels.model_fields]
    return hashlib.sha256(json.dumps([exchange.key_digest, *labels]).encode()).hexdigest()


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{request.method} {request.scope['path']!r:.200}: {error.detail}. /openapi.json lists the routes."
    return Exchange.of(request.scope).error_response(ApiError(message, None, error.status_code), error.headers)
