"""A rank's torch.distributed process groups. The default group is left alone, so two models can share a process."""

import mmap
import os
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

from ..backends.backend import Backend
from ..ops.collectives import Collectives, collectives_of
from ..plan.sharding import RankPlacement
from .watchdog import EXEMPT, WAITING, PeerLostError, WorkerStatus

_NO_TIMEOUT = timedelta(days=20)  # torch's limit on one wait. It is the watchdog that notices a hang
_SHARED_FOLDER = Path("/dev/shm")
_POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Rendezvous:
    """How a rank finds the others."""

    store: Any
    address: str  # this host's, as the others reach it
    local_ranks: range  # the ranks on this host
    has_nccl: bool  # whether every rank has a separate GPU


class Communicator:
    """One process group and its collectives. With gloo, a device's tensors travel through the host."""

    def __init__(
        self, name: str, members: Sequence[int], rank: int, rendezvous: Rendezvous, status: WorkerStatus
    ) -> None:
        self.index, self.size, self._status = members.index(rank), len(members), status
        self._is_local = all(member in rendezvous.local_ranks for member in members)
        self._store = distributed.PrefixStore(f"{name} of {members[0]}", rendezvous.store)  # type: ignore[attr-defined]
        self._has_nccl, self._sending, self.pause = rendezvous.has_nccl, None, status.pause
        self._store.set_timeout(_NO_TIMEOUT)
        self._waiting(self._await_members)
        self._group = self._waiting(partial(self._connect, rendezvous))

    def sum(self, x: Tensor) -> Tensor:
        total = self._outgoing(x).clone()
        self._wait(lambda: self._group.allreduce([total]))
        return total.to(x.device)

    def gather(self, x: Tensor) -> Tensor:
        shard = self._outgoing(x)
        gathered = shard.new_empty((self.size, *shard.shape))
        self._wait(lambda: self._group.allgather([list(gathered)], [shard]))
        return gathered.flatten(0, 1).to(x.device)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        if not self._has_nccl:  # gloo's reduce-scatter would be no faster
            return self.sum(x).chunk(self.size)[self.index]
        shard = x.new_empty((len(x) // self.size, x.shape[1]))
        self._wait(lambda: self._group._reduce_scatter_base(shard, x.contiguous()))
        return shard

    def send(self, x: Tensor) -> None:
        """Start sending to the next member. It waits only for the previous send, so this rank goes on meanwhile."""
        if self._sending is not None:
            self._waiting(self._sending.wait)
        self._sending = self._waiting(lambda: self._group.send([self._outgoing(x)], self.index + 1, 0))

    def receive(self, like: Tensor) -> Tensor:
        """Receive from the previous member, into `like` or a copy of it."""
        arriving = self._outgoing(like)
        self._wait(lambda: self._group.recv([arriving], self.index - 1, 0))
        return arriving.to(like.device)

    def warm_up(self, device: torch.device, is_pipe: bool) -> "Communicator":
        """Have NCCL connect now. It does so at its first call, and the store may be gone by the first step."""
        if self._has_nccl:
            word = torch.zeros(1, 1, device=device)
            transfer = self.receive if self.index else self.send
            (transfer if is_pipe else self.sum)(word)
        return self

    def share(self, size: int) -> mmap.mmap | None:
        """Allocate `size` zeroed bytes shared by all members, and leave no file behind. None if they span hosts."""
        if not self._is_local:
            return None
        if self.index == 0:
            self._store.set("memory", secrets.token_hex(16))
        path, memory = _SHARED_FOLDER / f"optimum-ext-{self._waiting(lambda: self._store.get('memory')).decode()}", None
        try:
            with suppress(OSError), open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b") as file:
                os.posix_fallocate(file.fileno(), 0, size)  # or a full folder would be a bus error later
                memory, inode = mmap.mmap(file.fileno(), size), os.fstat(file.fileno()).st_ino
            seen = self.gather(torch.tensor([[inode if memory else -1]], device="cpu"))
        finally:
            with suppress(OSError):
                path.unlink()
        return memory if (seen == seen[0]).all() else None

    def _await_members(self) -> None:
        """Wait until all members have arrived. Unlike torch's wait, this one ends when the ranks are stopped."""
        self._store.add("present", 1)
        while self._store.add("present", 0) < self.size:
            time.sleep(_POLL_SECONDS)
            self._status.raise_if_stopped()

    def _connect(self, rendezvous: Rendezvous) -> Any:
        if self._has_nccl:
            options: Any = distributed.ProcessGroupNCCL.Options()
            options._timeout = _NO_TIMEOUT
            return distributed.ProcessGroupNCCL(self._store, self.index, self.size, options)
        gloo: Any = distributed.ProcessGroupGloo
        interface = None if self._is_local else os.environ.get("GLOO_SOCKET_IFNAME")
        if interface:
            device = gloo.create_device(interface=interface.split(",")[0])
        else:
            device = gloo.create_device(hostname="127.0.0.1" if self._is_local else rendezvous.address)
        options = gloo._Options()
        options._timeout, options._threads, options._devices = _NO_TIMEOUT, 1, [device]
        return gloo(self._store, self.index, self.size, options)

    def _outgoing(self, x: Tensor) -> Tensor:
        return (x if self._has_nccl else x.cpu()).contiguous()

    def _wait(self, start: Callable[[], Any]) -> None:
        self._waiting(lambda: start().wait())

    def _waiting(self, call: Callable[[], Any]) -> Any:
        with self._status.during(WAITING):
            try:
                return call()
            except RuntimeError as cause:
                self._status.has_lost_a_peer = True
                raise PeerLostError(str(cause).partition("\n")[0]) from cause


class ProcessGroups:
    """One rank's links to the others, as `RankLinks` describes them. Making it waits for those ranks."""

    def __init__(
        self, place: RankPlacement, kv_group: int, rendezvous: Rendezvous, backend: Backend, status: WorkerStatus
    ) -> None:
        """`kv_group` is the number of ranks that share a KV head under flash decoding."""
        self._width, self.local_ranks = place.width, rendezvous.local_ranks
        self.tick, self.without_timeout = status.tick, partial(status.during, EXEMPT)
        self.store, self.address, self.has_nccl = rendezvous.store, rendezvous.address, rendezvous.has_nccl
        rank, width, device = place.rank, place.width, backend.device
        communicator = partial(Communicator, rank=rank, rendezvous=rendezvous, status=status)
        self.groups: dict[int, Tensor] = {}  # by their size, as the graphs take them
        for size in sorted({width, kv_group} - {1}):
            first = rank - rank % size
            peers = communicator(f"{size} ranks", range(first, first + size))
            self.groups[size] = backend.group(peers.warm_up(device, False))
        self.before = None if place.is_first else communicator("pipe", (rank - width, rank)).warm_up(device, True)
        self.after = None if place.is_last else communicator("pipe", (rank, rank + width)).warm_up(device, True)

    @property
    def stage(self) -> Collectives:
        return collectives_of(self.groups[self._width])
