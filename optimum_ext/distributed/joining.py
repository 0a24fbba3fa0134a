"""How rank 0 comes by a channel to each other rank: by starting them, or by meeting those of torchrun."""

import ipaddress
import json
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from torch import distributed

from ..backends.builds import PACKAGE
from ..configs.validated import require
from ..errors import StepError
from ..plan.torchrun import Torchrun
from .channel import Channel
from .failures import error_of, failure_of

_ENTRY = (
    f"import sys; sys.path[:] = sys.argv[3:]; from {__package__}.worker import main; main(*map(int, sys.argv[1:3]))"
)
_GREETING_SECONDS, _POLL_SECONDS, _SECRET_BYTES = 2.0, 0.25, 16


def start_worker(rank: int) -> tuple[Channel, subprocess.Popen[bytes]]:
    """It is in a session of its own, so that Ctrl-C reaches only rank 0. On Linux it dies with the calling thread."""
    ours, theirs = socket.socketpair()
    paths = [*map(os.path.abspath, sys.path), str(PACKAGE.parent)]
    environment = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-c", _ENTRY, str(rank), str(theirs.fileno()), *paths],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            env=environment,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return Channel(ours), process


def await_ranks(torchrun: Torchrun, timeout: float) -> tuple[dict[int, Channel], Any]:
    """Only a process that can read torchrun's store learns where to call, and what to say."""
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
        while missing := [rank for rank in range(1, torchrun.world_size) if rank not in channels]:
            if (failure := _absence(store, missing, timeout, time.monotonic() > deadline)) is not None:
                for channel in channels.values():
                    channel.close()
                raise failure
            server.settimeout(_POLL_SECONDS)
            with suppress(OSError):
                connection, _ = server.accept()
                connection.settimeout(_GREETING_SECONDS)
                with connection.makefile("rb", buffering=0) as stream:
                    greeting = stream.read(_SECRET_BYTES + 4) or b""
                if secrets.compare_digest(greeting[:_SECRET_BYTES], secret):
                    channels[int.from_bytes(greeting[_SECRET_BYTES:], "little")] = Channel(connection)
    return channels, store


def _absence(store: Any, missing: list[int], timeout: float, is_late: bool) -> Exception | None:
    for rank in missing:
        if store.check([f"excuse {rank}"]):
            return error_of(json.loads(store.get(f"excuse {rank}")), f"Rank {rank} failed")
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
                _store(torchrun, _GREETING_SECONDS).set(f"excuse {torchrun.rank}", json.dumps(failure_of(error)))
        raise


def call_rank_0(torchrun: Torchrun, timeout: float) -> tuple[Channel, Any]:
    try:
        store = _store(torchrun, timeout)
        store.delete_key(f"excuse {torchrun.rank}")
        address, port, secret = json.loads(store.get("rank 0"))
        connection = socket.create_connection((address, port), timeout)
        connection.sendall(bytes.fromhex(secret) + torchrun.rank.to_bytes(4, "little"))
    except (OSError, RuntimeError) as cause:
        raise StepError(
            f"Rank 0, at {torchrun.address}, has stopped, or didn't answer within worker_timeout={timeout:g} seconds. "
            f"See its own output. ({str(cause).partition(chr(10))[0].rstrip('.')}.)"
        ) from cause
    return Channel(connection), store


def _store(torchrun: Torchrun, timeout: float) -> Any:
    is_server = torchrun.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    options: dict[str, Any] = {"timeout": timedelta(seconds=timeout), "wait_for_workers": False, "multi_tenant": True}
    store = distributed.TCPStore(torchrun.address, torchrun.port, torchrun.world_size, is_server, **options)  # type: ignore[attr-defined]
    return distributed.PrefixStore(f"optimum-ext {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)  # type: ignore[attr-defined]


def _names_loopback(address: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return address == "localhost"
