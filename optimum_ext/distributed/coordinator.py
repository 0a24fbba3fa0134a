"""Rank 0's side of the ranks: sending commands, collecting replies, and stopping all ranks when one fails.

Rank 0's Worker runs in a thread, so the caller only ever waits for an event. Ctrl-C then leaves the ranks in step,
and a rank that hangs can't hang the caller.
"""

import itertools
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from torch import Tensor

from ..engine.core import closed
from ..errors import StepError
from ..plan.plan import Plan
from ..plan.ranks import Torchrun
from . import protocol
from .identity import describe, identify
from .launch import accept_ranks, start_child, worker_main
from .protocol import Channel, Command, Failure, Frame, HookCall, Message, Reply, decode, encode, portable_error
from .watchdog import HEARTBEAT_SECONDS, IDLE, WAITING, Watchdog, WorkerStatus
from .worker import Hook, Worker

_SECONDARY_FAILURE_SECONDS = 3.0  # how long the report of a lost peer waits for the real cause to arrive
_STOP_SECONDS = 5.0
_RELOAD = "Load the model again."


class PendingCall:
    """A command that has been sent, and the replies so far of the ranks that are to reply."""

    def __init__(self, number: int, ranks: Collection[int], hook: Hook | None = None) -> None:
        self.number, self.ranks, self.hook = number, ranks, hook
        self.replies: dict[int, Reply] = {}
        self.done = threading.Event()  # all have replied, or the pool has stopped


