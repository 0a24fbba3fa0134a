"""Loading a model: in this process alone, or spread over its ranks."""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace

import torch

from ..backends.backend import Backend
from ..backends.cores import allowed_cpus
from ..configs.parallel import DEGREES
from ..engine.executor import Executor, Limits
from ..engine.timeline import Timeline
from ..plan.compilation import has_device
from ..plan.plan import Plan
from ..plan.tensors import CheckedTensors
from ..plan.torchrun import Torchrun
from ..runner.loading import LoadedModel, starts_on_neuron
from ..runner.stages import HiddenStateHook
from ..runner.weights import StoredWeights
from .coordinator import WorkerPool
from .executor import DistributedExecutor
from .following import follow_torchrun
from .identity import check_same, merge_digests
from .messages import Message

_ONE_STDOUT = threading.Lock()


class _Owner:
    """The crew's threads hold the crew, so it is this whose end, or the program's, closes it."""

    def __init__(self, crew: WorkerPool) -> None:
        self.crew = crew
        weakref.finalize(self, crew.close)


@dataclass(frozen=True)
class DistributedModel(LoadedModel):
    owner: _Owner = field(kw_only=True)
    bytes_by_rank: list[int] = field(kw_only=True)  # of the weights that each has placed
    pages: int | None = field(kw_only=True)  # that every rank has room for

    @property
    def is_on_neuron(self) -> bool:
        return starts_on_neuron(self.backend)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        with self.owner.crew.exclusive:
            self.owner.crew.ask(Message({"do": "borrow"}))
            try:
                yield
            finally:
                self.owner.crew.tell({"do": "give_back"})

    def pages_with_room(self) -> int | None:
        return self.pages

    def new_executor(self, limits: Limits, timeline: Timeline, hook: HiddenStateHook | None) -> Executor:
        return DistributedExecutor(self.plan, self.owner.crew, self.owner, limits, timeline, hook)

    def failure(self) -> Exception | None:
        return self.owner.crew.failure()

    def close(self) -> None:
        self.owner.crew.close()


@contextmanager
def _gloo_off_stdout() -> Iterator[None]:
    """In older versions it announces each connection there, ahead of a command's result."""
    with ExitStack() as stack:
        if torch.__version__ < "2.13":
            stack.enter_context(_ONE_STDOUT)
            with suppress(OSError):
                stack.callback(os.close, kept := os.dup(1))
                stack.callback(os.dup2, kept, 1)
                os.dup2(2, 1)
        yield


class ModelLoader:
    """Entering it starts or meets the other ranks, which import while this one compiles. An error ends them.

    Under torchrun, a rank other than 0 never comes back from entering: it serves rank 0, and then exits.
    """

    def __init__(self, plan: Plan, defer_compile: bool, is_needed: bool = True) -> None:
        """Without a device, a Neuron model is only checked: on the CPU, and as one rank if it has more than cores."""
        config, self._is_needed = plan.config, is_needed
        self._stands_in = config.is_neuron and (defer_compile or not has_device(plan))
        if config.is_neuron and not Torchrun.find():  # an export may be for one host of several, and is checked whole
            whole = {"start_rank_id": 0, "local_ranks_size": config.world_size}
            if config.model_dump(include={*whole}) != whole:
                plan = replace(plan, config=config.with_changes(**whole))
        if self._stands_in and config.world_size > len(allowed_cpus()) and not Torchrun.find():
            alone = dict.fromkeys((*DEGREES, "local_ranks_size", "num_cores_per_group"), 1) | {"start_rank_id": 0}
            plan = replace(plan, config=config.with_changes(**alone))
        self.plan = plan
        self._owner: _Owner | None = None

    def __enter__(self) -> "ModelLoader":
        if self.plan.rank and (torchrun := Torchrun.find()):
            follow_torchrun(self.plan, torchrun)
        if self.plan.config.world_size > 1 and (self._is_needed or Torchrun.find()):
            self._owner = _Owner(WorkerPool(self.plan))
            if self._is_needed and Torchrun.find():  # so that all hosts download at once
                self._owner.crew.tell({"do": "fetch"})
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._owner and error is not None:
            self._owner.crew.close(error)
        self._owner = None

    def place(self, backend: Backend, tensors: CheckedTensors) -> LoadedModel:
        if self._owner is None:
            return LoadedModel.place(self.plan, backend, tensors)
        crew, threads = self._owner.crew, torch.get_num_threads()
        check_same({rank: own.header["facts"] for rank, own in crew.greetings.wait().items()})
        crew.prepared.append((backend, tensors))
        prepared = crew.ask(Message({"do": "prepare", "stands_in": self._stands_in}), crew.everyone).wait()
        if not self._stands_in:
            check_same({rank: {"back end": own.header["back end"]} for rank, own in prepared.items()})
        merge_digests({rank: own.header["digests"] for rank, own in prepared.items()})
        has_nccl = len({own.header["gpu"] for own in prepared.values()} - {None}) == len(crew.everyone)
        with ExitStack() as stack:
            stack.callback(torch.set_num_threads, threads)  # rank 0's thread changes the default for new ones too
            folder = None if crew.torchrun else stack.enter_context(tempfile.TemporaryDirectory(prefix="optimum-ext-"))
            share = None if crew.torchrun else max(1, threads // len(crew.everyone))
            with _gloo_off_stdout():
                crew.ask(Message({"do": "connect", "folder": folder, "has_nccl": has_nccl}), crew.everyone).wait()
            loaded = dict(sorted(crew.ask(Message({"do": "load", "threads": share}), crew.everyone).wait().items()))
        weights = StoredWeights(self.plan, merge_digests({rank: own.header["digests"] for rank, own in loaded.items()}))
        sizes = [own.header["bytes"] for own in loaded.values()]
        pages = None if self.plan.config.is_neuron else min(own.header["pages"] for own in loaded.values())
        return DistributedModel(self.plan, backend, weights, owner=self._owner, bytes_by_rank=sizes, pages=pages)
