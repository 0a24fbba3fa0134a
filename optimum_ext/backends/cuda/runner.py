"""Running passes on a GPU, where launching the kernels takes longer than running them.

All of a pass's inputs travel in one copy. A pass that only generates is padded to a bucket, whose inputs lie in fixed
buffers. Its first run is recorded as a CUDA graph, and every later one is a replay.
"""

import gc
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...engine.executor import Row
from ...errors import CompilationError
from ...ops import sample_tokens
from ...ops.graph import Graph, Operand, Weights
from ...ops.sampling import SamplingTensors
from ..buckets import Division, pack_rows
from ..runner import Batch, GraphRunner, Microbatch, Results, RunnerSetup, Sampler
from ..stage import PassKind

_ALIGNMENT = 4  # in words. A compiled graph copies an input that isn't aligned to 16 bytes
_RETRY_FACTOR = 8  # a shape whose capture failed is tried again when it has run this many times as often
# torch may never free a failed capture's memory. So after this many failures in a row, only busy shapes are tried.
_MOST_FAILURES, _BUSY_RUNS = 3, 64
_CAPTURE_LOCK = threading.Lock()  # the collector's switch is the whole process's
_ABANDONED: list[torch.cuda.CUDAGraph] = []  # whose captures didn't end, so torch's allocators may still refer to them

Pass = Callable[[], dict[str, Tensor]]


