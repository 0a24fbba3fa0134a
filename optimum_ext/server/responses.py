"""Responses on the wire: one JSON value, or server-sent events."""

import asyncio
import json
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping
from typing import Any

from fastapi.responses import Response, StreamingResponse

from .bodies import Generating, StreamOptions
from .choices import Choices, Json
from .dispatch import Exchange, HungUp
from .refusals import Refusal

_encode = json.JSONEncoder(separators=(",", ":")).encode  # in ASCII, so no character can be taken for a line's end


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(value), status, headers, "application/json")


def refusal_response(refusal: Refusal) -> Response:
    return json_response(refusal.body, refusal.status, refusal.headers)


async def respond(exchange: Exchange, choices: Choices, body: Generating, model: str) -> Response:
    kind = choices.chunk_kind if body.stream else choices.whole_kind
    head = {"id": f"{choices.id_prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time())}
    head["model"] = model
    if body.stream:
        await exchange.accepted()
        events = _events(exchange, choices, head, body.stream_options or StreamOptions())
        unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(events, headers=unbuffered, media_type="text/event-stream")
    updates = [pair async for pair in exchange.updates()]

    def build() -> Response:
        deque(choices.begin(), 0)
        for pair in updates:
            deque(choices.take(*pair), 0)
        return json_response(head | {"choices": choices.whole(), "usage": _usage(exchange)})

    return await asyncio.to_thread(build)


async def _events(exchange: Exchange, choices: Choices, head: Json, options: StreamOptions) -> AsyncIterator[str]:
    opening = f"data: {_encode(head)[:-1]}"

    def event(choice: Json) -> str:
        usage = _encode(_usage(exchange)) if options.continuous_usage_stats else "null"
        ending = f',"usage":{usage}' if options.include_usage else ""
        return f'{opening},"choices":[{_encode(choice)}]{ending}}}\n\n'

    for choice in choices.begin():
        yield event(choice)
    try:
        async for pair in exchange.updates():
            for choice in choices.take(*pair):
                yield event(choice)
    except HungUp:
        return
    except Refusal as refusal:
        yield f"data: {_encode(refusal.body)}\n\n"
    else:
        if options.include_usage:
            yield f"data: {_encode(head | {'choices': [], 'usage': _usage(exchange)})}\n\n"
    yield "data: [DONE]\n\n"


def _usage(exchange: Exchange) -> Json:
    usage = exchange.usage
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
