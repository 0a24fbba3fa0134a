"""Joining the loaded replicas to the HTTP server, and running them. The first replica has the main thread."""

import gc
import threading
from collections.abc import Callable

from ..distributed.protocol import Stop
from ..errors import StepError
from .app import build_app
from .dispatch import Dispatcher
from .hosting import Replicas, on_stop_signals
from .listening import HttpServer
from .preprocessing import Preprocessor
from .vocabulary import Vocabulary


def serve(
    server: HttpServer,
    name: str,
    replicas: Replicas,
    vocabulary: Vocabulary,
    max_queue_size: int,
    on_ready: Callable[[int], None],
) -> None:
    """Serve until SIGTERM or Ctrl-C, and then until the accepted requests have finished.

    `on_ready` gets the sequence length, which is the shortest that memory has left any replica.
    """
    dispatcher = Dispatcher(replicas, max_queue_size, server.max_requests, server.gateway.registry)
    shortest = min((replica.ready for replica in replicas), key=lambda ready: ready.limits.sequence_length)
    app = build_app(name, Preprocessor(vocabulary, shortest.limits, shortest.system), dispatcher)

    def run_replica(index: int) -> None:
        replicas[index].run(lambda report: server.loop.call_soon_threadsafe(dispatcher.receive, index, report))

    def stop_replicas(_: object) -> None:
        for replica in replicas:
            replica.send(Stop())

    gc.collect()
    gc.freeze()  # or a full collection would hold up every stream while it walks through torch's modules
    with on_stop_signals(server.on_signal):
        server.gateway.app, server.is_busy = app, lambda: any(dispatcher.loads)
        server.serving.add_done_callback(stop_replicas)
        for index in range(1, len(replicas)):
            threading.Thread(target=run_replica, args=(index,), daemon=True).start()
        on_ready(shortest.limits.sequence_length)
        run_replica(0)
        server.serving.result()  # once the engine is dead, the front end goes on answering 503
    if dispatcher.death:
        raise StepError(dispatcher.death)
