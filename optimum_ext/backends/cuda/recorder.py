"""CUDA graphs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from ..backend import Recording


@contextmanager
def _own_workspaces() -> Iterator[None]:
    """Have cuBLAS take its memory from the graphs' pool. A stream's goes with any graph that was recorded on it."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


class CudaRecorder:
    """Its graphs share their memory, so a replay overwrites the results of any other."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def __call__(self, function: Callable[[], Sequence[Tensor | None]]) -> Recording:
        # Not torch.cuda.graph, which waits for the device and empties the allocator's cache each time.
        graph, device = torch.cuda.CUDAGraph(), self._stream.device
        with torch.cuda.device(device), torch.cuda.stream(self._stream), _own_workspaces():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                results = function()
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()

        def replay() -> Sequence[Tensor | None]:
            with torch.cuda.device(device):
                graph.replay()
            return results

        return replay
