"""The native route: torch.compile's "neuron" back end. What is stored is the SDK's cache of compiled programs.

The SDK reads its target, its cache's folder and whether it only compiles once in a process. So programs are compiled
by another one.
"""

import os
import re
import warnings
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch_neuronx
from torch import Tensor, distributed, fx
from torch._dynamo import mark_static_address
from torch._dynamo.backends.registry import lookup_backend

from ..._files import replace_file
from ..._progress import track
from ...errors import CompilationError
from ...ops.graph import Operand
from .children import call_in_child
from .collectives import gathered, replica_groups, scattered, summed
from .cores import World
from .flags import CompilerFlags
from .host import environment, has_efa
from .kernels import KernelCalls
from .programs import Program
from .session import Session
from .steps import StagePrograms
from .tracing import substitute

_DEVICE = "neuron"
_CACHE_VARIABLE, _DEFAULT_CACHE = "TORCH_NEURONX_NEFF_CACHE_DIR", "/tmp/neff_cache"
_INSTANCE_VARIABLE = "NEURON_RT_FAKE_INSTANCE_TYPE"
_CACHE_ENTRY = re.compile(r"(\w+/)*\w+\.(neff|wrapped_neff_hlo)")  # the second says how a program wants its weights


@dataclass(frozen=True)
class _Job:
    """What compiling a stage's programs takes, in a form that a child process can be sent."""

    graphs: Mapping[Program, fx.GraphModule]
    inputs: Mapping[Program, Sequence[Tensor]]  # idle ones
    resident: Sequence[Operand]  # the weights and the pools
    flags: CompilerFlags
    group_sizes: Sequence[int]
    world_size: int
    laid_out: Sequence[Program]  # those that get the weights in a layout of the compiler's choice

    @classmethod
    def of(cls, steps: StagePrograms, graphs: Mapping[Program, fx.GraphModule], flags: CompilerFlags) -> "_Job":
        inputs, resident = {program: steps.idle_inputs(program) for program in graphs}, [*steps.weights, *steps.pools]
        # The SDK keeps a copy of the weights for each such program. They matter most where there is least KV to read.
        generating = sorted((each for each in graphs if each.generates), key=lambda each: each.positions)
        world_size = steps.ranks * steps.stages
        return cls(
            graphs, inputs, resident, flags, steps.stage.group_sizes, world_size, generating[: steps.spare_copies]
        )

    def compile_only(self) -> None:
        from torch.testing._internal.distributed.fake_pg import FakeStore  # it registers a back end that needs no peers

        if self.group_sizes:
            distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=self.world_size)
        self.compile([torch.empty(operand.sizes, dtype=operand.dtype, device=_DEVICE) for operand in self.resident])

    def compile(self, resident: Sequence[Tensor]) -> dict[Program, Any]:
        """Compile each graph by calling it once. Graphs share no code object, so Dynamo's recompile limit is safe."""
        compiled, groups, flags = {}, dict[tuple[str, str], list[Program]](), self.flags
        for tensor, operand in zip(resident, self.resident, strict=True):
            if operand.packed:  # the SDK lays out the inputs that are static
                mark_static_address(tensor, guard=False)
        collectives = _collectives(self.group_sizes) if self.group_sizes else {}
        kernels = KernelCalls(flags.cores, lambda kernel: torch_neuronx.wrap_nki(kernel)[(flags.cores,)])
        for program, graph in self.graphs.items():
            substitute(graph, collectives | kernels.of(graph))
            backend = partial(_without_locations, {"weight_layout_optimization": program in self.laid_out})
            compiled[program] = torch.compile(graph.forward, backend=backend, fullgraph=True, dynamic=False)
            groups.setdefault((flags.level(program), flags.tuning(program)), []).append(program)
        for (level, tuning), programs in groups.items():
            with environment({"NEURON_COMPILER_OPT_LEVEL": level, "NEURON_CC_FLAGS": tuning}):
                for program in track(programs, "Loading programs"):
                    _call(compiled[program], [*resident, *_upload(self.inputs[program])])
                # The SDK's threads read the environment until this, which is also where the compiler's errors come out.
                getattr(torch, _DEVICE).synchronize()
        return compiled


def build(
    steps: StagePrograms, graphs: dict[Program, fx.GraphModule], flags: CompilerFlags, workdir: Path, folder: Path
) -> Path:
    """Compile a stage's programs in a child process, which needs no device, and return a zip file of them."""
    cache, path = folder / "cache", folder / "programs.zip"
    variables = flags.platform | {
        "TORCH_NEURONX_COMPILE_ONLY": "1",
        _CACHE_VARIABLE: str(cache),
        "TORCH_NEURONX_PRESERVE_COMPILATION_ARTIFACTS": "1",
        "TORCH_NEURONX_DEBUG_DIR": str(workdir),
        _INSTANCE_VARIABLE: os.environ.get(_INSTANCE_VARIABLE)
        or f"{flags.target}.48xlarge",  # any with the chip will do
    }
    call_in_child(_Job.of(steps, graphs, flags).compile_only, variables, workdir / "compile.log")
    entries = [
        name for path in sorted(cache.rglob("*")) if _CACHE_ENTRY.fullmatch(name := str(path.relative_to(cache)))
    ]
    if not entries:
        raise RuntimeError("the SDK stored nothing in its cache. Unset TORCH_NEURONX_NEFF_DISABLE_CACHE")
    with zipfile.ZipFile(path, "w") as archive:
        for name in entries:
            archive.write(cache / name, name)
    return path


