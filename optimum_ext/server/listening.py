"""The HTTP server: accepting connections within the limit on open files, on a thread of its own, and stopping."""

import asyncio
import resource
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from typing import Any, cast

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from .._progress import logger
from .access import listening_errors
from .gateway import Gateway

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep an idle connection
_LINGER_SECONDS = 15.0  # for clients that neither finish sending nor read, once a stopping server has no work
SILENCE_SECONDS = 15.0  # for which a client may send nothing before its request is whole
_MAX_FILES = 1 << 16
_RESERVED_FILES = 128  # such as the weights, imports, and pipes to the ranks
_SPARE_CONNECTIONS = 32  # that no generating request gets, so that /health and refusals are answered
_RETRY_SECONDS = 0.05
_TICKS_PER_SECOND = 10  # of uvicorn's main loop


def _raise_file_limit() -> int:
    """Raise the soft limit on open files towards the hard one. Returns how many connections there is room for."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):  # macOS may allow less than the hard limit
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    files = _MAX_FILES if soft == resource.RLIM_INFINITY else soft
    return max(files - _RESERVED_FILES, files // 2)


class _Connection(H11Protocol):
    """A connection that records when its client last sent anything. uvicorn times out only between requests."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.last_received = time.monotonic()
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self.last_received = time.monotonic()
        super().data_received(data)

    def send_400_response(self, msg: str) -> None:
        cast(Gateway, self.config.app).count_refusal(400, "malformed_http")
        super().send_400_response(msg)

    @property
    def is_receiving(self) -> bool:
        """Whether a request is due, or has begun and isn't whole."""
        if self.cycle is None or self.cycle.response_complete:
            return self.timeout_keep_alive_task is None
        return self.cycle.more_body

    @property
    def waits_for_client(self) -> bool:
        return self.is_receiving or self.cycle.response_complete or self.flow.write_paused


class HttpServer(uvicorn.Server):
    """uvicorn with a bounded accept loop. asyncio's would accept until no file is left, and log each failure."""

    def __init__(self, gateway: Gateway) -> None:
        quiet: dict[str, Any] = {"log_config": None, "log_level": "error", "access_log": False}
        config = uvicorn.Config(gateway, lifespan="off", ws="none", timeout_keep_alive=_KEEP_ALIVE_SECONDS, **quiet)
        super().__init__(config)
        self.gateway, self.loop, self._room = gateway, asyncio.new_event_loop(), _raise_file_limit()
        self.max_requests = max(self._room - _SPARE_CONNECTIONS, self._room // 2)  # that generate at once
        self.is_busy: Callable[[], bool] = lambda: False
        self._connections = cast(set[_Connection], self.server_state.connections)

    @contextmanager
    def listening(self, listener: socket.socket) -> Iterator[None]:
        """Answer on another thread, until `on_signal` is called or the block ends."""
        with listening_errors(*listener.getsockname()[:2]):
            listener.listen(_BACKLOG)
        self.serving = asyncio.run_coroutine_threadsafe(self.serve([listener]), self.loop)
        threading.Thread(target=self.loop.run_forever, name="front", daemon=True).start()
        try:
            yield
        finally:
            if self.gateway.app is None:  # loading has failed, so there is no request to wait for
                self.should_exit = self.force_exit = True
                wait([self.serving], _LINGER_SECONDS)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._accepting = [asyncio.create_task(self._accept(listener)) for listener in sockets or ()]

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SECOND == 0:
            deadline = time.monotonic() - SILENCE_SECONDS
            for connection in list(self._connections):
                if connection.last_received < deadline and connection.is_receiving:
                    connection.transport.abort()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self._accepting:
            task.cancel()
        await asyncio.wait(self._accepting)
        if not self.force_exit:
            logger.info("Stopping once the requests in progress have ended. A second signal stops at once.")
        closing, busy_at, unsent = asyncio.create_task(super().shutdown(sockets)), time.monotonic(), list[int]()
        while not closing.done():
            await asyncio.wait([closing], timeout=_RETRY_SECONDS)
            transports = [connection.transport for connection in self._connections]
            before, unsent = unsent, [transport.get_write_buffer_size() for transport in transports]
            if self.is_busy() or unsent != before:
                busy_at = time.monotonic()
            elif time.monotonic() > busy_at + _LINGER_SECONDS:
                for transport in transports:
                    transport.abort()
        await closing

    def on_signal(self, number: int, frame: object) -> None:
        if self.should_exit:
            sys.exit(128 + number)
        self.should_exit = True

    async def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
                await loop.connect_accepted_socket(lambda: _Connection(self.config, self.server_state, {}), client)
            except OSError:  # the client has gone already, or something else has used the files up
                await asyncio.sleep(_RETRY_SECONDS)
            while len(self._connections) > self._room:
                await asyncio.sleep(0 if self._drop_quietest() else _RETRY_SECONDS)

    def _drop_quietest(self) -> bool:
        """Close the connection that has waited longest for its client. Returns whether there was one."""
        waiting = [connection for connection in self._connections if connection.waits_for_client]
        if waiting:
            min(waiting, key=lambda connection: connection.last_received).transport.abort()
        return bool(waiting)