class WorkerPool:
    """All the ranks of one model. Making it returns while the workers are still starting."""

    def __init__(self, plan: Plan) -> None:
        self.ranks, self._timeout = range(plan.config.world_size), plan.source.options.worker_timeout
        self.identities = PendingCall(0, self.ranks)
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self.exclusive = threading.RLock()  # while a thread holds it, other threads' commands wait
        self._pending, self._numbers, self._lock = {0: self.identities}, itertools.count(1), threading.RLock()
        self._outbox: SimpleQueue[list[Frame] | None] = SimpleQueue()  # each item has a frame for each rank
        self._watchdog, self._status, self._pid = Watchdog(self.ranks, self._timeout), WorkerStatus(IDLE), os.getpid()
        self._channels: dict[int, Channel] = {}
        self._error: Exception | None = None  # set once the pool has failed or is closed
        self._stop_message, self._stopping = protocol.Stop(), threading.Event()
        self.torchrun, spec = Torchrun.find(), None
        if self.torchrun:
            self._channels, store = accept_ranks(self.torchrun, self._timeout)
            address = self._channels[self.ranks[-1]].socket.getsockname()[0].removeprefix("::ffff:")
            worker = Worker(plan, self._status, self._run_hook, store, address)
        else:
            worker, spec = Worker(plan, self._status, self._run_hook), describe(plan)
        self.prepared, self.timelines = worker.prepared, worker.timelines  # how rank 0's objects reach its Worker
        self._handle(0, protocol.Identity(identify(plan)))
        self._worker_thread = _start_thread("rank 0", self._run_commands, worker)
        self._supervisor = _start_thread("supervisor", self._supervise, spec)

    def submit(
        self, command: Command | Sequence[Command], replying: Collection[int] = (), hook: Hook | None = None
    ) -> PendingCall:
        """Queue one command for all ranks, or one for each. The ranks in `replying` will answer it."""
        if os.getpid() != self._pid:
            raise StepError(f"This model's ranks belong to process {self._pid}, not to its forks. {_RELOAD}")
        call = PendingCall(next(self._numbers), replying, hook)
        commands = [command] if isinstance(command, Command) else command
        for each in commands:
            each.number = call.number
        frames = list(map(encode, commands))
        with self.exclusive, self._lock:
            if self._error:
                raise self._fresh_error()
            self._outbox.put(frames * len(self.ranks) if isinstance(command, Command) else frames)
            if replying:
                self._pending[call.number] = call
        return call

    def wait(self, call: PendingCall) -> list[Any]:
        """Return a call's replies, in the order of the ranks."""
        call.done.wait()
        if len(call.replies) < len(call.ranks):
            raise self._fresh_error()
        return [call.replies[rank] for rank in call.ranks]

    def call(self, command: Command) -> list[Any]:
        """Run a command on all ranks, and return their replies."""
        return self.wait(self.submit(command, self.ranks))

    def notify(self, command: Command) -> None:
        """Queue a command that has no reply. It takes no lock, so it is safe in a finalizer."""
        self._outbox.put([encode(command)] * len(self.ranks))

    def failure(self) -> Exception | None:
        return self._error and self._fresh_error()

    def _fresh_error(self) -> Exception:
        """Copy the pool's error, so that the original gathers no traceback, which would keep the model alive."""
        assert self._error is not None
        error = portable_error(self._error)
        error.__cause__ = self._error.__cause__
        return error

    def close(self, cause: BaseException | None = None) -> None:
        """Stop all ranks, and wait until no worker process is left. torchrun's ranks are told the cause."""
        if os.getpid() == self._pid:
            self._begin_stopping(closed(), portable_error(cause) if isinstance(cause, Exception) else None)
            if not threading.current_thread().name.startswith("optimum-ext"):
                self._supervisor.join()

    def _begin_stopping(self, error: Exception, told_to_ranks: Exception | None) -> None:
        with self._lock:
            if self._error is None:  # the first failure wins
                self._error, self._stop_message.error = error, told_to_ranks
                self._stopping.set()

    def _fail(self, error: Exception, delay: float = 0.0) -> None:
        self._stopping.wait(delay)
        self._begin_stopping(error, error)

    def _run_commands(self, worker: Worker) -> None:
        """Send each queued command to the other ranks, and then run it as rank 0."""
        while (frames := self._outbox.get()) is not None:
            try:
                for rank, channel in self._channels.items():
                    with self._status.during(WAITING):
                        channel.try_send(frames[rank])
                command = decode(frames[0])
                assert isinstance(command, Command)
                if reply := worker.run(command):
                    self._handle(0, reply)
            except Exception as error:
                self._handle(0, Failure(error, self._status.has_lost_a_peer))
                break
        worker.close()

    def _listen(self, rank: int) -> None:
        try:
            while True:
                self._handle(rank, self._channels[rank].receive())
        except OSError:
            if not self._stopping.is_set():
                self._fail(StepError(f"Rank {rank} has died: {self._cause_of_death(rank)}. {_RELOAD}"))
        except Exception as error:
            self._handle(0, Failure(error, self._status.has_lost_a_peer))

    def _handle(self, rank: int, message: Message) -> None:
        match message:
            case protocol.Heartbeat():
                self._watchdog.observe(rank, message)
            case HookCall():
                self._channels[rank].send(protocol.HookResult(self._run_hook(message)))
            case Failure():
                error = portable_error(message.error, f"Rank {rank} failed: ")
                error.__cause__ = None if rank else message.error
                if message.is_secondary:
                    _start_thread("secondary failure", self._fail, error, _SECONDARY_FAILURE_SECONDS)
                else:
                    self._fail(error)
            case Reply():
                with self._lock:
                    if call := self._pending.get(message.number):
                        call.replies[rank] = message
                        if len(call.replies) == len(call.ranks):
                            self._pending.pop(call.number).done.set()

    def _run_hook(self, call: HookCall) -> Tensor:
        hook = self._pending[call.step].hook
        assert hook is not None
        return hook(call)

    def _cause_of_death(self, rank: int) -> str:
        with suppress(KeyError, subprocess.TimeoutExpired, ValueError):
            if (status := self.processes[rank].wait(1)) >= 0:
                return f"its process exited with status {status}"
            hint = ", as happens when memory runs out" if status == -signal.SIGKILL else ""
            return f"its process got {signal.Signals(-status).name}{hint}"
        return "its connection has ended"

    def _supervise(self, spec: protocol.ModelSpec | None) -> None:
        """Start the workers, watch them and stop them. One thread does all three, since they die with their starter."""
        try:
            for rank in self.ranks[1:] if spec else ():
                self._channels[rank], self.processes[rank] = start_child(worker_main, rank)
            for rank, channel in self._channels.items():
                _start_thread(f"listener {rank}", self._listen, rank)
                if spec:
                    _start_thread("model spec", channel.try_send, spec)
            self._watch_for_hangs()
        except Exception as error:
            self._fail(StepError(f"Rank {len(self._channels) + 1} couldn't be started: {error}."))
        finally:
            self._stop()

    def _watch_for_hangs(self) -> None:
        before = time.monotonic()
        while not self._stopping.wait(HEARTBEAT_SECONDS):
            # A longer gap is no rank's fault: this process was stopped, or the machine slept.
            elapsed, before = min(time.monotonic() - before, 2 * HEARTBEAT_SECONDS), time.monotonic()
            self._watchdog.observe(0, self._status.heartbeat())
            if not self._pending:
                self._watchdog.reset()
            elif hung := self._watchdog.hung_after(elapsed):
                ranks, advice = ", ".join(map(str, hung)), f"{_RELOAD} If the rank is only slow, raise worker_timeout."
                reason = f"it made no progress for worker_timeout={self._timeout:g} seconds"
                self._fail(StepError(f"Rank {ranks} hung: {reason}. {advice}"))

    def _stop(self) -> None:
        for process in self.processes.values():
            process.kill()
        for process in self.processes.values():
            process.wait()
        self._outbox.put(None)
        if self.torchrun:
            if self._stop_message.error is None:
                self._worker_thread.join(_STOP_SECONDS)  # the other ranks need rank 0 to finish what they have begun
            senders = [_start_thread("stop", each.try_send, self._stop_message) for each in self._channels.values()]
            for sender in senders:
                sender.join(HEARTBEAT_SECONDS)
        self._status.is_stopped = True
        for channel in self._channels.values():
            channel.close()
        with self._lock:
            while self._pending:
                self._pending.popitem()[1].done.set()
        self._worker_thread.join(_STOP_SECONDS)


def _start_thread(name: str, work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, name=f"optimum-ext {name}", daemon=True)
    thread.start()
    return thread
