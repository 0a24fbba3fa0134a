"""CUDA graphs."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from ..backend import Recording


class CudaRecorder:
    """Its graphs share their memory, so a replay overwrites the results of any other."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def __call__(self, function: Callable[[], Sequence[Tensor | None]]) -> Recording:
        # Not torch.cuda.graph, which waits for the device and empties the allocator's cache each time.
        graph, device = torch.cuda.CUDAGraph(), self._stream.device
        with torch.cuda.device(device), torch.cuda.stream(self._stream):
            torch.cuda.current_blas_handle()  # cuBLAS takes memory for each stream, which must outlive the graphs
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
