"""Groups of ranks as collectives.cpp takes them."""

import ctypes
import struct
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...ops.collectives import GROUP_WORDS, group_tensor
from ..backend import Peers
from .arguments import tensor_at
from .kernels import Kernels
from .program import DTYPES

_PAUSE, _SUM, _GATHER, _REDUCE_SCATTER = range(4)
_Call = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_int64, ctypes.c_void_p, *[ctypes.c_int64] * 4, ctypes.c_void_p)


class _KernelCollectives:
    """A group's collectives through the kernels: in shared memory on one host, else by calling Python.

    `words` holds addresses within this object, which must outlive every copy of them.
    """

    def __init__(self, kernels: Kernels, peers: Peers) -> None:
        self.index, self.size, self._kernels = peers.index, peers.size, kernels
        self._memory, self._call = peers.share(peers.size * kernels.mailbox_bytes), _make_callback(peers)
        mailboxes = ctypes.addressof(ctypes.c_char.from_buffer(self._memory)) if self._memory else 0
        words = struct.pack("iiPP", self.index, self.size, mailboxes, ctypes.cast(self._call, ctypes.c_void_p).value)
        self.words = torch.frombuffer(bytearray(words.ljust(4 * GROUP_WORDS, b"\0")), dtype=torch.int32)

    def sum(self, x: Tensor) -> Tensor:
        return self._run(ops.all_reduce, x)

    def gather(self, x: Tensor) -> Tensor:
        return self._run(ops.all_gather, x, self.size * len(x))

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return self._run(ops.reduce_scatter, x, len(x) // self.size)

    def _run(self, op: Any, x: Tensor, *rows: int) -> Tensor:
        return self._kernels.call(op, x.contiguous(), self.words, self.size, *rows)


def kernel_group(kernels: Kernels, peers: Peers) -> Tensor:
    collectives = _KernelCollectives(kernels, peers)
    return group_tensor(collectives, torch.device("cpu")).copy_(collectives.words)


def _make_callback(peers: Peers) -> Any:
    group = group_tensor(peers, torch.device("cpu"))

    def call(request: int, source: int, dtype: int, count: int, width: int, rows: int, target: int) -> bool:
        if request == _PAUSE:
            return peers.pause()
        x = tensor_at(source, count * width, DTYPES[dtype]).view(count, width)
        try:
            if request == _SUM:
                result = ops.all_reduce(x, group, peers.size)
            else:
                result = (ops.all_gather if request == _GATHER else ops.reduce_scatter)(x, group, peers.size, rows)
        except Exception:  # it can't pass through C++, and `peers` has recorded the reason
            return False
        tensor_at(target, rows * width, torch.float32).view(rows, width).copy_(result)
        return True

    return _Call(call)
