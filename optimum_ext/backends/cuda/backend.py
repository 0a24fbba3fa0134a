"""Compiling graphs for a GPU, and running them."""

import os
import shutil
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..._progress import announce
from ...errors import CompilationError
from ...ops import sample_tokens
from ...ops.graph import Graph, Weights
from ...ops.sampling import SamplingTensors
from ..backend import Recorder
from ..eager import EagerBackend
from .recorder import CudaRecorder

_LEAST_CAPABILITY = (8, 0)
_COMPILED: dict[tuple[str, torch.dtype, torch.device], Callable[..., Any]] = {}  # they hold no weights


def why_not_cuda(device: str) -> str | None:
    """What this machine lacks for the back end, given that it has the GPU."""
    if (capability := torch.cuda.get_device_capability(device)) < _LEAST_CAPABILITY:
        return f"The CUDA kernels need compute capability 8.0, and this GPU has {'.'.join(map(str, capability))}."
    if find_spec("triton") is None:
        return "The CUDA kernels need Triton, which comes with torch's CUDA builds for Linux, and it isn't installed."
    if not any(shutil.which(name) for name in ([os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler, and none was found. Install gcc, or point CC at one."
    return None


class CudaBackend(EagerBackend):
    """Weights lie as the portable ops take them, so that any kernel can give way to its portable form."""

    name = "cuda"
    static_shapes = False

    def __init__(self, device: str, dtype: torch.dtype, is_strict: bool = False) -> None:
        """If it is strict, a kernel that gives way is an error."""
        super().__init__(device)
        self._is_strict = is_strict
        self._dtype, self._compiled = dtype, dict[str, Callable[..., Any]]()

    def compile(self, graphs: Sequence[Graph]) -> None:
        from .inductor import compile_graph

        for graph in graphs:
            if (key := (repr(graph), self._dtype, self.device)) not in _COMPILED:
                announce(f"Compiling the {graph.name} graph")
                self.built.append(f"the {graph.name} graph")
                try:
                    _COMPILED[key] = compile_graph(graph, self._dtype, self.device)
                except Exception as cause:
                    reason = (str(cause).strip().splitlines() or [repr(cause)])[0]
                    raise CompilationError(
                        f"Compiling the {graph.name} graph failed: {reason}. Triton needs a C compiler and Python's "
                        "headers; enforce_eager=True runs without them."
                    ) from cause
            self._compiled[repr(graph)] = _COMPILED[key]

    def bind(self, graph: Graph, weights: Weights) -> Callable[..., Any]:
        from .forms import CHECKED
        from .inductor import with_kernels

        compiled, leaves, plain = self._compiled[repr(graph)], tree_leaves(weights), with_kernels(graph, self._dtype)
        # Inductor's kernels index in 32 bits, and no activation is wider than a weight.
        most_tokens = 2**31 // max(max(own.sizes) for own in tree_leaves(graph.weights))

        def call(*inputs: Tensor) -> Any:
            if max(len(own) for own in inputs if own.dim() <= 3) >= most_tokens:  # all but the pool
                return plain(weights, *inputs)
            results = compiled(*leaves, *inputs)
            for fault in filter(None, (own.fault for own in CHECKED.values() if self._is_strict)):
                raise CompilationError(f"{fault} Without require_compiled its portable form would run.")
            return results[0] if len(results) == 1 else results

        return call

    def new_recorder(self) -> Recorder:
        return CudaRecorder(self.device)

    def sampler(self, vocabulary: int, most: int) -> Callable[..., Tensor] | None:
        from .forms import CHECKED
        from .kernels.sampling import draw

        if not CHECKED[sample_tokens].is_sound(None, torch.empty(1, vocabulary, device=self.device), most):
            return None
        return lambda logits, *draws: draw(logits, SamplingTensors(*draws), most, vocabulary)
