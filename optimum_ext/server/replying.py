"""Turning the replicas' updates into a response, whole or as a stream of events, in any API's shape."""

import asyncio
import itertools
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from .dispatch import PendingRequest
from .errors import ApiError
from .gateway import Exchange, Usage, encode_json, json_response
from .protocol import Delta, Update

Json = dict[str, Any]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Writer(ABC):
    """One response in an API's shape. It yields a stream's events as it is told of updates, and adds them up."""

    def frame(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {encode_json(event)}\n\n"

    last_frame = ""

    @abstractmethod
    def begin(self) -> Iterator[Json]: ...

    @abstractmethod
    def add(self, prompt: int, update: Update) -> Iterator[Json]: ...

    @abstractmethod
    def end(self) -> Iterator[Json]: ...

    @abstractmethod
    def fail(self, error: ApiError) -> Iterator[Json]: ...

    @abstractmethod
    def whole(self) -> Json:
        """The response without a stream, once it has ended."""


@dataclass
class Block:
    """A run of reasoning or of content, or one tool call, whose text is its arguments."""

    kind: Literal["reasoning", "content", "call"]
    index: int
    name: str = ""
    id: str = field(default_factory=lambda: new_id(""))
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(Writer):
    """A writer for an API in which one reply is a list of blocks, each of which opens, grows and closes."""

    def __init__(self, usage: Usage, is_warming: bool, shows_reasoning: bool = True) -> None:
        """A request that `is_warming` only fills the prefix cache. The engine makes one token, which is discarded."""
        self.blocks: list[Block] = []
        self.last: Delta | None = None
        self._usage, self._is_warming, self._shows_reasoning = usage, is_warming, shows_reasoning

    def add(self, prompt: int, update: Update) -> Iterator[Json]:
        assert isinstance(update, Delta)
        if self._is_warming:
            self._usage.completion_tokens = self._usage.reasoning_tokens = 0
        for segment_kind, text, call in () if self._is_warming else update.segments:
            kind: Any = "call" if call else segment_kind
            if kind == "markup" or (kind == "reasoning" and not self._shows_reasoning):
                continue
            if not self.blocks or self.blocks[-1].kind != kind or (call and call.name):
                yield from self.close_last()
                self.blocks.append(Block(kind, len(self.blocks), call.name if call else ""))
                yield from self.open(self.blocks[-1])
            if piece := call.arguments if call else text:
                self.blocks[-1].pieces.append(piece)
                yield from self.grow(self.blocks[-1], piece)
        self.last = update

    def close_last(self) -> Iterator[Json]:
        return self.close(self.blocks[-1]) if self.blocks else iter(())

    @abstractmethod
    def open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def grow(self, block: Block, piece: str) -> Iterator[Json]: ...

    @abstractmethod
    def close(self, block: Block) -> Iterator[Json]: ...


async def respond(pending: PendingRequest, writer: Writer, is_streamed: bool, request: Request) -> Response:
    if is_streamed:
        exchange = Exchange.of(request.scope)
        await pending.accepted()
        unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return StreamingResponse(_frames(pending, writer, exchange), 200, unbuffered, "text/event-stream")
    updates = [pair async for pair in pending.updates()]

    def build() -> Response:
        for _ in itertools.chain(writer.begin(), *(writer.add(*pair) for pair in updates), writer.end()):
            pass
        return json_response(writer.whole())

    return await asyncio.to_thread(build)


async def _frames(pending: PendingRequest, writer: Writer, exchange: Exchange) -> AsyncIterator[str]:
    """Yield a stream's server-sent events, those of one update together."""

    def framed(events: Iterator[Json]) -> str:
        return "".join(map(writer.frame, events))

    yield framed(writer.begin())
    try:
        async for pair in pending.updates():
            if frames := framed(writer.add(*pair)):
                yield frames
    except ClientDisconnect:
        return
    except ApiError as error:
        yield framed(writer.fail(exchange.reported(error))) + writer.last_frame
    else:
        yield framed(writer.end()) + writer.last_frame
