"""A server's life: uvicorn on a thread of its own, the replicas on the main one, and how they stop."""

import asyncio
import gc
import socket
import sys
import threading
import time
from collections.abc import Callable

import uvicorn

from .._progress import logger
from ..errors import StepError
from .access import Access
from .address import cannot_listen
from .app import build_app
from .connections import HttpServer, most_requests, raise_file_limit
from .dispatch import Dispatcher
from .hosting import Replicas, handling
from .intake import Intake
from .jobs import Report
from .vocabulary import Vocabulary

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75  # longer than clients and load balancers keep an idle connection
_LINGER_SECONDS = 15.0  # for clients that neither finish sending nor read, once a stopping server has no work


class Server:
    def __init__(
        self, name: str, replicas: Replicas, vocabulary: Vocabulary, access: Access, max_queue_size: int
    ) -> None:
        room = raise_file_limit()
        self._replicas, self._dispatcher = replicas, Dispatcher(replicas, max_queue_size, most_requests(room))
        limits, system, _ = min(replicas.ready, key=lambda ready: ready.limits.sequence_length)
        app = build_app(name, Intake(vocabulary, limits, system), self._dispatcher, access)
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._uvicorn, self._loop = HttpServer(config, room), asyncio.new_event_loop()
        self._failure: BaseException | None = None

    def run(self, listener: socket.socket, on_ready: Callable[[], None]) -> None:
        """Returns after SIGTERM or Ctrl-C, once the requests that it has taken have ended."""
        try:
            listener.listen(_BACKLOG)
        except OSError as cause:
            host, port = listener.getsockname()[:2]
            raise cannot_listen(host, port, cause) from cause
        gc.collect()
        gc.freeze()  # or a full collection would hold up every stream while it walks through torch's modules
        front = threading.Thread(target=self._run_front, args=(listener,), name="front", daemon=True)
        with handling(self._on_signal):
            front.start()
            on_ready()
            self._replicas.run(self._receive)
            front.join()  # with a dead engine, it goes on saying so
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
            self._replicas.stop()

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
