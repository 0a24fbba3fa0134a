"""Rank 0's side of the ranks: giving commands, collecting answers, and ending all of them when one fails.

Rank 0's own part runs in a thread, so the caller only ever waits for an event. Ctrl-C then leaves the ranks in step,
and a rank that hangs can't hang the caller.
"""

import itertools
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from queue import SimpleQueue

from torch import Tensor

from ..engine.core import closed
from ..errors import OptimumExtError, StepError
from ..plan.plan import Plan
from ..plan.torchrun import Torchrun
from .channel import Channel, Header
from .failures import error_of, failure_of
from .heartbeat import BEAT_SECONDS
from .identity import describe, identify
from .joining import await_ranks, start_worker
from .messages import Message
from .rank import Rank
from .status import IDLE, WAITING, WorkerStatus
from .watchdog import Watchdog

_ECHO_SECONDS = 3.0  # for which a rank's loss of another waits for the cause to show
_STOP_SECONDS = 5.0
_AGAIN = "Load the model again."

Show = Callable[[Message], Tensor]


class PendingCall:
    """A command's answers, by rank."""

    def __init__(self, number: int, ranks: Collection[int], show: Show | None = None) -> None:
        self.number, self.ranks, self.show = number, ranks, show
        self.answers: dict[int, Message] = {}
        self.failure: Callable[[], Exception] | None = None
        self.done = threading.Event()

    def wait(self) -> dict[int, Message]:
        self.done.wait()
        if self.failure:
            raise self.failure()
        return self.answers


