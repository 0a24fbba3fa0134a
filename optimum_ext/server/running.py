"""Running the server: accepting connections within the limit on open files, its threads, and how it stops.

uvicorn has a separate thread, and the replicas have the main one.
"""

import asyncio
import gc
import resource
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import cast

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from .._progress import logger
from ..distributed.protocol import Stop
from ..errors import StepError
from .access import Access, cannot_listen
from .app import build_app
from .dispatch import Dispatcher
from .hosting import Replicas, on_stop_signals
from .preprocessing import Preprocessor
from .protocol import Report
from .vocabulary import Vocabulary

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

    @property
    def is_receiving(self) -> bool:
        """Whether a request is due, or has begun and isn't whole."""
        if self.cycle is None or self.cycle.response_complete:
            return self.timeout_keep_alive_task is None
        return self.cycle.more_body

    @property
    def waits_for_client(self) -> bool:
        return self.is_receiving or self.cycle.response_complete or self.flow.write_paused


class _HttpServer(uvicorn.Server):
    """uvicorn with a bounded accept loop. asyncio's would accept until no file is left, and log each failure."""

    def __init__(self, config: uvicorn.Config, room: int) -> None:
        super().__init__(config)
        self._room = room
        self.connections = cast(set[_Connection], self.server_state.connections)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._accepting = [asyncio.create_task(self._accept(listener)) for listener in sockets or ()]

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SECOND == 0:
            deadline = time.monotonic() - SILENCE_SECONDS
            for connection in list(self.connections):
                if connection.last_received < deadline and connection.is_receiving:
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
            min(waiting, key=lambda connection: connection.last_received).transport.abort()
        return bool(waiting)


class Server:
    def __init__(
        self, name: str, replicas: Replicas, vocabulary: Vocabulary, access: Access, max_queue_size: int
    ) -> None:
        room = _raise_file_limit()
        max_requests = max(room - _SPARE_CONNECTIONS, room // 2)  # that may be generating or queued
        self._replicas, self._dispatcher = replicas, Dispatcher(replicas, max_queue_size, max_requests)
        shortest = min(replicas.ready, key=lambda ready: ready.limits.sequence_length)
        app = build_app(name, Preprocessor(vocabulary, shortest.limits, shortest.system), self._dispatcher, access)
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._uvicorn, self._loop = _HttpServer(config, room), asyncio.new_event_loop()
        self._failure: BaseException | None = None

    def run(self, listener: socket.socket, on_ready: Callable[[], None]) -> None:
        """Serve until SIGTERM or Ctrl-C, and then until the accepted requests have finished."""
        try:
            listener.listen(_BACKLOG)
        except OSError as cause:
            host, port = listener.getsockname()[:2]
            raise cannot_listen(host, port, cause) from cause
        gc.collect()
        gc.freeze()  # or a full collection would hold up every stream while it walks through torch's modules
        front = threading.Thread(target=self._run_front, args=(listener,), name="front", daemon=True)
        with on_stop_signals(self._on_signal):
            front.start()
            on_ready()
            self._replicas.run(self._receive)
            front.join()  # once the engine is dead, it goes on answering 503
        if self._failure:
            raise self._failure
        if death := self._dispatcher.death:
            raise StepError(death)

    def _on_signal(self, number: int, frame: object) -> None:
        if self._uvicorn.should_exit:
            sys.exit(128 + number)
        self._uvicorn.should_exit = True

    def _receive(self, replica: int, report: Report) -> None:
        self._loop.call_soon_threadsafe(self._dispatcher.receive, replica, report)

    def _run_front(self, listener: socket.socket) -> None:
        try:
            self._loop.run_until_complete(self._serve(listener))
        except BaseException as error:
            self._failure = error
        finally:
            for index in range(len(self._replicas.ready)):
                self._replicas.send(index, Stop())

    async def _serve(self, listener: socket.socket) -> None:
        serving, busy_at = asyncio.create_task(self._uvicorn.serve([listener])), None
        unsent: list[int] = []
        while not (await asyncio.wait([serving], timeout=0.2))[0]:
            if not self._uvicorn.should_exit:
                continue
            if busy_at is None:
                logger.info("Stopping once the requests in hand have ended. A second signal stops at once.")
            transports = [connection.transport for connection in self._uvicorn.connections]
            before, unsent = unsent, [transport.get_write_buffer_size() for transport in transports]
            if busy_at is None or any(self._dispatcher.loads) or unsent != before:
                busy_at = time.monotonic()
            elif time.monotonic() > busy_at + _LINGER_SECONDS:
                for transport in transports:
                    transport.abort()
        serving.result()
