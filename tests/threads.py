"""Ranks as threads, for what needs a group and no model."""

import mmap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch


class Peer:
    def __init__(self, index, size, table):
        self.index, self.size, self._table, self.most_shared = index, size, table, 0

    def gather(self, x):
        self._table.held[self.index], self.most_shared = x, max(self.most_shared, x.shape[1])
        self._table.barrier.wait()
        every = torch.cat(self._table.held)
        self._table.barrier.wait()
        return every

    def sum(self, x):
        return self.gather(x).view(self.size, *x.shape).sum(0)

    def reduce_scatter(self, x):
        return self.sum(x).chunk(self.size)[self.index]

    def share(self, size):
        if self.index == 0 and self._table.shares:
            self._table.memory = mmap.mmap(-1, size)
        self._table.barrier.wait()
        return self._table.memory

    def pause(self):
        time.sleep(1e-4)
        return not self._table.barrier.broken


class _Table:
    def __init__(self, size, shares):
        self.barrier, self.held, self.shares, self.memory = threading.Barrier(size), [None] * size, shares, None


def on_ranks(size, work, shares_memory=False):
    """What `work(peer)` gives on each."""
    table = _Table(size, shares_memory)

    def run(index):
        try:
            return work(Peer(index, size, table))
        except BaseException:
            table.barrier.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))
