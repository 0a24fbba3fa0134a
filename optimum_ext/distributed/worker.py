"""One rank's work: loading its shard of the model, and running rank 0's commands. Rank 0 has a Worker too."""

import math
import os
import sys
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

import torch
from torch import Tensor, distributed

from ..backends.backend import Backend
from ..backends.cores import allowed_cpus, cpu_quota, physical_cores
from ..backends.registry import stand_in_backend
from ..checkpoint.tensors import digest_tensor
from ..engine.executor import Executor, Launched, Row, Timeline
from ..errors import DeviceError, StepError
from ..plan.compilation import compile_plan
from ..plan.plan import Plan
from ..plan.ranks import Torchrun
from ..plan.tensors import CheckedTensors
from ..runner.loading import LoadedModel
from ..runner.model_runner import Spans
from ..runner.weights import PlacedWeights
from . import protocol
from .groups import ProcessGroups, Rendezvous
from .identity import identify
from .launch import connect_to_rank_0
from .protocol import Channel, Command, Failure, HookCall, HookResult, Message, Reply, Stop
from .watchdog import EXEMPT, IDLE, WAITING, WORKING, WorkerStatus

_RANK_0_GONE = "Rank 0 has stopped, so this rank does too. Rank 0's output says why."
_GRACE_SECONDS = 1.0

Hook = Callable[[HookCall], Tensor]  # runs rank 0's HiddenStateHook, and returns the tensor that it may have edited


class Worker:
    def __init__(
        self, plan: Plan, status: WorkerStatus, call_hook: Hook, store: Any = None, address: str = "127.0.0.1"
    ) -> None:
        """Under torchrun, `store` is its store and `address` this host's, as the other ranks reach it."""
        self.plan, self._status, self._call_hook, self._store, self._address = plan, status, call_hook, store, address
        self.prepared: list[tuple[Backend, CheckedTensors]] = []  # until they are loaded. Rank 0's are handed in
        self.timelines: dict[int, Timeline] = {}  # on rank 0, that of each executor's engine
        self._fetched: CheckedTensors | None = None
        self._executors: dict[int, Executor] = {}
        self._launched: dict[int, dict[int | None, Launched | None]] = {}  # each executor's steps that may be followed
        self._step_number, self._rows = 0, list[Row]()  # of the running step
        self._borrowing = ExitStack()

    def run(self, command: Command) -> Reply | None:
        self._status.state = WORKING
        if reply := self._dispatch(command):
            reply.number = command.number
        self._status.tick()
        self._status.state = IDLE
        return reply

    def close(self) -> None:
        """Free the weights now: an executor's hook refers back to this, so they would wait for the collector."""
        self._executors.clear()
        self._launched.clear()

    def _dispatch(self, command: Command) -> Reply | None:
        match command:
            case protocol.Step():
                return self._step(command)
            case protocol.Fetch() if self.plan.rank:  # rank 0 downloads as a single process does
                with self._status.during(EXEMPT):
                    self._fetched = CheckedTensors(self.plan, only_this_stage=True)
            case protocol.Prepare(uses_stand_in):
                return self._prepare(uses_stand_in)
            case protocol.Connect(store_folder, has_nccl):
                return self._connect(store_folder, has_nccl)
            case protocol.LoadWeights(max_threads):
                return self._load(max_threads)
            case protocol.BorrowCache(is_borrowed=True):
                self._borrowing.enter_context(self._model.borrowed())
            case protocol.BorrowCache(is_borrowed=False):
                self._borrowing.close()
            case protocol.OpenExecutor():
                return self._open(command)
            case protocol.CloseExecutor(executor):
                self._executors.pop(executor, None)
                self._launched.pop(executor, None)
            case protocol.ReadKv(executor, pages, length, state):
                return protocol.KvShards(dict(self._executors[executor].read_kv(pages, length, state)))
            case protocol.WriteKv(executor, pages, saved):
                self._executors[executor].write_kv(saved, 0, pages)
            case protocol.WriteState(executor, slot, saved):
                self._executors[executor].write_state(saved, slot)
            case protocol.WriteAdapter(executor, slot, factors):
                self._executors[executor].write_adapter(slot, factors)
        return None

    def _prepare(self, uses_stand_in: bool) -> Reply:
        plan, digests = self.plan, {}
        with self._status.during(EXEMPT):
            if not self.prepared:
                tensors, self._fetched = self._fetched or CheckedTensors(plan, only_this_stage=True), None
                self.prepared.append((stand_in_backend(plan) if uses_stand_in else compile_plan(plan), tensors))
        ((backend, tensors),) = self.prepared
        if self._store is not None and not plan.source.holds_weights:  # nothing else tells two fine-tunes apart
            for part in plan.decoder.stored():
                digests[part.name] = digest_tensor(tensors.read(part))
                self._status.tick()
        return protocol.Prepared(backend.name, digests, backend.device_uuid)

    def _connect(self, store_folder: str | None, has_nccl: bool) -> Reply:
        config, ((backend, _),), store = self.plan.config, self.prepared, self._store
        backend.activate()
        if store_folder:
            store = distributed.FileStore(os.path.join(store_folder, "store"), -1)  # type: ignore[attr-defined]
            if has_nccl:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        local_ranks = range(config.start_rank_id, config.start_rank_id + config.local_ranks_size)
        rendezvous = Rendezvous(store, self._address, local_ranks, has_nccl)
        self._groups = ProcessGroups(self.plan.place, config.num_cores_per_group, rendezvous, backend, self._status)
        return Reply()

    def _load(self, max_threads: int | None) -> Reply:
        local_ranks = self._groups.local_ranks
        pin_to_cores(local_ranks.index(self.plan.rank), len(local_ranks), max_threads)
        self._model = model = LoadedModel.place(self.plan, *self.prepared.pop(), self._groups)
        assert isinstance(model.weights, PlacedWeights)
        return protocol.Loaded(model.weights.digests, model.weights.nbytes, model.pages_with_room())

    def _open(self, command: protocol.OpenExecutor) -> Reply:
        timeline = self.timelines.pop(command.executor, None) or Timeline()
        model, hook = self._model.with_settings(**command.settings), self._hook if command.has_hook else None
        try:
            self._executors[command.executor] = model.new_executor(command.limits, timeline, hook)
        except DeviceError as error:
            return protocol.Opened(protocol.portable_error(error))
        return protocol.Opened()

    def _step(self, step: protocol.Step) -> Reply | None:
        self._step_number, self._rows = step.number, list(map(_pad_history, step.rows, step.omitted))
        previous = self._launched.pop(step.executor, {}).get(step.after)
        launched = self._executors[step.executor].launch(self._rows, previous)
        self._launched[step.executor] = {step.after: previous, step.number: launched}
        place = self.plan.place
        return protocol.StepResults(launched.read()) if place.is_last and place.index == 0 else None

    def _hook(self, stage: int, hidden: Tensor, spans: Spans) -> None:
        """Have rank 0's hook see a stage's output. The stage's first rank sends it, and shares the edited tensor."""
        place = self.plan.place
        if place.index == 0:
            indices = {id(row): index for index, row in enumerate(self._rows)}
            indexed = [(indices[id(row)], span.start, span.stop) for row, span in spans]
            with self._status.during(WAITING):
                hidden.copy_(self._call_hook(HookCall(self._step_number, stage, indexed, hidden.cpu())))
        if place.width > 1:
            hidden.copy_(self._groups.stage.gather(hidden)[: len(hidden)])


