"""Running replicas in child processes, for --data_parallel_size."""

import os
import pickle
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

from msgspec.structs import replace

from ..distributed.launch import start_child
from ..distributed.protocol import Channel, Failure, Message, Stop, portable_error
from ..distributed.worker import pin_to_cores
from ..errors import StepError
from .protocol import Ready, Report, StartReplica
from .replica import Replica

_STOP_SECONDS = 10.0


class ChildReplica:
    """Stands for a Replica in a child process. Making it waits until that has loaded its model."""

    def __init__(self, index: int, channel: Channel) -> None:
        self._index, self._channel, self._sender, self._is_stopping = index, channel, ThreadPoolExecutor(1), False
        try:
            message = channel.receive()
        except OSError as cause:
            raise StepError(f"Replica {index} died while loading, as happens when memory runs out.") from cause
        if isinstance(message, Failure):
            raise portable_error(message.error, f"Replica {index}: ")
        assert isinstance(message, Ready)
        self.ready = message

    def send(self, message: Message) -> None:
        self._is_stopping |= isinstance(message, Stop)
        self._sender.submit(self._channel.send, message)

    def run(self, on_report: Callable[[Report], object]) -> None:
        last = self.ready.report
        with suppress(OSError):
            while isinstance(message := self._channel.receive(), Report):
                on_report(last := message)
        if not (self._is_stopping or last.death):
            on_report(replace(last, updates=[], running=0, death=f"The process of replica {self._index} has died."))


Replicas = Sequence[Replica | ChildReplica]


@contextmanager
def start_replicas(loads: Sequence[Callable[[], AbstractContextManager[Replica]]]) -> Iterator[Replicas]:
    """Call each of `loads`, which must be picklable, in a new process. No process is left afterwards."""
    with ExitStack() as stack:
        children = []
        for index in range(len(loads)):
            with on_stop_signals(signal.SIG_IGN):  # the child inherits this: it stops when the front end says so
                channel, process = start_child(replica_main, index)
            stack.callback(process.wait)
            stack.callback(process.kill)
            children.append((channel, process))
        for (channel, _), load in zip(children, loads, strict=True):
            channel.try_send(StartReplica(pickle.dumps(load), len(loads)))
        yield [ChildReplica(index, channel) for index, (channel, _) in enumerate(children)]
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

    def listen(replica: Replica) -> None:
        with suppress(OSError):
            while True:
                replica.send(channel.receive())
        os._exit(1)  # the front end has been killed

    try:
        start = channel.receive()
        assert isinstance(start, StartReplica)
        pin_to_cores(index, start.count)
        with pickle.loads(start.load)() as replica:
            threading.Thread(target=listen, args=(replica,), daemon=True).start()
            channel.send(replica.ready)
            replica.run(channel.send)
    except Exception as error:
        channel.try_send(Failure(error))
