"""Running the compiled kernels and graphs on this machine."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ... import ops
from ...errors import DeviceError, StepError
from ...ops.graph import Graph, Operand, Weights
from ...ops.sampling import HostKernel
from ...quantization.matrix import Matrix, Quantized
from ..backend import Peers
from ..builds import Builds
from ..memory import Arena
from .collectives import kernel_group
from .files import CpuFiles
from .kernels import Kernels
from .packing import Packing, as_held
from .toolchain import runnable_instruction_sets

_SMALL_STEP_TOKENS = 16


def _keep_freed_memory() -> None:
    """Have glibc keep a block's activations for the next one, rather than fault them in again: 4% of a prefill.

    It keeps twice the largest allocation that it has seen freed, up to 32 MB.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


class CpuBackend:
    name = "cpu"
    device = torch.device("cpu")
    static_shapes = False

    def __init__(self, files: CpuFiles) -> None:
        self._files, self._arena = files, Arena()
        self._graph_files: dict[str, Path] = {}
        self._runners: dict[str, Any] = {}
        if self._files.instruction_set not in runnable_instruction_sets():
            raise DeviceError(f"This CPU can't run code for {self._files.instruction_set}.")
        _keep_freed_memory()
        self.builds: Builds | None = self._files.builds
        self.built, self.kernels = self._files.builds.built, Kernels(self._files.kernels)
        self.host_sampler: HostKernel | None = self.kernels.draw

    def compile(self, graphs: Sequence[Graph]) -> None:
        self._graph_files |= {repr(graph): self._files.graph(graph) for graph in graphs}

    def bind(self, graph: Graph, weights: Weights) -> Callable[..., Any]:
        if (key := repr(graph)) not in self._runners:
            # The loader under aoti_load_package, without that function's seconds of imports.
            self._runners[key] = torch._C._aoti.AOTIModelContainerRunnerCpu(str(self._graph_files[key]), 1)
        run, leaves, kernels = self._runners[key].run, tree_leaves(weights), self.kernels

        def call(*inputs: Tensor) -> Any:
            try:
                if inputs[0].shape[0] <= _SMALL_STEP_TOKENS:
                    kernels.begin_small_step()
                results = run([*leaves, *inputs])
                return results[0] if len(results) == 1 else results
            except RuntimeError as cause:
                raise StepError(f"The {graph.name} graph failed: {kernels.take_error() or cause}.") from cause
            finally:
                kernels.end_small_step()

        return call

    def group(self, peers: Peers) -> Tensor:
        return kernel_group(self.kernels, peers)

    def place(self, pieces: Iterable[Matrix], operand: Operand) -> Matrix:
        held = as_held(operand, self.kernels.lanes)
        placed = tree_map(lambda own: self._arena.empty(own.sizes, own.dtype), held)
        (whole,) = tree_leaves(placed)
        for home, piece in zip(whole if operand.is_stack else [whole], pieces, strict=True):
            if isinstance(piece, Quantized):
                Packing.of(operand, self.kernels.lanes).pack(piece, home)
            elif operand.packed:
                self.kernels.pack(piece, home)
            else:
                home.copy_(piece)
        return placed

    def restore(self, placed: Matrix, operand: Operand, rows: range) -> Matrix:
        if isinstance(placed, Quantized):
            return Packing.of(operand, self.kernels.lanes).unpack(placed.codes)[rows.start : rows.stop]
        if not operand.packed:
            return placed[rows.start : rows.stop].clone()
        pieces, size = torch.arange(rows.start, rows.stop, dtype=torch.int32).split(1024), operand.shape[-2:]
        return torch.cat([self.kernels.call(ops.embed, piece, placed, *size).to(placed.dtype) for piece in pieces])
