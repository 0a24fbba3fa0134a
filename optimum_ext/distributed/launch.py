"""Getting a channel to another process: by starting a child, or by a rendezvous with torchrun's ranks.

Importing this module doesn't import torch, since a worker's process begins here.
"""

import ctypes
import ipaddress
import json
import os
import pkgutil
import secrets
import signal
import socket
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from .._gc import gc_paused_for_imports
from ..configs.validated import require
from ..errors import StepError
from ..plan.ranks import Torchrun
from .protocol import Channel, Failure, ModelSpec, decode, encode, portable_error
from .watchdog import WORKING, WorkerStatus

_CHILD_PROGRAM = f"import sys; sys.path[:] = sys.argv[4:]; from {__name__} import run_child; run_child(*sys.argv[1:4])"
_PR_SET_PDEATHSIG = 1
_HANDSHAKE_SECONDS, _POLL_SECONDS, _SECRET_BYTES = 2.0, 0.25, 16


def start_child(main: Callable[[int, Channel], None], index: int) -> tuple[Channel, subprocess.Popen[bytes]]:
    """Run `main(index, channel)` in a new process, which runs none of the user's script.

    The child has a separate session, so Ctrl-C reaches only its parent. On Linux it dies with the calling thread.
    """
    ours, theirs = socket.socketpair()
    arguments = [str(index), str(theirs.fileno()), f"{main.__module__}:{main.__name__}"]
    paths = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-c", _CHILD_PROGRAM, *arguments, *paths],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return Channel(ours), process


def run_child(index: str, descriptor: str, main: str) -> None:
    if sys.platform == "linux":  # this works even while the process is stopped, or stuck in a kernel
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.set_inheritable(int(descriptor), False)
    with gc_paused_for_imports(freeze=True):
        run = pkgutil.resolve_name(main)
    run(int(index), Channel(socket.socket(fileno=int(descriptor))))


def worker_main(rank: int, channel: Channel) -> None:
    """The process of a rank that rank 0 has started."""
    warnings.simplefilter("ignore")  # rank 0 shows the same warnings and progress
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    status = WorkerStatus(WORKING)
    status.start_heartbeat(channel, lambda: os._exit(1))

    with gc_paused_for_imports(freeze=True):
        from .identity import plan_from
        from .worker import serve_rank_0

    with suppress(OSError):
        spec = channel.receive()
        assert isinstance(spec, ModelSpec)
        serve_rank_0(channel, status, lambda: plan_from(spec, rank))
    os._exit(0)


def accept_ranks(torchrun: Torchrun, timeout: float) -> tuple[dict[int, Channel], Any]:
    """On rank 0, wait for torchrun's other ranks. Returns their channels, and the store.

    Only a process that can read torchrun's store learns the port, and the secret that admits it.
    """
    store, secret, channels = _store(torchrun, timeout), secrets.token_bytes(_SECRET_BYTES), dict[int, Channel]()
    require(
        not store.check(["rank 0"]),
        "torchrun's other ranks have already been given to a model, and they exit when it is closed. Load one model "
        "with several ranks in each run.",
    )
    family, _, _, _, (address, *_) = socket.getaddrinfo(torchrun.address, None, type=socket.SOCK_STREAM)[0]
    if torchrun.local_size == torchrun.world_size:
        family, address = socket.AF_INET, "127.0.0.1"
    elif not _names_loopback(torchrun.address):  # its name may mean loopback here, and something else elsewhere
        address = ""
    both = family == socket.AF_INET6 and not address and socket.has_dualstack_ipv6()
    deadline = time.monotonic() + timeout
    with socket.create_server((address, 0), family=family, dualstack_ipv6=both, backlog=torchrun.world_size) as server:
        store.set("rank 0", json.dumps([address or torchrun.address, server.getsockname()[1], secret.hex()]))
        server.settimeout(_POLL_SECONDS)
        while missing := [rank for rank in range(1, torchrun.world_size) if rank not in channels]:
            if error := _why_missing(store, missing, timeout, time.monotonic() > deadline):
                for channel in channels.values():
                    channel.close()
                raise error
            with suppress(OSError):
                connection, _ = server.accept()
                connection.settimeout(_HANDSHAKE_SECONDS)
                with connection.makefile("rb", buffering=0) as stream:
                    handshake = stream.read(_SECRET_BYTES + 4) or b""
                if secrets.compare_digest(handshake[:_SECRET_BYTES], secret):
                    channels[int.from_bytes(handshake[_SECRET_BYTES:], "little")] = Channel(connection)
    return channels, store


def _why_missing(store: Any, missing: list[int], timeout: float, is_late: bool) -> Exception | None:
    """The error to give up with, or None while these ranks may still join."""
    for rank in missing:
        if store.check([key := f"failure {rank}"]) and isinstance(failure := decode([store.get(key)]), Failure):
            return portable_error(failure.error, f"Rank {rank} failed: ")
    if not is_late:
        return None
    return StepError(
        f"Rank {', '.join(map(str, missing))} didn't join within worker_timeout={timeout:g} seconds. See its host's "
        "output, and check that it can reach this one."
    )


@contextmanager
def reporting_to_rank_0() -> Iterator[None]:
    """Under torchrun, a rank that fails before it has joined leaves its error for rank 0, which would wait for it."""
    try:
        yield
    except Exception as error:
        with suppress(Exception):
            if (torchrun := Torchrun.find()) and torchrun.rank:
                _store(torchrun, _HANDSHAKE_SECONDS).set(f"failure {torchrun.rank}", b"".join(encode(Failure(error))))
        raise


def connect_to_rank_0(torchrun: Torchrun, timeout: float) -> tuple[Channel, Any]:
    """The other ranks' side of `accept_ranks`."""
    try:
        store = _store(torchrun, timeout)
        store.delete_key(f"failure {torchrun.rank}")
        address, port, secret = json.loads(store.get("rank 0"))
        connection = socket.create_connection((address, port), timeout)
        connection.sendall(bytes.fromhex(secret) + torchrun.rank.to_bytes(4, "little"))
    except (OSError, RuntimeError) as cause:
        reason = str(cause).partition("\n")[0].rstrip(".")
        raise StepError(
            f"Rank 0, at {torchrun.address}, has stopped, or didn't answer within worker_timeout={timeout:g} seconds. "
            f"See its output. ({reason}.)"
        ) from cause
    return Channel(connection), store


def _store(torchrun: Torchrun, timeout: float) -> Any:
    from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

    is_server = torchrun.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    options: dict[str, Any] = {"timeout": timedelta(seconds=timeout), "wait_for_workers": False, "multi_tenant": True}
    store = TCPStore(torchrun.address, torchrun.port, torchrun.world_size, is_server, **options)
    return PrefixStore(f"optimum-ext {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


def _names_loopback(address: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return address == "localhost"
