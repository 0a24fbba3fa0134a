"""Where replicas run: one in this process, or each in a child process."""

import os
import pickle
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Protocol

from msgspec.structs import replace

from ..api.model import NeuronModelForCausalLM
from ..distributed.launch import start_child
from ..distributed.protocol import Channel, Failure, Message, Stop
from ..distributed.worker import pin_to_cores
from ..errors import StepError
from .prefill_node import PrefillNode
from .protocol import Ready, Report, StartReplica
from .replica import Replica
from .vocabulary import Vocabulary

_STOP_SECONDS = 10.0

# Gives a model and its system messages, and closes the model afterwards.
Load = Callable[[], AbstractContextManager[tuple[NeuronModelForCausalLM, list[Any]]]]
OnReport = Callable[[int, Report], None]  # with the replica's index


class Replicas(Protocol):
    ready: list[Ready]

    def send(self, index: int, message: Message) -> None:
        """Queue a Submit, an Abort or a Stop for one replica, without waiting."""

    def run(self, on_report: OnReport) -> None:
        """Block the main thread until every replica has stopped or died."""


class LocalReplica:
    def __init__(self, model: NeuronModelForCausalLM, system: list[Any], node: PrefillNode | None) -> None:
        self.vocabulary = Vocabulary(model.assets, model.engine.core.limits.vocabulary)
        self._replica, self._receiver = Replica(model, self.vocabulary, node), ThreadPoolExecutor(1)
        self.ready = [Ready(model.engine.core.limits, system, self._replica.report())]

    def send(self, index: int, message: Message) -> None:
        self._receiver.submit(self._replica.receive, message)

    def run(self, on_report: OnReport) -> None:
        self._replica.run(partial(on_report, 0))


class InChildProcesses:
    """Making it waits until every replica has loaded its model."""

    def __init__(self, channels: Sequence[Channel]) -> None:
        self._channels, self._is_stopping = channels, False
        self._senders = [ThreadPoolExecutor(1) for _ in channels]
        self.ready = [self._await_ready(index) for index in range(len(channels))]

    def send(self, index: int, message: Message) -> None:
        self._is_stopping |= isinstance(message, Stop)
        self._senders[index].submit(self._channels[index].send, message)

    def run(self, on_report: OnReport) -> None:
        listeners = [
            threading.Thread(target=self._listen, args=(index, on_report), daemon=True)
            for index in range(len(self._channels))
        ]
        for listener in listeners:
            listener.start()
        for listener in listeners:
            listener.join()

    def _await_ready(self, index: int) -> Ready:
        try:
            message = self._channels[index].receive()
        except OSError as cause:
            raise StepError(f"Replica {index} died while loading, as happens when memory runs out.") from cause
        if isinstance(message, Failure):
            raise message.blaming(f"Replica {index}")
        assert isinstance(message, Ready)
        return message

    def _listen(self, index: int, on_report: OnReport) -> None:
        last = self.ready[index].report
        with suppress(OSError):
            while isinstance(message := self._channels[index].receive(), Report):
                on_report(index, last := message)
        if not (self._is_stopping or last.death):
            on_report(index, replace(last, updates=[], running=0, death=f"The process of replica {index} has died."))


@contextmanager
def start_replicas(loads: Sequence[Load], node: PrefillNode | None) -> Iterator[InChildProcesses]:
    """Start a replica for each of `loads`. No process is left afterwards."""
    with ExitStack() as stack:
        children = []
        for index in range(len(loads)):
            with on_stop_signals(signal.SIG_IGN):  # the child inherits this: it stops when the front end says so
                channel, process = start_child(replica_main, index)
            stack.callback(process.wait)
            stack.callback(process.kill)
            children.append((channel, process))
        for (channel, _), load in zip(children, loads, strict=True):
            channel.try_send(StartReplica(pickle.dumps((load, node, len(loads)))))
        yield InChildProcesses([channel for channel, _ in children])
        for _, process in children:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)


@contextmanager
def on_stop_signals(handler: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def replica_main(index: int, channel: Channel) -> None:
    """The process of one replica."""
    loaded: SimpleQueue[LocalReplica] = SimpleQueue()

    def listen() -> None:
        with suppress(OSError):
            message, replica = channel.receive(), loaded.get()
            while True:
                replica.send(0, message)
                message = channel.receive()
        os._exit(1)  # the front end has been killed

    try:
        start = channel.receive()
        assert isinstance(start, StartReplica)
        load, node, count = pickle.loads(start.pickled)
        pin_to_cores(index, count)
        threading.Thread(target=listen, daemon=True).start()
        with load() as (model, system):
            loaded.put(replica := LocalReplica(model, system, node))
            channel.send(replica.ready[0])
            replica.run(lambda _, report: channel.send(report))
    except Exception as error:
        channel.try_send(Failure(error))
