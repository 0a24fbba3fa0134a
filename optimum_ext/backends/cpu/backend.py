"""Running the kernels and the graphs' programs on this machine."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ... import ops
from ...errors import DeviceError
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
from .program import sample_rows
from .steps import StepCompiler, Subprogram
from .toolchain import runnable_instruction_sets
from .tracing import flatten


class CpuBackend:
    name = "cpu"
    device = torch.device("cpu")
    static_shapes = False

    def __init__(self, files: CpuFiles) -> None:
        self._files, self._arena = files, Arena()
        self._programs: dict[str, Subprogram] = {}
        if self._files.instruction_set not in runnable_instruction_sets():
            raise DeviceError(f"This CPU can't run code for {self._files.instruction_set}.")
        self.builds: Builds | None = self._files.builds
        self.built, self.kernels = self._files.builds.built, Kernels(self._files.kernels)
        self.host_sampler: HostKernel | None = self.kernels.draw

    def compile(self, graphs: Sequence[Graph]) -> None:
        for graph in graphs:
            operands, _ = flatten(graph, self.kernels.lanes)
            self._programs[repr(graph)] = Subprogram(graph.name, self._files.program(graph), operands)

    def bind(self, graph: Graph, weights: Weights) -> Callable[..., Any]:
        """It can be called only in a function that a step compiler is given."""
        return partial(self._programs[repr(graph)], *tree_leaves(weights))

    def new_step_compiler(self) -> StepCompiler:
        return StepCompiler(self.kernels)

    def sampler(self, vocabulary: int, most: int) -> Callable[..., Tensor]:
        return lambda *arguments: sample_rows(*arguments, None, most)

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
