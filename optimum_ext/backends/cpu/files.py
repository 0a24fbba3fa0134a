"""Finding or building the kernels and graphs for one instruction set, which need not be one that this CPU runs."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from torch.utils._pytree import tree_map

from ..._files import is_disk_full
from ..._progress import logger
from ...artifact.cache import PARTS
from ...artifact.stores import Stores
from ...errors import CompilationError
from ...ops.graph import Graph
from ..builds import Builds, short_digest, source_digest, traced_digest
from .kernels import SOURCES, build_kernels
from .packing import as_held
from .toolchain import (
    Compiler,
    best_instruction_set,
    describe_machine,
    find_compiler,
    lanes_of,
    runnable_instruction_sets,
)


class NoCompilerError(CompilationError):
    """Something must be compiled, and the machine has no C++ compiler."""


def _is_not_about_cuda(record: logging.LogRecord) -> bool:
    return "No CUDA runtime" not in str(record.msg)


class CpuFiles:
    """Nothing is loaded here."""

    def __init__(self, instruction_set: str, stores: Stores) -> None:
        self.instruction_set, self._compiler, self._stores = instruction_set, find_compiler(), stores
        machine = describe_machine(instruction_set)
        native = short_digest(source_digest(SOURCES, "*"), (SOURCES.parent / "kernels.py").read_bytes())
        traced, version = traced_digest("cpu"), self._compiler.version if self._compiler else None
        self._kernels_key, self._base_key = f"kernels-{short_digest(machine, native)}", (machine, native, traced)
        toolchain = machine | {"optimum-ext source": short_digest(native, traced)}
        self.builds = Builds(f"cpu/{instruction_set}", toolchain, version, stores)

    def keys(self, graphs: Sequence[Graph]) -> list[str]:
        return [self._kernels_key, *(f"{graph.name}-{short_digest(self._base_key, graph)}" for graph in graphs)]

    @cached_property
    def kernels(self) -> Path:
        def build(compiler: Compiler, folder: Path) -> Path:
            return build_kernels(compiler, self.instruction_set, f"lib{self._kernels_key}.so", folder)

        return self._obtain(self._kernels_key, f"the {self.instruction_set} kernels", build)

    def graph(self, graph: Graph) -> Path:
        kernels = self.kernels

        def build(compiler: Compiler, folder: Path) -> Path:
            # As it loads, a CUDA build of torch remarks on a toolkit with no GPU.
            logging.getLogger("torch.utils.cpp_extension").addFilter(_is_not_about_cuda)
            from .inductor import compile_graph

            held = tree_map(partial(as_held, lanes=lanes_of(self.instruction_set)), graph.weights)
            parts = self._stores.cache(PARTS)
            return compile_graph(replace(graph, weights=held), compiler, self.instruction_set, kernels, parts, folder)

        return self._obtain(self.keys([graph])[1], f"the {graph.name} graph", build)

    def _obtain(self, key: str, what: str, build: Callable[[Compiler, Path], Path]) -> Path:
        if (path := self.builds.obtain(key, what, partial(self._run_build, what, build))) is None:
            why = f" Those that are built can't be had: {reason}." if (reason := self.builds.why_not_found(key)) else ""
            raise NoCompilerError(
                f"Found no C++ compiler ({os.environ.get('CXX') or 'g++ or clang++'}) to build {what}. "
                f"Install g++, as with `apt install g++`, or point CXX at one.{why}"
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


def shipped_instruction_sets(stores: Stores) -> list[str]:
    """Those that this CPU runs and the artifact has graphs for, best first."""
    return [name for name in runnable_instruction_sets() if f"cpu/{name}" in stores.toolchains]


def choose_files(graphs: Sequence[Graph], stores: Stores, named: Sequence[str] | None = None) -> CpuFiles:
    """To run here: for the best instruction set, unless a lesser one is named or is all that comes ready-built."""
    compiler, runnable = find_compiler(), runnable_instruction_sets()
    if asked := [name for name in runnable if name in (named or ())]:
        return CpuFiles(asked[0], stores)
    best = CpuFiles(best_instruction_set(compiler), stores)
    shipped = shipped_instruction_sets(stores)
    others = runnable if compiler is None else shipped * stores.is_trusted
    for files in [best, *(CpuFiles(name, stores) for name in others if name != best.instruction_set)] if others else []:
        if all(map(files.builds.find, files.keys(graphs))):
            if files is not best:
                logger.info("Using graphs for %s, though this CPU has %s.", files.instruction_set, best.instruction_set)
            return files
    return CpuFiles(shipped[0], stores) if shipped and compiler is None else best  # whose lack is the one to explain
