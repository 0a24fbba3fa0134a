"""What every rank does, rank 0 too: it loads its part of the model, and runs the commands that rank 0 gives."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed

from .. import errors
from ..backends.backend import Backend
from ..backends.eager import EagerBackend
from ..checkpoint.tensors import digest_tensor
from ..engine.executor import Executor, Launched, Limits, Row
from ..engine.timeline import Timeline
from ..plan.compilation import compile_plan
from ..plan.plan import Plan
from ..plan.tensors import CheckedTensors
from ..runner.loading import LoadedModel
from ..runner.stages import Spans
from ..runner.weights import PlacedWeights
from .channel import Header
from .cores import take_share
from .links import Meeting, ProcessGroups
from .messages import Message, pack_outcomes, unpack_rows
from .status import IDLE, PATIENT, WAITING, WORKING, WorkerStatus


@dataclass
class _Running:
    executor: Executor
    steps: dict[int, Launched]  # that a later one may follow


class Rank:
    """A command is the method that its "do" names. A method that returns a message answers with it."""

    def __init__(
        self,
        plan: Plan,
        status: WorkerStatus,
        show: Callable[[Message], Tensor],
        store: Any = None,
        address: str = "127.0.0.1",
    ) -> None:
        """`show` has rank 0's tap see a stage's output. `store` is torchrun's."""
        self.plan, self.status, self._show, self._store, self._address = plan, status, show, store, address
        self.prepared: list[tuple[Backend, CheckedTensors]] = []  # until it loads. Rank 0 is given its own.
        self.timelines: dict[int, Timeline] = {}  # on rank 0, the engines' own
        self._fetched: list[CheckedTensors] = []
        self._cores: dict[int, _Running] = {}
        self._number, self._rows = 0, list[Row]()  # of the command that is being run
        self._borrowing = ExitStack()

    def run(self, command: Message) -> Message | None:
        header = dict(command.header)
        do, self._number = header.pop("do"), header.pop("number")
        self.status.state = WORKING
        answer = getattr(self, f"_do_{do}")(*command.tensors, **header)
        self.status.tick()
        self.status.state = IDLE
        return answer and Message(answer.header | {"answers": self._number}, answer.tensors)

    def close(self) -> None:
        """A core's tap refers back to this, so its weights would otherwise wait for the garbage collector."""
        self._cores.clear()

    def _do_fetch(self) -> None:
        """Rank 0 fetches its own, as one process does."""
        if self.plan.rank:
            with self.status.during(PATIENT):
                self._fetched.append(CheckedTensors(self.plan, only_own=True))

    def _do_prepare(self, stands_in: bool) -> Message:
        """`stands_in` says that the CPU is to check a Neuron model."""
        plan, digests = self.plan, {}
        with self.status.during(PATIENT):
            if not self.prepared:
                tensors = self._fetched.pop() if self._fetched else CheckedTensors(plan, only_own=True)
                self.prepared.append((EagerBackend(plan) if stands_in else compile_plan(plan), tensors))
        ((backend, tensors),) = self.prepared
        if self._store is not None and not plan.source.holds_weights:  # nothing else tells two fine-tunes apart
            for part in plan.decoder.stored():
                digests[part.name] = digest_tensor(tensors.read(part))
                self.status.tick()
        gpu = str(torch.cuda.get_device_properties(plan.device).uuid) if plan.device != "cpu" else None
        return Message({"back end": backend.name, "digests": digests, "gpu": gpu})

    def _do_connect(self, folder: str | None, has_nccl: bool) -> Message:
        plan, config, ((backend, _),) = self.plan, self.plan.config, self.prepared
        if backend.device.type == "cuda":
            torch.cuda.set_device(backend.device)
        if has_nccl and folder:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        store = distributed.FileStore(os.path.join(folder, "store"), -1) if folder else self._store  # type: ignore[attr-defined]
        neighbours = range(config.start_rank_id, config.start_rank_id + config.local_ranks_size)
        meeting = Meeting(store, self._address, neighbours, has_nccl)
        self._links = ProcessGroups(plan.place, config.num_cores_per_group, meeting, backend, self.status)
        return Message({})

    def _do_load(self, threads: int | None) -> Message:
        neighbours = self._links.meeting.neighbours
        take_share(neighbours.index(self.plan.rank), len(neighbours), threads)
        self._loaded = loaded = LoadedModel.place(self.plan, *self.prepared.pop(), self._links)
        assert isinstance(loaded.weights, PlacedWeights)
        weights = loaded.weights
        return Message({"digests": weights.digests, "bytes": weights.nbytes, "pages": loaded.pages_with_room()})

    def _do_open(self, core: int, limits: Header, settings: Header, is_tapped: bool) -> Message:
        timeline, hook = self.timelines.pop(core, None) or Timeline(), partial(self._hook, core) if is_tapped else None
        try:
            executor = self._loaded.with_settings(**settings).new_executor(Limits(**limits), timeline, hook)
        except errors.DeviceError as error:  # the model's other cores can go on
            return Message({"refusal": str(error)})
        self._cores[core] = _Running(executor, {})
        return Message({"refusal": None})

    def _do_drop(self, core: int) -> None:
        self._cores.pop(core, None)

    def _do_step(self, *tensors: Tensor, core: int, after: int | None) -> Message | None:
        running, rows, place = self._cores[core], unpack_rows(tensors), self.plan.place
        self._rows = rows
        running.steps = {number: step for number, step in running.steps.items() if number == after}
        step = running.steps[self._number] = running.executor.launch(rows, running.steps.get(after or -1))
        if place.is_last and (place.index == 0 or self.plan.config.vocab_parallel):
            outcomes = step.read()
            if place.index == 0:
                return Message({}, pack_outcomes(outcomes))
        return None

    def _do_read_kv(self, core: int, pages: list[list[int]], length: int) -> Message:
        return Message({}, self._cores[core].executor.read_kv(pages, length))

    def _do_write_kv(self, *kv: Tensor, core: int, pages: list[int]) -> None:
        self._cores[core].executor.write_kv(kv, 0, pages)

    def _do_borrow(self) -> None:
        self._borrowing.enter_context(self._loaded.borrowed())

    def _do_give_back(self) -> None:
        self._borrowing.close()

    def _hook(self, core: int, stage: int, hidden: Tensor, spans: Spans) -> None:
        """A stage's ranks all have the same output. The first shows it, and then all go on from what it got back."""
        number, rows, links = self._number, self._rows, self._links
        if links.place.index == 0:
            places = {id(row): index for index, row in enumerate(rows)}
            own = [(places[id(row)], span.start, span.stop) for row, span in spans]
            with self.status.during(WAITING):
                hidden.copy_(self._show(Message({"shows": number, "stage": stage, "spans": own}, [hidden.cpu()])))
        if links.place.width > 1:
            hidden.copy_(links.stage.gather(hidden)[: len(hidden)])
