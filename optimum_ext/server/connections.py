"""Accepting connections, so that silent ones can't use up the process's files."""

import asyncio
import resource
import socket
import time
from contextlib import suppress
from typing import cast

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

SILENCE_SECONDS = 15.0  # for which a client may send nothing before its request is whole
_MOST_FILES = 1 << 16
_FILES_OF_OUR_OWN = 128  # such as the weights, imports, and pipes to the ranks
_SPARE_CONNECTIONS = 32  # that no generating request gets, so that /health and refusals are answered
_RETRY_SECONDS = 0.05
_TICKS_A_SECOND = 10  # uvicorn's


def raise_file_limit() -> int:
    """Raise the soft limit on open files towards the hard one. Returns how many connections there is room for."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):  # macOS has a lower limit of its own
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    files = _MOST_FILES if soft == resource.RLIM_INFINITY else soft
    return max(files - _FILES_OF_OUR_OWN, files // 2)


def most_requests(room: int) -> int:
    """How many requests may be generating or queued, given the room for connections."""
    return max(room - _SPARE_CONNECTIONS, room // 2)


class _Connection(H11Protocol):
    """uvicorn's, which times a connection out only between requests."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.heard_at = time.monotonic()
        super().connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self.heard_at = time.monotonic()
        super().data_received(data)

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
    """uvicorn with our own loop for accepting. asyncio's would accept until no file is left, and log each failure."""

    def __init__(self, config: uvicorn.Config, room: int) -> None:
        super().__init__(config)
        self._room = room
        self.connections = cast(set[_Connection], self.server_state.connections)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._accepting = [asyncio.create_task(self._accept(listener)) for listener in sockets or ()]

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_A_SECOND == 0:
            deadline = time.monotonic() - SILENCE_SECONDS
            for connection in [each for each in self.connections if each.heard_at < deadline and each.is_receiving]:
                connection.transport.abort()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self._accepting:
            task.cancel()
        await asyncio.wait(self._accepting)
        await super().shutdown(sockets)

    async def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
                await loop.connect_accepted_socket(lambda: _Connection(self.config, self.server_state, {}), client)
            except OSError:  # the client has gone already, or something else has used the files up
                await asyncio.sleep(_RETRY_SECONDS)
            while len(self.connections) > self._room:
                await asyncio.sleep(0 if self._drop_quietest() else _RETRY_SECONDS)

    def _drop_quietest(self) -> bool:
        """Close the connection that has waited longest for its client. Returns whether there was one."""
        waiting = [connection for connection in self.connections if connection.waits_for_client]
        if waiting:
            min(waiting, key=lambda connection: connection.heard_at).transport.abort()
        return bool(waiting)