class WorkerPool:
    def __init__(self, plan: Plan) -> None:
        """Workers go on starting in the background."""
        self.everyone, self._timeout = range(plan.config.world_size), plan.source.options.worker_timeout
        self.greetings = PendingCall(0, self.everyone)
        self._asked, self._numbers, self._lock = {0: self.greetings}, itertools.count(1), threading.RLock()
        self._commands: SimpleQueue[Callable[[int], Message] | None] = SimpleQueue()
        self._watch, self._status, self._owner = Watchdog(self.everyone, self._timeout), WorkerStatus(IDLE), os.getpid()
        self._channels: dict[int, Channel] = {}
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._failure: Callable[[], Exception] | None = None
        self._report: Header | None = None  # of that, for torchrun's ranks
        self._ending = threading.Event()
        self.exclusive = threading.RLock()  # while a thread holds it, the others' commands wait
        self.torchrun, description = Torchrun.find(), None
        if self.torchrun:
            self._channels, store = await_ranks(self.torchrun, self._timeout)
            address = self._channels[self.everyone[-1]].socket.getsockname()[0].removeprefix("::ffff:")
            rank = Rank(plan, self._status, self._show, store, address)
        else:
            rank, description = Rank(plan, self._status, self._show), describe(plan)
        self.prepared, self.timelines = rank.prepared, rank.timelines
        self._take(0, Message({"answers": 0, "facts": identify(plan)}))
        self._serving = _thread("rank 0", self._serve, rank)
        self._watching = _thread("watch", self._oversee, description)

    def ask(
        self, command: Message | list[Message], ranks: Collection[int] = (), show: Show | None = None
    ) -> PendingCall:
        """Every rank gets the command, or its own form of it, and `ranks` answer. It returns at once."""
        asked = PendingCall(next(self._numbers), ranks, show)

        def numbered(rank: int) -> Message:
            own = command if isinstance(command, Message) else command[rank]
            return Message(own.header | {"number": asked.number}, own.tensors)

        if os.getpid() != self._owner:
            raise StepError(f"This model's ranks belong to process {self._owner}, not to its forks. {_AGAIN}")
        with self.exclusive, self._lock:
            if self._failure:
                raise self._failure()
            self._commands.put(numbered)
            if ranks:
                self._asked[asked.number] = asked
        return asked

    def tell(self, header: Header) -> None:
        """As `ask` with no answer, and safe in a finalizer."""
        self._commands.put(lambda _: Message(header | {"number": -1}))

    def failure(self) -> Exception | None:
        return self._failure() if self._failure else None

    def close(self, cause: BaseException | None = None) -> None:
        """No process is left when it returns. torchrun's ranks are told of a cause."""
        if os.getpid() == self._owner:
            self._end(closed, failure_of(cause) if isinstance(cause, Exception) else None)
            if not threading.current_thread().name.startswith("optimum-ext"):
                self._watching.join()

    def _end(self, failure: Callable[[], Exception], report: Header | None) -> None:
        with self._lock:
            if self._failure is None:
                self._failure, self._report = failure, report
                self._ending.set()

    def _fail(self, error: OptimumExtError, delay: float = 0.0) -> None:
        """The first failure is the one that is reported."""

        def again() -> Exception:
            copy = type(error)(str(error))
            copy.__cause__ = error.__cause__
            return copy

        self._ending.wait(delay)
        self._end(again, failure_of(error))

    def _serve(self, own: Rank) -> None:
        while (command := self._commands.get()) is not None:
            try:
                for rank, channel in self._channels.items():
                    with suppress(OSError), self._status.during(WAITING):  # its listener finds out why
                        command(rank).send(channel)
                if answer := own.run(command(0)):
                    self._take(0, answer)
            except Exception as error:
                self._take(0, Message(failure_of(error, self._status.has_lost_a_peer)), error)
                break
        own.close()

    def _listen(self, rank: int) -> None:
        channel = self._channels[rank]
        try:
            while True:
                if "shows" in (message := Message.receive(channel)).header:
                    Message({}, [self._show(message)]).send(channel)
                else:
                    self._take(rank, message)
        except OSError:
            if not self._ending.is_set():
                self._fail(StepError(f"Rank {rank} has died: {self._fate(rank)}. {_AGAIN}"))
        except Exception as error:
            self._take(0, Message(failure_of(error, self._status.has_lost_a_peer)), error)

    def _show(self, message: Message) -> Tensor:
        show = self._asked[message.header["shows"]].show
        assert show is not None
        return show(message)

    def _take(self, rank: int, message: Message, cause: Exception | None = None) -> None:
        header = message.header
        if "state" in header:
            self._watch.hear(rank, header["state"], header["progress"])
        elif "failed" in header:
            error = error_of(header, f"Rank {rank} failed")
            error.__cause__ = cause
            if header["is_echo"]:
                _thread("echo", self._fail, error, _ECHO_SECONDS)
            else:
                self._fail(error)
        else:
            with self._lock:
                if asked := self._asked.get(header["answers"]):
                    asked.answers[rank] = message
                    if len(asked.answers) == len(asked.ranks):
                        self._asked.pop(asked.number).done.set()

    def _fate(self, rank: int) -> str:
        with suppress(KeyError, subprocess.TimeoutExpired, ValueError):
            if (status := self._processes[rank].wait(1)) >= 0:
                return f"its process exited with status {status}"
            hint = ", as happens when memory runs out" * (status == -signal.SIGKILL)
            return f"its process got {signal.Signals(-status).name}{hint}"
        return "its connection has ended"

    def _oversee(self, description: Header | None) -> None:
        """Workers die with the thread that starts them, so that is this one, which ends them itself."""
        try:
            for rank in self.everyone[1:] if description else ():
                self._channels[rank], self._processes[rank] = start_worker(rank)
            for rank, channel in self._channels.items():
                _thread(f"listener {rank}", self._listen, rank)
                if description:
                    _thread("greeter", _try_to_send, channel, description)
            self._watch_for_hangs()
        except Exception as error:
            self._fail(StepError(f"Rank {len(self._channels) + 1} couldn't be started: {error}."))
        finally:
            self._stop()

    def _watch_for_hangs(self) -> None:
        before = time.monotonic()
        while not self._ending.wait(BEAT_SECONDS):
            # A long gap is this process's own: it was stopped, or the machine slept.
            passed, before = min(time.monotonic() - before, 2 * BEAT_SECONDS), time.monotonic()
            self._watch.hear(0, self._status.state, self._status.progress)
            if not self._asked:
                self._watch.rest()
            elif hung := self._watch.hung_after(passed):
                self._fail(
                    StepError(
                        f"Rank {', '.join(map(str, hung))} hung: it got nowhere for worker_timeout="
                        f"{self._timeout:g} seconds. {_AGAIN} If the rank is only slow, raise worker_timeout."
                    )
                )

    def _stop(self) -> None:
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            process.wait()
        self._commands.put(None)
        if self.torchrun:
            if self._report is None:
                self._serving.join(_STOP_SECONDS)  # what it has begun, the others can finish only with it
            stop = {"do": "stop", "failure": self._report}
            for sender in [_thread("stop", _try_to_send, own, stop) for own in self._channels.values()]:
                sender.join(BEAT_SECONDS)
        self._status.is_stopped = True
        for channel in self._channels.values():
            channel.close()
        with self._lock:
            asked, self._asked = self._asked, {}
        for own in asked.values():
            own.failure = self._failure
            own.done.set()
        self._serving.join(_STOP_SECONDS)


def _try_to_send(channel: Channel, header: Header) -> None:
    with suppress(OSError):
        channel.send(header)


def _thread(name: str, work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name=f"optimum-ext {name}", daemon=True)
    thread.start()
    return thread