def _pad_history(row: Row, omitted: int) -> Row:
    """Restore the length of a row's sampling history. No penalty reads the zeros."""
    return row._replace(sampling=row.sampling._replace(tokens=[0] * omitted + list(row.sampling.tokens)))


def pin_to_cores(index: int, count: int, max_threads: int | None = None) -> None:
    """Confine this thread, and those that it starts, to share `index` of `count` equal shares of the cores."""
    cpus = allowed_cpus()
    share = cpus[len(cpus) * index // count : len(cpus) * (index + 1) // count]
    if len(cpus) >= count and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, share)
    max_threads = max_threads or math.ceil((cpu_quota() or len(cpus)) / count)
    torch.get_num_threads()  # a thread's first use of torch sets its count, and would undo the next line
    torch.set_num_threads(max(1, min(physical_cores(share), max_threads)))


def serve_rank_0(channel: Channel, status: WorkerStatus, make_plan: Callable[[], Plan], *rendezvous: Any) -> Stop:
    """Run rank 0's commands until it says to stop. Raises OSError if rank 0 has gone."""
    backlog: deque[Message] = deque()

    def call_hook(call: HookCall) -> Tensor:
        channel.send(call)
        while not isinstance(message := channel.receive(), HookResult):
            backlog.append(message)
        return message.hidden

    worker = None
    try:
        worker = Worker(make_plan(), status, call_hook, *rendezvous)
        channel.send(protocol.Identity(identify(worker.plan)))
    except Exception as error:
        channel.send(Failure(error, status.has_lost_a_peer))
    while True:
        status.state = IDLE
        match backlog.popleft() if backlog else channel.receive():
            case Stop() as stop:
                return stop
            case Command() as command if worker:
                try:
                    if reply := worker.run(command):
                        channel.send(reply)
                except Exception as error:
                    worker = None  # it is out of step with the others for good
                    channel.send(Failure(error, status.has_lost_a_peer))


def serve_under_torchrun(plan: Plan, torchrun: Torchrun) -> NoReturn:
    """Serve rank 0 until its model is closed, and then exit: the rest of the user's program is for rank 0 alone."""
    channel, store = connect_to_rank_0(torchrun, plan.source.options.worker_timeout)
    status = WorkerStatus(IDLE)
    with suppress(OSError):
        sys.stdout.flush()
        os.dup2(2, 1)  # stdout is rank 0's, but an older gloo writes to it

    def force_exit() -> None:
        status.is_stopped = True
        if not done.wait(_GRACE_SECONDS):  # the main thread waits for a rank that will never come
            print(f"error: {_RANK_0_GONE}", file=sys.stderr, flush=True)
            os._exit(StepError.exit_code)

    done = status.start_heartbeat(channel, force_exit)
    try:
        stop = serve_rank_0(channel, status, lambda: plan, store, channel.socket.getsockname()[0])
    except OSError as cause:
        raise StepError(_RANK_0_GONE) from cause
    finally:
        done.set()
        channel.close()
    if stop.error:
        raise protocol.portable_error(stop.error, "Rank 0 stopped the ranks: ")
    sys.exit(0)
