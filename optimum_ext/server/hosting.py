"""Where replicas run: one in this process, or each in a process of its own."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue
from typing import Any, Protocol

from ..api.model import NeuronModelForCausalLM
from ..distributed.cores import take_share
from ..errors import OptimumExtError, StepError
from .jobs import Order, Ready, Report
from .prefill_node import PrefillNode
from .replica import Replica
from .vocabulary import Vocabulary

_STOP_SECONDS = 10.0
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

# Gives a model and its system messages, and closes the model afterwards.
Load = Callable[[], AbstractContextManager[tuple[NeuronModelForCausalLM, list[Any]]]]
Receive = Callable[[int, Report], None]


class Replicas(Protocol):
    ready: list[Ready]

    def send(self, index: int, order: Order) -> None:
        """Returns at once."""

    def run(self, receive: Receive) -> None:
        """On the main thread, until they are stopped or all dead."""

    def stop(self) -> None: ...


class InThisProcess:
    def __init__(self, model: NeuronModelForCausalLM, system: list[Any], node: PrefillNode | None) -> None:
        self.vocabulary = Vocabulary(model.assets, model.engine.core.limits.vocabulary)
        self._replica, self._intake = Replica(model, self.vocabulary, node), ThreadPoolExecutor(1)
        self.ready = [Ready(model.engine.core.limits, system, self._replica.report())]

    def send(self, index: int, order: Order) -> None:
        self._intake.submit(self._replica.receive, order)

    def run(self, receive: Receive) -> None:
        self._replica.run(lambda report: receive(0, report))

    def stop(self) -> None:
        self._replica.stop()


class InProcesses:
    def __init__(self, connections: Sequence[Connection]) -> None:
        self._connections, self._is_stopped = connections, False
        self._senders = [ThreadPoolExecutor(1) for _ in connections]
        self.ready = [self._greeting(index) for index in range(len(connections))]

    def send(self, index: int, order: Order | None) -> None:
        self._senders[index].submit(self._connections[index].send, order)

    def run(self, receive: Receive) -> None:
        living = {connection: index for index, connection in enumerate(self._connections)}
        last = [own.report for own in self.ready]
        while living:
            for connection in wait(list(living)):
                assert isinstance(connection, Connection)
                index = living[connection]
                try:
                    last[index] = connection.recv()
                except (EOFError, OSError):
                    del living[connection]
                    if self._is_stopped or last[index].death:
                        continue
                    last[index] = Report(last[index].stats, death=f"The process of replica {index} has died.")
                receive(index, last[index])

    def stop(self) -> None:
        self._is_stopped = True
        for index in range(len(self._connections)):
            self.send(index, None)

    def _greeting(self, index: int) -> Ready:
        try:
            greeting = self._connections[index].recv()
        except (EOFError, OSError) as cause:
            raise StepError(f"Replica {index} died while loading, as happens when memory runs out.") from cause
        if isinstance(greeting, Exception):
            raise type(greeting)(f"Replica {index}: {greeting}")
        return greeting


@contextmanager
def in_processes(loads: Sequence[Load], node: PrefillNode | None) -> Iterator[InProcesses]:
    """No process is left afterwards."""
    context, connections, processes = multiprocessing.get_context("spawn"), [], []
    try:
        for index, load in enumerate(loads):
            ours, theirs = context.Pipe()
            process = context.Process(target=_host, args=(theirs, load, node, index, len(loads)))
            with theirs, handling(signal.SIG_IGN):  # which it inherits: when to stop is for the front to say
                process.start()
            connections.append(ours)
            processes.append(process)
        yield InProcesses(connections)
        for process in processes:
            process.join(_STOP_SECONDS)
    finally:
        for process in processes:
            process.kill()
            process.join()


@contextmanager
def handling(handler: Any) -> Iterator[None]:
    """The signals that ask a server to stop."""
    before = {number: signal.signal(number, handler) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, own in before.items():
            signal.signal(number, own)


def _host(connection: Connection, load: Load, node: PrefillNode | None, index: int, count: int) -> None:
    take_share(index, count, None)
    loaded: SimpleQueue[InThisProcess] = SimpleQueue()

    def listen() -> None:
        try:
            order, own = connection.recv(), loaded.get()
            while order is not None:
                own.send(0, order)
                order = connection.recv()
            own.stop()
        except (EOFError, OSError):  # the front has been killed
            os._exit(1)

    threading.Thread(target=listen, daemon=True).start()
    try:
        with load() as (model, system):
            loaded.put(replica := InThisProcess(model, system, node))
            connection.send(replica.ready[0])
            replica.run(lambda _, report: connection.send(report))
    except Exception as error:
        with suppress(OSError):
            connection.send(error if isinstance(error, OptimumExtError) else StepError(repr(error)))
