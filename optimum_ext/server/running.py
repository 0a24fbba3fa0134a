"""Joining the loaded replicas to the HTTP server, and running them. The first replica has the main thread."""

import gc
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

from ..distributed.protocol import Stop
from ..errors import StepError
from ..plan.plan import Plan
from ..runner.assets import ModelAssets
from ..runner.images import ImageProcessor
from .app import Api
from .dispatch import Dispatcher
from .generation_routes import add_generation_routes
from .hosting import Replicas, on_stop_signals
from .listening import HttpServer
from .preprocessing import Preprocessor
from .protocol import Ready
from .retrieval import Retrieval, add_retrieval_routes
from .vocabulary import Vocabulary


class Routes(NamedTuple):
    add: Callable[[Api, Ready], None]
    longest_input: int = sys.maxsize  # a limit of the checkpoint's own, beside sequence_length


def prepare_routes(plan: Plan, assets: ModelAssets) -> Routes:
    """Do what needs no weights, and refuse a model that no route suits."""
    if not plan.config.generates:
        retrieval = Retrieval(plan, assets)
        return Routes(
            lambda api, ready: add_retrieval_routes(retrieval, ready.limits, api), retrieval.tokenizer.max_length
        )
    vocabulary = Vocabulary(assets, plan.vocabulary)

    def add(api: Api, ready: Ready) -> None:
        images = ImageProcessor(assets, ready.limits.max_context_length) if plan.decoder.vision else None
        add_generation_routes(Preprocessor(vocabulary, ready.limits, ready.system, images), api)

    return Routes(add)


def serve(
    server: HttpServer,
    name: str,
    task: str,
    replicas: Replicas,
    routes: Routes,
    max_queue_size: int,
    on_ready: Callable[[int], None],
) -> None:
    """Serve until SIGTERM or Ctrl-C, and then until the accepted requests have finished.

    `on_ready` gets the sequence length, which is the shortest that memory has left any replica.
    """
    dispatcher = Dispatcher(replicas, max_queue_size, server.max_requests, server.gateway.registry)
    shortest = min((replica.ready for replica in replicas), key=lambda ready: ready.limits.sequence_length)
    longest = min(shortest.limits.sequence_length, routes.longest_input)
    routes.add(api := Api(name, task, longest, dispatcher, shortest.adapters), shortest)

    def run_replica(index: int) -> None:
        replicas[index].run(lambda report: server.loop.call_soon_threadsafe(dispatcher.receive, index, report))

    def stop_replicas(_: object) -> None:
        for replica in replicas:
            replica.send(Stop())

    gc.collect()
    gc.freeze()  # or a full collection would hold up every stream while it walks through torch's modules
    with on_stop_signals(server.on_signal):
        server.gateway.app, server.is_busy = api.app, lambda: any(dispatcher.loads)
        server.serving.add_done_callback(stop_replicas)
        for index in range(1, len(replicas)):
            threading.Thread(target=run_replica, args=(index,), daemon=True).start()
        on_ready(shortest.limits.sequence_length)
        run_replica(0)
        server.serving.result()  # once the engine is dead, the front end goes on answering 503
    if dispatcher.death:
        raise StepError(dispatcher.death)
