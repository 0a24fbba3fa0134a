"""`CpuBackend`: compiling a plan's graphs into programs, and packing weights for the kernels."""

import platform
import sys
from collections.abc import Iterable, Sequence, Set
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ... import ops
from ...artifact.stores import Stores
from ...configs.resolved import ResolvedConfig
from ...configs.validated import require
from ...errors import DeviceError
from ...ops.graph import Operand
from ...quantization.matrix import Matrix, Quantized
from ..backend import Backend, BackendUnavailableError, Diagnosis, ModelPlan, Peers
from ..builds import Builds
from ..cores import thread_count
from ..memory import Arena, host_memory
from ..runner import GraphRunner, RunnerSetup
from .collectives import kernel_group
from .files import CpuFiles, choose_files
from .kernels import Kernels
from .library import default_instruction_set, prebuilt_library
from .packing import Packing, packed_bytes, packed_operand
from .runner import CpuRunner
from .steps import Subprogram
from .toolchain import INSTRUCTION_SETS, cpu_features, find_compiler, instruction_sets_of, runnable_instruction_sets
from .tracing import flatten


class CpuBackend(Backend):
    """Graphs traced into programs, which an interpreter runs on the package's C++ kernels."""

    name, targets = "cpu", ("cpu",)
    serving_batch_size = 16

    def __init__(self, plan: ModelPlan) -> None:
        super().__init__(plan)
        if problem := _unsupported_platform():
            raise BackendUnavailableError(problem)
        self.files = choose_files(plan.source.stores, plan.source.options.cpu_isa)
        if self.files.instruction_set not in runnable_instruction_sets():
            raise DeviceError(f"This CPU can't run code for {self.files.instruction_set}.")
        self.builds, self.built = self.files.builds, self.files.builds.built
        self.kernels = Kernels(self.files.kernels)
        self.host_sampler = self.kernels.sample_rows
        self._arena, self._programs = Arena(), dict[str, Subprogram]()

    @classmethod
    def availability(cls, stores: Stores) -> tuple[bool, str]:
        if problem := _unsupported_platform():
            return False, problem
        if (files := choose_files(stores)).prebuilt:
            return True, "The package brings its kernels."
        if files.builds.find(files.kernels_key):
            return True, "Its kernels are already built."
        if (compiler := find_compiler()) is None:
            return False, "No C++ compiler was found to build the kernels. Install g++, or a platform wheel."
        return True, f"{compiler.version} builds its kernels, once."

    @classmethod
    def diagnose(cls) -> Diagnosis:
        compiler, features = find_compiler(), sorted(cpu_features())
        facts: dict[str, Any] = {
            "machine": platform.machine(),
            "threads": thread_count(),
            "memory_bytes": host_memory(),
            "kernels": default_instruction_set(),
            "features": features,
            "compiler": compiler and compiler.version,
        }
        rows = [
            ("CPU", f"{facts['machine']}, {facts['threads']} threads, {facts['memory_bytes'] / 1e9:,.1f} GB"),
            ("", f"{facts['kernels']} kernels, for {' '.join(features) or 'unknown features'}"),
            ("C++", facts["compiler"] or "no compiler"),
        ]
        return Diagnosis({"cpu": facts}, rows)

    @classmethod
    def check_machine(cls, plan: ModelPlan, must_run: bool, defer_compile: bool) -> None:
        if (named := plan.source.options.cpu_isa) is None:
            return
        option = f"cpu_isa={','.join(named)}"
        require(
            not plan.config.enforce_eager and not _unsupported_platform(),
            f"{option} asks for compiled graphs, which takes Linux or Apple silicon, and enforce_eager=False.",
        )
        require(
            not must_run or plan.config.target in cls.targets,
            f"{option} is for exporting, or for running on a CPU, but target={plan.config.target!r}.",
        )
        buildable = instruction_sets_of(machine := platform.machine())
        require(
            must_run or set(named) <= set(buildable),
            f"{option}, but a machine that is {machine} builds only {', '.join(buildable)}. Export the others on a "
            "machine of their kind.",
        )
        if must_run and not set(named) & set(runnable := runnable_instruction_sets()):
            raise DeviceError(f"{option}, but this CPU runs only {', '.join(runnable)}. Leave it out.")

    @classmethod
    def weight_bytes(cls, operand: Operand) -> int:
        return packed_bytes(operand, default_instruction_set())

    @classmethod
    def activation_format(cls, config: ResolvedConfig, weight_formats: Set[str]) -> str | None:
        as_floats = {"fp8"} if config.torch_dtype == torch.float32 else set()
        return "int8" if weight_formats - as_floats else None

    @classmethod
    def cache_entries(cls, plan: ModelPlan) -> list[tuple[Builds, str, bool]]:
        names: Sequence[str] = plan.source.options.cpu_isa or ()
        if not names and plan.config.target in cls.targets:
            names = [default_instruction_set()]
        each = [CpuFiles(name, plan.source.stores) for name in names]
        return [(files.builds, files.kernels_key, files.prebuilt is not None) for files in each]

    @classmethod
    def builds_to_bundle(cls, plan: ModelPlan, running: Backend) -> list[Builds]:
        """The running instruction set's files, or those that cpu_isa names, whatever the target."""
        stores = plan.source.stores
        current = {running.files.instruction_set: running.files} if isinstance(running, CpuBackend) else {}
        # Where the package brings the kernels, the source's instruction sets cost nothing to keep, and need no trust.
        inherited = [name for name in INSTRUCTION_SETS if f"cpu/{name}" in stores.toolchains and prebuilt_library(name)]
        builds = []
        for name in dict.fromkeys((*(plan.source.options.cpu_isa or current), *inherited)):
            if (files := current.get(name)) is None:
                files = CpuFiles(name, stores)
                _ = files.kernels
                for graph in plan.graphs():
                    files.program(graph)
            builds.append(files.builds)
        return builds

    def compile(self, plan: ModelPlan, defer_compile: bool = False) -> None:
        for graph in plan.graphs():
            operands, _ = flatten(graph, self.kernels.lanes)
            self._programs[repr(graph)] = Subprogram(graph.name, self.files.program(graph), operands)

    def tower_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype == torch.bfloat16 and "avx512_bf16" in cpu_features() else torch.float32

    def make_runner(self, setup: RunnerSetup) -> GraphRunner:
        return CpuRunner(setup, self.kernels, self._programs)

    def group(self, peers: Peers) -> Tensor:
        return kernel_group(self.kernels, peers)

    def place(self, pieces: Iterable[Matrix], operand: Operand) -> Matrix:
        packed_as = packed_operand(operand, self.kernels.lanes)
        placed = tree_map(lambda part: self._arena.empty(part.sizes, part.dtype), packed_as)
        (whole,) = tree_leaves(placed)
        for target, piece in zip(whole if operand.is_stack else [whole], pieces, strict=True):
            if isinstance(piece, Quantized):
                Packing.of(operand, self.kernels.lanes).pack(piece, target)
            elif operand.packed:
                self.kernels.pack(piece, target)
            else:
                target.copy_(piece)
        return placed

    def restore(self, placed: Matrix, operand: Operand, rows: range) -> Matrix:
        if isinstance(placed, Quantized):
            return Packing.of(operand, self.kernels.lanes).unpack(placed.codes)[rows.start : rows.stop]
        if not operand.packed:
            return placed[rows.start : rows.stop].clone()
        pieces, size = torch.arange(rows.start, rows.stop, dtype=torch.int32).split(1024), operand.shape[-2:]
        return torch.cat([self.kernels.call(ops.embed, piece, placed, *size).to(placed.dtype) for piece in pieces])


def _unsupported_platform() -> str | None:
    if sys.platform == "linux" or (sys.platform, platform.machine()) == ("darwin", "arm64"):
        return None
    return f"The kernels are for Linux and for Macs with Apple silicon, not for {sys.platform}."
