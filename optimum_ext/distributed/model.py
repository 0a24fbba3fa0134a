"""Loading a model, in this process or over several ranks, and the executor that steps all those ranks."""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from ..backends.backend import Backend
from ..backends.cores import allowed_cpus
from ..configs.parallel import DEGREES
from ..engine.executor import Executor, Limits, Row, RowResult, Timeline
from ..errors import DeviceError
from ..plan.plan import Plan
from ..plan.ranks import Torchrun
from ..plan.tensors import CheckedTensors
from ..runner.adapters import Factors
from ..runner.cache import SavedCache
from ..runner.loading import LoadedModel
from ..runner.model_runner import HiddenStateHook
from ..runner.sampling import penalised_counts
from ..runner.weights import StoredWeights
from . import protocol
from .cache_shards import CacheShards
from .coordinator import PendingCall, WorkerPool
from .identity import check_same, merge_digests
from .worker import serve_under_torchrun

_STDOUT_LOCK = threading.Lock()


class PoolHandle:
    """Closes a WorkerPool when the last reference to it goes, or at exit. The pool's threads keep the pool alive."""

    def __init__(self, pool: WorkerPool) -> None:
        self.pool = pool
        weakref.finalize(self, pool.close)


class ModelLoader:
    """Entering it starts or meets the other ranks, which import while this one compiles. An error stops them.

    Under torchrun, a rank other than 0 never returns from entering: it serves rank 0, and then exits.
    """

    def __init__(self, plan: Plan, defer_compile: bool, is_needed: bool = True) -> None:
        """A model whose device isn't here is only checked: on the CPU, and as one rank if it has more than cores."""
        config, backend, self._is_needed = plan.config, plan.backend_class, is_needed
        self._uses_stand_in = backend.fixed_shapes and (defer_compile or not backend.has_device(plan))
        if backend.fixed_shapes and not Torchrun.find():
            changes = {"start_rank_id": 0, "local_ranks_size": config.world_size}  # one host's export is checked whole
            if self._uses_stand_in and config.world_size > len(allowed_cpus()):
                changes |= dict.fromkeys((*DEGREES, "local_ranks_size", "num_cores_per_group"), 1)
            if config.model_dump(include={*changes}) != changes:
                plan = replace(plan, config=config.with_changes(**changes))
        self.plan = plan
        self._handle: PoolHandle | None = None

    def __enter__(self) -> "ModelLoader":
        torchrun = Torchrun.find()
        if torchrun and self.plan.rank:
            serve_under_torchrun(self.plan, torchrun)
        if self.plan.config.world_size > 1 and (self._is_needed or torchrun):
            self._handle = PoolHandle(WorkerPool(self.plan))
            if self._is_needed and torchrun:  # so that all hosts download at once
                self._handle.pool.notify(protocol.Fetch())
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._handle and error is not None:
            self._handle.pool.close(error)
        self._handle = None

    def place(self, backend: Backend, tensors: CheckedTensors) -> LoadedModel:
        """Load the weights on every rank. The arguments are rank 0's."""
        handle = self._handle
        placed = (
            self._place_on_ranks(handle, backend, tensors) if handle else LoadedModel.place(self.plan, backend, tensors)
        )
        return placed.with_host_modules(tensors)

    def _place_on_ranks(self, handle: PoolHandle, backend: Backend, tensors: CheckedTensors) -> LoadedModel:
        pool, threads = handle.pool, torch.get_num_threads()
        check_same([identity.facts for identity in pool.wait(pool.identities)])
        pool.prepared.append((backend, tensors))
        prepared: list[protocol.Prepared] = pool.call(protocol.Prepare(self._uses_stand_in))
        if not self._uses_stand_in:
            check_same([{"back end": reply.backend} for reply in prepared])
        merge_digests([reply.digests for reply in prepared])
        has_nccl = len({reply.device_uuid for reply in prepared} - {None}) == len(pool.ranks)
        with ExitStack() as stack:
            stack.callback(torch.set_num_threads, threads)  # rank 0's thread changes the default for new ones too
            folder = None if pool.torchrun else stack.enter_context(tempfile.TemporaryDirectory(prefix="optimum-ext-"))
            with _gloo_off_stdout():
                pool.call(protocol.Connect(folder, has_nccl))
            max_threads = None if pool.torchrun else max(1, threads // len(pool.ranks))
            loaded: list[protocol.Loaded] = pool.call(protocol.LoadWeights(max_threads))
        weights = StoredWeights(self.plan, merge_digests([reply.digests for reply in loaded]))
        sizes = [reply.weight_bytes for reply in loaded]
        pages = min((reply.free_pages for reply in loaded if reply.free_pages is not None), default=None)
        return DistributedModel(self.plan, backend, weights, handle=handle, bytes_by_rank=sizes, pages=pages)


@contextmanager
def _gloo_off_stdout() -> Iterator[None]:
    """Send stdout to stderr, since an older gloo announces each connection there, ahead of a command's result."""
    with ExitStack() as stack:
        if torch.__version__ < "2.13":
            stack.enter_context(_STDOUT_LOCK)
            with suppress(OSError):
                stack.callback(os.close, stdout := os.dup(1))
                stack.callback(os.dup2, stdout, 1)
                os.dup2(2, 1)
        yield


@dataclass(frozen=True)
class DistributedModel(LoadedModel):
    """Rank 0's view of a model that is loaded over several ranks."""

    handle: PoolHandle = field(kw_only=True)
    bytes_by_rank: list[int] = field(kw_only=True)  # of the weights that each has placed
    pages: int | None = field(kw_only=True)  # that every rank has room for

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        pool = self.handle.pool
        with pool.exclusive:
            pool.submit(protocol.BorrowCache(True))
            try:
                yield
            finally:
                pool.notify(protocol.BorrowCache(False))

    def pages_with_room(self) -> int | None:
        return self.pages

    def new_executor(self, limits: Limits, timeline: Timeline, hook: HiddenStateHook | None) -> Executor:
        return DistributedExecutor(self.plan, self.handle, limits, timeline, hook)

    def failure(self) -> Exception | None:
        return self.handle.pool.failure()

    def close(self) -> None:
        self.handle.pool.close()


@dataclass(frozen=True)
class _LaunchedStep:
    pool: WorkerPool
    call: PendingCall
    timeline: Timeline

    def read(self) -> list[RowResult]:
        with self.timeline.span("ranks"):
            (reply,) = self.pool.wait(self.call)
        return list(reply.results)


class DistributedExecutor:
    """Stands for an executor on each rank. Those, and their KV pools, are freed when this is."""

    def __init__(
        self, plan: Plan, handle: PoolHandle, limits: Limits, timeline: Timeline, hook: HiddenStateHook | None
    ) -> None:
        self._plan, self._handle, self._pool, self._timeline, self._hook = plan, handle, handle.pool, timeline, hook
        self._page_size, self._shards, self._id = limits.page_size, CacheShards(plan), id(self)
        self._sampling_rank = plan.config.world_size - plan.place.width  # the first of the last stage
        settings = plan.config.model_dump(include={"on_device_sampling", "async_mode", "capacity_factor"})
        weakref.finalize(self, self._pool.notify, protocol.CloseExecutor(self._id))
        self._pool.timelines[self._id] = timeline
        replies = self._pool.call(protocol.OpenExecutor(self._id, limits, settings, hook is not None))
        for rank, reply in enumerate(replies):
            if reply.error:
                raise DeviceError(f"Rank {rank}: {reply.error}")

    def launch(self, rows: Sequence[Row], after: _LaunchedStep | None) -> _LaunchedStep:
        with self._timeline.span("send"):
            hook = partial(self._run_hook, rows) if self._hook else None
            step = step_command(self._id, rows, after.call.number if after else None)
            call = self._pool.submit(step, [self._sampling_rank], hook)
        if self._hook:  # it is called from other threads, and must find the requests as they are now
            self._pool.wait(call)
        return _LaunchedStep(self._pool, call, self._timeline)

    def read_kv(self, pages: Sequence[Sequence[int]], length: int, state: int) -> SavedCache:
        command = protocol.ReadKv(self._id, pages, -(-length // self._plan.config.num_cores_per_group), state)
        return self._shards.join([reply.saved for reply in self._pool.call(command)], length)

    def write_kv(self, kv: SavedCache, index: int, pages: Sequence[int]) -> None:
        shards = (self._shards.page(kv, index, self._page_size, rank) for rank in self._pool.ranks)
        self._pool.submit([protocol.WriteKv(self._id, pages, shard) for shard in shards])

    def write_state(self, kv: SavedCache, slot: int) -> None:
        shards = (self._shards.state(kv, rank) for rank in self._pool.ranks)
        self._pool.submit([protocol.WriteState(self._id, slot, shard) for shard in shards])

    def write_adapter(self, slot: int, factors: Factors) -> None:
        self._pool.submit(protocol.WriteAdapter(self._id, slot, dict(factors)))

    def _run_hook(self, rows: Sequence[Row], call: protocol.HookCall) -> Tensor:
        assert self._hook is not None
        with torch.inference_mode():
            self._hook(call.stage, call.hidden, [(rows[row], range(start, stop)) for row, start, stop in call.spans])
        return call.hidden


def step_command(executor: int, rows: Sequence[Row], after: int | None) -> protocol.Step:
    """Make a Step whose size doesn't grow with the sequences' history, beyond the tokens that a penalty reads."""
    step = protocol.Step(executor, [], [], after)
    for row in rows:
        sampling = row.sampling
        omitted = max(0, len(sampling.tokens) - max(penalised_counts(sampling)))
        step.rows.append(row._replace(sampling=sampling._replace(tokens=sampling.tokens[omitted:])))
        step.omitted.append(omitted)
    return step
