"""Stands in for the Neuron runtime. It starts once in a process, on cores that no other process holds.

Its ranks meet at NEURON_RT_ROOT_COMM_ID, and their collectives are gloo's, on loopback.
"""

import fcntl
import os
import socket
from datetime import timedelta
from pathlib import Path

import torch
from stand_in_compiler import record
from torch import distributed

_PATIENCE = timedelta(seconds=120)
_state = {}


def is_started():
    return "claim" in _state


def start():
    """Left to itself it takes every core."""
    if not is_started():
        cores = os.environ.get("NEURON_RT_VISIBLE_CORES", "")
        claim = (Path(os.environ["STAND_IN_RECORD"]).parent / "cores").open("a")
        try:
            fcntl.lockf(claim, fcntl.LOCK_EX | fcntl.LOCK_NB, *((1, int(cores)) if cores.isdecimal() else ()))
        except OSError:
            claim.close()
            raise RuntimeError(f"Logical Neuron Core(s) not available: {cores or 'any'}") from None
        _state["claim"] = claim
        record(event="start", cores=cores, variables={k: v for k, v in os.environ.items() if k.startswith("NEURON_")})


def join(rank, size):
    if "store" in _state:
        raise RuntimeError("The global communicator has been made already")
    host, _, port = os.environ["NEURON_RT_ROOT_COMM_ID"].rpartition(":")
    assert host == "127.0.0.1"
    listening = {}
    if rank == 0:  # or the store would listen on every interface
        listening["master_listen_fd"] = socket.create_server((host, int(port))).detach()
    store = distributed.TCPStore(host, int(port), size, rank == 0, _PATIENCE, use_libuv=False, **listening)
    _state.update(store=store, rank=rank, size=size, groups={})
    record(event="join", rank=rank, size=size, port=port)


def gloo(store, rank, size):
    options = distributed.ProcessGroupGloo._Options()
    options._timeout, options._devices = _PATIENCE, [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    return distributed.ProcessGroupGloo(store, rank, size, options)


def stop():
    """As the end of the process would."""
    if is_started():
        _state["claim"].close()
    _state.clear()


def _result(x, kind, members, size):
    return x.new_empty({"sum": len(x), "gather": len(x) * size, "scatter": len(x) // size}[kind], *x.shape[1:])


@torch.library.custom_op("stand_in::collective", mutates_args=())
def collective(x: torch.Tensor, kind: str, members: list[int], size: int) -> torch.Tensor:
    """`members` are the replica groups, each of `size`, end to end."""
    assert sorted(members) == list(range(_state["size"])), "the replica groups must hold each rank once"
    group, index = divmod(members.index(_state["rank"]), size)
    if (name := str(members[group * size : (group + 1) * size])) not in _state["groups"]:
        _state["groups"][name] = gloo(distributed.PrefixStore(name, _state["store"]), index, size)
    each = x.new_empty(size, *x.shape)
    _state["groups"][name].allgather([list(each)], [x.contiguous()]).wait()
    if kind == "gather":
        return each.flatten(0, 1)
    return each.sum(0) if kind == "sum" else each.sum(0).chunk(size)[index].clone()


collective.register_fake(_result)
