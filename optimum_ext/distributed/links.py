"""A rank's connections, on torch.distributed. Its default group is left alone, so two models can share a process."""

import mmap
import os
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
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
from .status import PATIENT, WAITING, PeerLostError, WorkerStatus

FOREVER = timedelta(days=20)  # torch's limit on one wait. Rank 0 is what notices a hang, and it names the rank.
_SHARED_FOLDER = Path("/dev/shm")
_MEETING_SECONDS = 0.01


@dataclass(frozen=True)
class Meeting:
    """How a rank finds the others."""

    store: Any
    address: str  # this host's, as the others reach it
    neighbours: range  # the ranks on this host
    has_nccl: bool  # whether every rank has a GPU of its own


class Party:
    """Some ranks' process group. With gloo, a device's tensors travel through the host."""

    def __init__(self, name: str, members: Sequence[int], rank: int, meeting: Meeting, status: WorkerStatus) -> None:
        self.index, self.size, self._status = members.index(rank), len(members), status
        self._is_local = all(member in meeting.neighbours for member in members)
        self._store = distributed.PrefixStore(f"{name} of {members[0]}", meeting.store)  # type: ignore[attr-defined]
        self._has_nccl, self._sending = meeting.has_nccl, None
        self._store.set_timeout(FOREVER)
        self._waiting(self._meet)
        self._group = self._waiting(partial(self._connect, meeting))

    def sum(self, x: Tensor) -> Tensor:
        total = self._outgoing(x).clone()
        self._wait(lambda: self._group.allreduce([total]))
        return total.to(x.device)

    def gather(self, x: Tensor) -> Tensor:
        own = self._outgoing(x)
        every = own.new_empty((self.size, *own.shape))
        self._wait(lambda: self._group.allgather([list(every)], [own]))
        return every.flatten(0, 1).to(x.device)

    def sum_own(self, x: Tensor) -> Tensor:
        if not self._has_nccl:  # gloo's own does no less
            return self.sum(x).chunk(self.size)[self.index]
        own = x.new_empty((len(x) // self.size, x.shape[1]))
        self._wait(lambda: self._group._reduce_scatter_base(own, x.contiguous()))
        return own

    def send(self, x: Tensor) -> None:
        """To the next member. It returns once the one before has been taken, so this rank goes on meanwhile."""
        if self._sending is not None:
            self._waiting(self._sending.wait)
        self._sending = self._waiting(lambda: self._group.send([self._outgoing(x)], self.index + 1, 0))

    def receive(self, like: Tensor) -> Tensor:
        """Into `like`, or a copy of it."""
        arriving = self._outgoing(like)
        self._wait(lambda: self._group.recv([arriving], self.index - 1, 0))
        return arriving.to(like.device)

    def greet(self, device: torch.device, is_pipe: bool) -> "Party":
        """NCCL connects at its first call of each kind, and the store may be gone by the first step."""
        if self._has_nccl:
            word = torch.zeros(1, 1, device=device)
            (self.sum if not is_pipe else self.receive if self.index else self.send)(word)
        return self

    def pause(self) -> bool:
        return self._status.pause()

    def share(self, size: int) -> mmap.mmap | None:
        """So many zero bytes that all members see, if they are on one host. Its file is gone at once."""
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

    def _meet(self) -> None:
        """Unlike torch's own wait for the members, this one ends when the ranks are stopped."""
        self._store.add("present", 1)
        while self._store.add("present", 0) < self.size:
            time.sleep(_MEETING_SECONDS)
            self._status.check()

    def _connect(self, meeting: Meeting) -> Any:
        if self._has_nccl:
            options: Any = distributed.ProcessGroupNCCL.Options()
            options._timeout = FOREVER
            return distributed.ProcessGroupNCCL(self._store, self.index, self.size, options)
        gloo: Any = distributed.ProcessGroupGloo
        interface = None if self._is_local else os.environ.get("GLOO_SOCKET_IFNAME")
        where = (
            {"interface": interface.split(",")[0]}
            if interface
            else {"hostname": "127.0.0.1" if self._is_local else meeting.address}
        )
        options = gloo._Options()
        options._timeout, options._threads, options._devices = FOREVER, 1, [gloo.create_device(**where)]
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
    """Making them waits for the other ranks."""

    def __init__(
        self, place: RankPlacement, kv_group: int, meeting: Meeting, backend: Backend, status: WorkerStatus
    ) -> None:
        """`kv_group` is the ranks that share a KV head under flash decoding."""
        self.place, self.meeting, self.status = place, meeting, status
        self.store, self.address, self.has_nccl = meeting.store, meeting.address, meeting.has_nccl
        self.local_ranks = meeting.neighbours
        rank, width, device = place.rank, place.width, backend.device
        party = partial(Party, rank=rank, meeting=meeting, status=status)
        self.groups: dict[int, Tensor] = {}  # by their size, as the graphs take them
        for size in sorted({width, kv_group} - {1}):
            first = rank - rank % size
            self.groups[size] = backend.group(party(f"{size} ranks", range(first, first + size)).greet(device, False))
        self.before = None if place.is_first else party("pipe", (rank - width, rank)).greet(device, True)
        self.after = None if place.is_last else party("pipe", (rank, rank + width)).greet(device, True)

    def tick(self) -> None:
        self.status.tick()

    def without_timeout(self) -> AbstractContextManager[None]:
        return self.status.during(PATIENT)

    @property
    def stage(self) -> Collectives:
        return collectives_of(self.groups[self.place.width])