class InputBuffers:
    """Device tensors like the given ones, whose elements are 4 bytes, side by side so that one copy fills them all."""

    def __init__(self, like: Mapping[str, Tensor], device: torch.device) -> None:
        words = (-(-tensor.numel() // _ALIGNMENT) * _ALIGNMENT for tensor in like.values())
        *self._starts, size = accumulate(words, initial=0)
        self._whole = torch.empty(size, dtype=torch.int32, device=device)
        self.tensors = {
            name: self._whole[start : start + tensor.numel()].view(tensor.dtype).view(tensor.shape)
            for start, (name, tensor) in zip(self._starts, like.items(), strict=True)
        }

    def fill(self, values: Mapping[str, Tensor]) -> None:
        # New memory each time, since the device may not have come to the last copy yet.
        host = torch.empty(len(self._whole), dtype=torch.int32, device="cpu", pin_memory=self._whole.is_cuda)
        words = host.numpy()
        for start, tensor in zip(self._starts, values.values(), strict=True):
            words[start : start + tensor.numel()] = tensor.numpy().ravel().view(np.int32)
        self._whole.copy_(host, non_blocking=True)


@dataclass
class _Bucket:
    buffers: InputBuffers
    hidden: Tensor | None = None  # the fixed buffer for the previous pipeline stage's output
    replay: Pass | None = None
    runs: int = 0  # without a recording
    record_at: int = 1  # the number of runs at which to try recording


class CudaRunner(GraphRunner):
    def __init__(
        self, device: torch.device, setup: RunnerSetup, compiled: Mapping[str, Callable[..., Any]], is_strict: bool
    ) -> None:
        """`compiled` are the graphs by their repr. With `is_strict`, any fallback to a slower path is an error."""
        super().__init__(device, setup)
        self._compiled, self._is_strict = compiled, is_strict
        self._replayed: dict[Hashable, _Bucket] = {}
        self._record = self.make_recorder() if setup.stays_on_device and not setup.on_layer else None
        self._failures = 0  # captures that have failed since one last worked
        self._reported: set[str] = set()  # the reasons that the user has been given for them

    def make_recorder(self) -> Callable[[Pass], Pass]:
        """A function that records a pass which has run before, doing none of its work, and returns its replay."""
        return CudaRecorder(self.device)

    def resize_cache(self, operands: Mapping[str, Operand]) -> None:
        if self._replayed:  # the recordings hold the cache's addresses
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)  # one may still be running
            self._record = self._record and self.make_recorder()  # a recorder's memory goes with its last recording
            self._replayed.clear()
        super().resize_cache(operands)

    def choose_shapes(self, rows: Sequence[Row]) -> Division:
        for members, _ in pack_rows(rows):
            yield members, self.buckets.replay_shape([rows[index] for index in members], self.setup.limits.batch_size)

    def bind(self, graph: Graph, weights: Weights) -> Callable[..., Any]:
        from .forms import VERIFIED
        from .inductor import with_kernels

        compiled, leaves = self._compiled[repr(graph)], tree_leaves(weights)
        uncompiled, is_strict = with_kernels(graph, self.setup.config.torch_dtype), self._is_strict
        # Inductor's kernels index in 32 bits, and no activation is wider than a weight or an input.
        operands = (*tree_leaves(graph.weights), *graph.inputs)
        most_tokens = 2**31 // max(size for operand in operands for size in operand.shape if isinstance(size, int))

        def call(*inputs: Tensor) -> Any:
            if max(len(tensor) for tensor in inputs if tensor.dim() <= 3) >= most_tokens:  # all but the cache
                results = uncompiled(weights, *inputs)
            else:
                results = compiled(*leaves, *inputs)
            if is_strict and (fault := next(filter(None, (kernel.fault for kernel in VERIFIED.values())), None)):
                raise CompilationError(f"{fault} Without require_compiled a slower form would run.")
            return results

        return call

    def make_sampler(self) -> Sampler | None:
        from .forms import VERIFIED
        from .kernels.sampling import sample

        vocabulary, most = self.setup.limits.vocabulary, self.most_logprobs
        if not VERIFIED[sample_tokens].verify(None, torch.empty(1, vocabulary, device=self.device), most):
            return None
        return lambda logits, *sampling: sample(logits, SamplingTensors(*sampling), most, vocabulary)

    @torch.inference_mode()
    def run(self, microbatch: Microbatch, kind: PassKind, batch: Batch, timer: AbstractContextManager[None]) -> Results:
        host, is_replayed = self.host_tensors(kind, batch), microbatch.shape is not None
        key = kind, *batch.sizes.values()  # the same on every rank, since NCCL wants all to record the same calls
        bucket = self._replayed.get(key) if is_replayed else None
        bucket = bucket or _Bucket(InputBuffers(host, self.device))
        if is_replayed:
            self._replayed[key] = bucket
        bucket.buffers.fill(host)
        inputs = dict(bucket.buffers.tensors)
        if batch.complete:
            batch.complete(inputs)
        if "hidden" in inputs:
            bucket.hidden = inputs["hidden"] if bucket.hidden is None else bucket.hidden.copy_(inputs["hidden"])
            inputs["hidden"] = bucket.hidden
        with timer:
            if bucket.replay:  # the next replay overwrites its results, which a step in flight may still want
                return {name: result.clone() for name, result in bucket.replay().items()}
            results = self.forward(kind, inputs)  # this also compiles and checks the kernels, as recording can't
            if is_replayed:
                self._record_if_due(bucket, partial(self.forward, kind, inputs))
            return dict(results)

    def _record_if_due(self, bucket: _Bucket, forward: Pass) -> None:
        """Record a pass that has just run. A failure leaves other shapes alone, and this one is tried again later."""
        bucket.runs += 1
        due = max(bucket.record_at, _BUSY_RUNS if self._failures >= _MOST_FAILURES else 1)
        if self._record is None or bucket.runs < due:
            return
        try:
            with _collector_paused():
                bucket.replay = self._record(forward)
        except RuntimeError as error:
            self._record = self.make_recorder()  # the old one's pool may be unusable
            self._failures, bucket.record_at = self._failures + 1, bucket.runs * _RETRY_FACTOR
            reason = str(error).strip().partition("\n")[0]
            if self._is_strict:
                raise CompilationError(f"A step can't be recorded as a CUDA graph: {reason}") from error
            if reason not in self._reported:
                self._reported.add(reason)
                warnings.warn(
                    f"A step can't be recorded as a CUDA graph, so steps of its shape are slower until a later try "
                    f"works: {reason}",
                    stacklevel=2,
                )
        else:
            self._failures = 0


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause garbage collection, which would break a capture by freeing an old CUDA graph in the middle of it."""
    with _CAPTURE_LOCK:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


@contextmanager
def _pooled_workspaces() -> Iterator[None]:
    """Have cuBLAS allocate from the graphs' pool: a stream's workspace is freed with any graph recorded on it."""
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


class CudaRecorder:
    """Records passes as CUDA graphs. They share their memory, so a replay overwrites the results of any other."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def __call__(self, function: Pass) -> Pass:
        # Not torch.cuda.graph, which waits for the device and empties the allocator's cache each time.
        graph, device = torch.cuda.CUDAGraph(), self._stream.device
        with torch.cuda.device(device), torch.cuda.stream(self._stream), _pooled_workspaces():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                results = function()
            except BaseException:
                with suppress(RuntimeError):
                    self._end_capture(graph)
                raise
            self._end_capture(graph)

        def replay() -> dict[str, Tensor]:
            with torch.cuda.device(device):
                graph.replay()
            return results

        return replay

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            _ABANDONED.append(graph)
            with suppress(RuntimeError):  # a newer torch has done this itself, and then raises
                torch._C._cuda_endAllocateToPool(self._stream.device.index, self._pool)  # noqa: SLF001
            raise
