"""The routes of a model that generates.

Each has the Preprocessor make jobs of its body, the Dispatcher hand those to replicas, and `respond` turn the replicas'
updates into the response. Two of the APIs are first translated to a chat completion's body.
"""

import asyncio
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from pydantic import ValidationError

from . import bodies, messages, responses
from .app import Api
from .completions import ChatWriter, CompletionWriter
from .errors import ApiError
from .gateway import Exchange, json_response
from .handoff import PREFILL_ROUTE
from .message_writer import MessageWriter
from .preprocessing import Preprocessor
from .protocol import Prefilled
from .replying import respond
from .response_writer import ResponseWriter


def add_generation_routes(preprocessor: Preprocessor, api: Api) -> None:
    app, name_for, submit = api.app, api.name_for, api.submit
    vocabulary, length = preprocessor.vocabulary, {"max_model_len": preprocessor.limits.sequence_length}

    async def as_chat(body: Any, field_names: Mapping[str, str], request: Request) -> bodies.Chat:
        Exchange.of(request.scope).field_names = field_names
        try:
            return await asyncio.to_thread(body.as_chat)
        except ValidationError as error:  # its parts were valid, and are too many once they are joined
            problem = error.errors()[0]
            raise ApiError(f"It is not valid: {problem['msg']}.", str(problem["loc"][0])) from error

    @app.post("/v1/completions")
    async def completions(body: bodies.Completion, request: Request) -> Response:
        pending = await submit(preprocessor.completion, body, request)
        return await respond(
            pending, CompletionWriter(body, name_for(body.model), pending, vocabulary), body.stream, request
        )

    @app.post("/v1/chat/completions")
    async def chat_completions(body: bodies.Chat, request: Request) -> Response:
        pending = await submit(preprocessor.chat, body, request)
        return await respond(pending, ChatWriter(body, name_for(body.model), pending, vocabulary), body.stream, request)

    @app.post("/v1/responses")
    async def create_response(body: responses.ResponseRequest, request: Request) -> Response:
        make_jobs = preprocessor.truncated_chat if body.truncation == "auto" else preprocessor.chat
        pending = await submit(make_jobs, await as_chat(body, responses.FIELD_NAMES, request), request)
        return await respond(
            pending, ResponseWriter(body, name_for(body.model), pending, vocabulary), body.stream, request
        )

    @app.post("/v1/messages")
    async def create_message(body: messages.MessageRequest, request: Request) -> Response:
        pending = await submit(preprocessor.chat, await as_chat(body, messages.FIELD_NAMES, request), request)
        return await respond(pending, MessageWriter(body, name_for(body.model), pending.usage), body.stream, request)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(body: messages.CountTokens, request: Request) -> Response:
        api.adapter_for(body.model)
        chat = await as_chat(body, messages.FIELD_NAMES, request)
        return json_response({"input_tokens": len(await asyncio.to_thread(preprocessor.tokenize_chat, chat))})

    api.invocations |= {
        "anthropic_version": (messages.MessageRequest, create_message),
        "messages": (bodies.Chat, chat_completions),
        "input": (responses.ResponseRequest, create_response),
        "prompt": (bodies.Completion, completions),
    }

    if preprocessor.limits.prefill_only:

        @app.post(PREFILL_ROUTE)
        async def prefill(body: bodies.Prefill, request: Request) -> Response:
            pending = await submit(preprocessor.prefill, body, request)
            (chunks,) = [update.chunks async for _, update in pending.updates() if isinstance(update, Prefilled)]
            return Response(b"".join(chunks), media_type="application/octet-stream")

    @app.post("/tokenize")
    async def tokenize(body: bodies.Tokenize) -> Response:
        api.adapter_for(body.model)
        tokens = await asyncio.to_thread(preprocessor.tokenize, body)
        return json_response({"tokens": tokens, "count": len(tokens), **length})

    @app.post("/detokenize")
    async def detokenize(body: bodies.Detokenize) -> Response:
        api.adapter_for(body.model)
        return json_response({"prompt": await asyncio.to_thread(preprocessor.detokenize, body)})