def _without_locations(options: dict[str, Any], graph: fx.GraphModule, example_inputs: list[Tensor]) -> Any:
    """Compile without source locations: they are in the SDK's cache key, and differ in every process."""
    for node in graph.graph.nodes:
        node.meta.pop("stack_trace", None)
    return lookup_backend(_DEVICE)(graph, example_inputs, options=options)  # type: ignore[call-arg]


def _collectives(sizes: Sequence[int]) -> dict[Any, Any]:
    """Make process groups of these sizes within torch's default one, and return the collectives over them.

    A rank makes the groups that it isn't in too, which is how the SDK gives all ranks the same program.
    """
    world, index = distributed.get_world_size(), distributed.get_rank()
    groups: dict[int, Any] = {world: distributed.group.WORLD}
    for size in sorted(set(sizes) - {world}):
        groups[size] = [distributed.new_group(members) for members in replica_groups(world, size)][index // size]
    names = {size: str(group.group_name) for size, group in groups.items()}  # the SDK finds a group by its name
    c10d = torch.ops._c10d_functional

    def all_reduce(x: Tensor, ranks: int) -> Tensor:
        return c10d.wait_tensor(c10d.all_reduce(x, "sum", names[ranks]))

    def all_gather(x: Tensor, ranks: int) -> Tensor:
        return c10d.wait_tensor(c10d.all_gather_into_tensor(x, ranks, names[ranks]))

    def reduce_scatter(x: Tensor, ranks: int) -> Tensor:
        return c10d.wait_tensor(c10d.reduce_scatter_tensor(x, "sum", ranks, names[ranks]))

    return {summed: all_reduce, gathered: all_gather, scattered: reduce_scatter}


def _call(compiled: Any, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    with torch.inference_mode(False), torch.no_grad():  # Dynamo would compile again for a caller in another mode
        return compiled(*operands)


def _upload(tensors: Sequence[Tensor]) -> list[Tensor]:
    with torch.inference_mode(False):
        return [tensor.to(_DEVICE) for tensor in tensors]


class DeviceSession(Session):
    def __init__(
        self,
        steps: StagePrograms,
        flags: CompilerFlags,
        files: Sequence[Path],
        weights: Sequence[Tensor],
        world: World | None,
    ) -> None:
        """Load the programs. All stages' `files` are unpacked, or another rank's doing so would look like compiling."""
        super().__init__(steps)
        self._before = self._after = None  # the ranks that hidden states come from and go to, on the device
        if world:
            distributed.init_process_group(_DEVICE, store=world.store, rank=world.index, world_size=world.size)
        if world and steps.stages > 1 and has_efa():
            peers = world.index - steps.ranks, world.index + steps.ranks
            self._before, self._after = (peer if peer in range(world.size) else None for peer in peers)
            self.passes_hidden = True
        cache = Path(os.environ.get(_CACHE_VARIABLE) or _DEFAULT_CACHE)
        for path in files:
            _fill_cache(cache, path)
        self._weights = _upload(weights)
        self._pools = [_upload([torch.zeros(pool.sizes, dtype=pool.dtype, device="cpu")])[0] for pool in steps.pools]
        resident, cached = [*self._weights, *self._pools], set(cache.rglob("*.neff"))
        torch_neuronx.clear_op_tracking()
        self._compiled = _Job.of(steps, steps.graphs(), flags).compile(resident)
        if added := set(cache.rglob("*.neff")) - cached:
            warnings.warn(
                f"The SDK's cache, {cache}, gained {len(added)} programs during this load. Unless another process "
                "added them, it couldn't use the stored ones, and compiled them again.",
                stacklevel=2,
            )
        if fallbacks := torch_neuronx.get_fallback_ops():
            raise CompilationError(
                f"The Neuron SDK ran {', '.join(sorted(set(fallbacks)))} on the CPU, and not on the device. "
                "Use another version of it, or neuron_route='xla'."
            )

    def _run(self, program: Program, *inputs: Tensor) -> Sequence[Tensor]:
        if self._before is None:
            operands = _upload(inputs)
        else:
            with torch.inference_mode(False):
                hidden = torch.empty(inputs[-1].shape, dtype=inputs[-1].dtype, device=_DEVICE)
            distributed.recv(hidden, self._before)
            operands = [*_upload(inputs[:-1]), hidden]
        results = _call(self._compiled[program], [*self._weights, *self._pools, *operands])
        if self._after is not None:
            distributed.send(results[0], self._after)
        return results

    def _read_pool(self, index: int) -> Tensor:
        return self._pools[index].to("cpu", copy=True)

    def _write_pool(self, index: int, pool: Tensor) -> None:
        self._pools[index].copy_(pool)


def _fill_cache(cache: Path, path: Path) -> None:
    """Put the programs where this process's SDK looks, under the names that it gave them."""
    with zipfile.ZipFile(path) as archive:
        for name in filter(_CACHE_ENTRY.fullmatch, archive.namelist()):
            replace_file(cache / name, archive.read(name))
