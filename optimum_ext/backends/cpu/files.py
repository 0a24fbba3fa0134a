"""Finding or building the kernel library and the programs for an instruction set, which this CPU need not run."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from torch.utils._pytree import tree_leaves

from ..._files import is_disk_full
from ..._progress import logger
from ...artifact.cache import DATA_SUFFIX
from ...artifact.stores import Stores
from ...errors import CompilationError
from ...ops.graph import Graph
from ..backend import BackendUnavailableError
from ..builds import Builds, short_digest, traced_digest
from .library import build_library, default_instruction_set, library_digest, prebuilt_library
from .program import Traced
from .program_file import check_program, parse_program, write_program
from .toolchain import describe_machine, find_compiler, runnable_instruction_sets
from .tracing import gives_the_results_of, trace_graph


class CpuFiles:
    """One instruction set's files, none of which is loaded here. The library is code, and a program is data."""

    def __init__(self, instruction_set: str, stores: Stores) -> None:
        self.instruction_set, self.prebuilt = instruction_set, prebuilt_library(instruction_set)
        self._compiler = None if self.prebuilt else find_compiler()
        machine, native = describe_machine(instruction_set), library_digest()
        self.kernels_key, self._source = f"kernels-{short_digest(machine, native)}", traced_digest("cpu")
        toolchain = machine | {"optimum-ext source": native}
        version = self._compiler.version if self._compiler else None
        self.builds = Builds(f"cpu/{instruction_set}", toolchain, version, stores)

    def program_key(self, graph: Graph) -> str:
        return f"{graph.name}-{short_digest(self._source, library_digest(), graph)}"

    @cached_property
    def kernels(self) -> Path:
        if self.prebuilt:
            self.builds.bundle(self.kernels_key, self.prebuilt.read_bytes(), self.prebuilt.suffix)
            return self.prebuilt
        what, key = f"the {self.instruction_set} kernels", self.kernels_key
        if (path := self.builds.obtain(key, what, self._build, "This happens once, and serves every model.")) is None:
            why = f" Those that are built can't be had: {reason}." if (reason := self.builds.why_not_found(key)) else ""
            raise BackendUnavailableError(
                f"Found no C++ compiler ({os.environ.get('CXX') or 'g++ or clang++'}) to build {what}. "
                f"Install g++, as with `apt install g++`, point CXX at one, or install a platform wheel.{why}"
            )
        return path

    def program(self, graph: Graph) -> Traced:
        """A graph's stored program if that passes its checks, or else a newly traced one."""
        if path := self.builds.find_data(key := self.program_key(graph)):
            with suppress(ValueError, OSError):
                check_program(program := parse_program(path), tree_leaves(graph.weights), graph.inputs)
                if gives_the_results_of(program, graph):
                    self.builds.bundle(key, write_program(program), DATA_SUFFIX)
                    return Traced(program)
        try:
            traced = trace_graph(graph)
        except Exception as cause:  # another package's layer may raise anything
            raise CompilationError(f"Tracing the {graph.name} graph failed: {cause!r}.") from cause
        for name in traced.program.callbacks:
            logger.info("In the %s graph, torch runs %s, which has no kernel and is slower.", graph.name, name)
            self.builds.torch_ops.add(name)
        self.builds.store_data(key, f"the {graph.name} graph", write_program(traced.program), DATA_SUFFIX)
        return traced

    def _build(self, folder: Path) -> Path:
        assert self._compiler is not None
        try:
            return build_library(self._compiler, self.instruction_set, folder)
        except Exception as cause:
            if is_disk_full(cause):
                raise
            lines = str(cause).strip().splitlines() or [repr(cause)]
            reason = next((line for line in lines if re.search(r"error:|ld: ", line)), lines[0])
            raise (CompilationError if sys.platform == "linux" else BackendUnavailableError)(  # only Linux is tested
                f"Compiling the {self.instruction_set} kernels failed: {reason.strip()}. It takes a C++17 compiler; "
                "a platform wheel and enforce_eager=True need none."
            ) from cause


def bundled_instruction_sets(stores: Stores) -> list[str]:
    """The instruction sets that this CPU runs and the artifact has kernels for, best first."""
    return [name for name in runnable_instruction_sets() if f"cpu/{name}" in stores.toolchains]


def choose_files(stores: Stores, named: Sequence[str] | None = None) -> CpuFiles:
    """The files to run here: the best instruction set's, unless a lesser one is named or is the only one built."""
    runnable = runnable_instruction_sets()
    if asked := [name for name in runnable if name in (named or ())]:
        return CpuFiles(asked[0], stores)
    if (best := CpuFiles(default_instruction_set(), stores)).prebuilt:
        return best
    compiler, bundled = find_compiler(), bundled_instruction_sets(stores)
    trusted = bundled if stores.is_trusted else []
    if others := runnable if compiler is None else trusted:
        if best.builds.find(best.kernels_key):
            return best
        for name in others:
            if name != best.instruction_set and (files := CpuFiles(name, stores)).builds.find(files.kernels_key):
                logger.info("Using the %s kernels, though this CPU has %s.", name, best.instruction_set)
                return files
    if bundled and compiler is None:  # the error should explain why the artifact's kernels can't be used
        return CpuFiles(bundled[0], stores)
    return best
