"""Finding or building the kernels and graphs for this machine, and running them."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ... import ops
from ..._files import is_disk_full
from ...artifact.cache import Shipped
from ...errors import CompilationError, StepError
from ...ops.graph import Graph, Operand, Weights
from ...ops.sampling import HostKernel
from ...quantization.matrix import Matrix, Quantized
from ..backend import Peers
from ..builds import Builds, short_digest, source_digest, traced_digest
from ..memory import Arena
from .collectives import kernel_group
from .kernels import SOURCES, Kernels, build_kernels
from .packing import Packing
from .toolchain import Compiler, best_instruction_set, describe_machine, find_compiler

_SMALL_STEP_TOKENS = 16


class NoCompilerError(CompilationError):
    """Something must be compiled, and the machine has no C++ compiler."""


def _keep_freed_memory() -> None:
    """Have glibc keep a block's activations for the next one, rather than fault them in again: 4% of a prefill.

    It keeps twice the largest allocation that it has seen freed, up to 32 MB.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


class CpuBackend:
    name = "cpu"
    device = torch.device("cpu")
    static_shapes = False

    def __init__(self, shipped: Shipped | None = None) -> None:
        self._arena, self._compiler = Arena(), find_compiler()
        self._graph_files: dict[str, Path] = {}
        self._runners: dict[str, Any] = {}

        _keep_freed_memory()
        instruction_set = best_instruction_set(self._compiler)
        machine = describe_machine(instruction_set)
        native = short_digest(source_digest(SOURCES, "*"), (SOURCES.parent / "kernels.py").read_bytes())
        traced = traced_digest(self.name)
        self._base_key = short_digest(machine, native, traced)
        toolchain = machine | {"optimum-ext source": short_digest(native, traced)}
        version = self._compiler.version if self._compiler else None
        self._builds = builds = Builds(self.name, toolchain, version, shipped)
        self.toolchain, self.compiled_files, self.built = builds.toolchain, builds.files, builds.built

        key = f"kernels-{short_digest(machine, native)}"
        self.kernels = Kernels(
            self._obtain(
                key,
                f"the {instruction_set} kernels",
                lambda compiler, folder: build_kernels(compiler, instruction_set, f"lib{key}.so", folder),
            )
        )
        self.host_sampler: HostKernel | None = self.kernels.draw

    def compile(self, graphs: Sequence[Graph]) -> None:
        for graph in graphs:
            key = f"{graph.name}-{short_digest(self._base_key, graph)}"
            self._graph_files[repr(graph)] = self._obtain(key, f"the {graph.name} graph", partial(self._build, graph))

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
        held = self._held(operand)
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

    def _held(self, weight: Operand) -> Operand | Quantized[Operand]:
        """The one tensor that a weight is here."""
        if not weight.packed:
            return weight
        *stack, columns, depth = weight.sizes
        if weight.scheme is None:
            return Operand((*stack, *self.kernels.packed_shape(columns, depth, weight.dtype)), weight.dtype)
        codes = Operand((*stack, *Packing.of(weight, self.kernels.lanes).shape), torch.uint8)
        return Quantized(weight.scheme, depth, codes, dtype=weight.dtype)

    def _build(self, graph: Graph, compiler: Compiler, folder: Path) -> Path:
        from .inductor import compile_graph

        held = replace(graph, weights=tree_map(self._held, graph.weights))
        return compile_graph(held, compiler, self.kernels.path, folder)

    def _obtain(self, key: str, what: str, build: Callable[[Compiler, Path], Path]) -> Path:
        if (path := self._builds.obtain(key, what, partial(self._run_build, what, build))) is None:
            raise NoCompilerError(
                f"Found no C++ compiler ({os.environ.get('CXX') or 'g++ or clang++'}) to build {what}. "
                "Install g++, as with `apt install g++`, or point CXX at one."
            )
        return path

    def _run_build(self, what: str, build: Callable[[Compiler, Path], Path], folder: Path) -> Path:
        assert self._compiler is not None
        try:
            return build(self._compiler, folder)
        except Exception as cause:
            if is_disk_full(cause):
                raise
            lines = str(cause).strip().splitlines() or [repr(cause)]
            reason = next((line for line in lines if re.search(r"error:|ld: ", line)), lines[0])
            raise CompilationError(
                f"Compiling {what} failed: {reason.strip()}. It takes a C++20 compiler with OpenMP; "
                "enforce_eager=True runs without one."
            ) from cause
