"""The native route: torch.compile's "neuron" back end. What is stored is the SDK's cache of compiled programs.

The SDK reads its target, its cache's folder and whether it only compiles once in a process. So programs are compiled
by another one, which runs this module.
"""

import os
import pickle
import re
import subprocess
import sys
import traceback
import warnings
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch_neuronx
from torch import Tensor, distributed, fx
from torch._dynamo.backends.registry import lookup_backend

from ..._files import replace_file
from ..._progress import track
from ...configs.target import INSTANCES
from ...errors import CompilationError, DeviceError
from ...ops.graph import Operand
from ..builds import PACKAGE
from .cores import World
from .flags import CompilerFlags
from .host import environment, find_devices
from .programs import Program, StagePrograms
from .sdk_ops import calling, causal_attention, gathered, replica_groups, scattered, summed
from .session import Session
from .tracing import substitute

_DEVICE = "neuron"
_CACHE_VARIABLE, _DEFAULT_CACHE = "TORCH_NEURONX_NEFF_CACHE_DIR", "/tmp/neff_cache"
_INSTANCE_VARIABLE = "NEURON_RT_FAKE_INSTANCE_TYPE"
_FAILED = "optimum-ext could not compile: "
_CACHE_ENTRY = re.compile(r"(\w+/)*\w+\.neff")


def build(
    steps: StagePrograms, graphs: dict[Program, fx.GraphModule], flags: CompilerFlags, workdir: Path, folder: Path
) -> Path:
    """Compile a stage's programs in a child process, which needs no device, and return a zip file of them."""
    inputs = {program: steps.idle_inputs(program) for program in graphs}
    cache, path = folder / "cache", folder / "programs.zip"
    variables = flags.platform | {
        "TORCH_NEURONX_COMPILE_ONLY": "1",
        _CACHE_VARIABLE: str(cache),
        "TORCH_NEURONX_PRESERVE_COMPILATION_ARTIFACTS": "1",
        "TORCH_NEURONX_DEBUG_DIR": str(workdir),
    }
    if not os.environ.get(_INSTANCE_VARIABLE):
        if (name := f"{flags.target}.48xlarge") in INSTANCES:  # any with the chip will do
            variables[_INSTANCE_VARIABLE] = name
        elif find_devices() is None:
            raise DeviceError(
                f"With no device, the native route needs the name of a {flags.target} instance type, and this version "
                f"knows none. Set {_INSTANCE_VARIABLE} to yours, or export with --defer_compile."
            )
    search_path = os.pathsep.join([*map(os.path.abspath, filter(None, sys.path)), str(PACKAGE.parent)])
    done = subprocess.run(
        [sys.executable, "-m", __name__],
        input=pickle.dumps(([*steps.weights, *steps.pools], flags, graphs, inputs, steps.stage.group_sizes)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | variables | {"PYTHONPATH": search_path},
        cwd=folder,
    )
    output = done.stdout.decode(errors="replace").strip()
    (workdir / "compile.log").write_text(output)
    if done.returncode:
        _, found, reason = output.rpartition(_FAILED)
        raise RuntimeError(reason if found else f"its process ended with status {done.returncode}: {output[-400:]}")
    if not (entries := sorted(cache.rglob("*.neff"))):
        raise RuntimeError("the SDK stored nothing in its cache. Unset TORCH_NEURONX_NEFF_DISABLE_CACHE")
    with zipfile.ZipFile(path, "w") as archive:
        for entry in entries:
            archive.write(entry, entry.relative_to(cache))
    return path


def _without_locations(graph: fx.GraphModule, example_inputs: list[Tensor]) -> Any:
    """Compile without source locations: they are in the SDK's cache key, and differ in every process."""
    for node in graph.graph.nodes:
        node.meta.pop("stack_trace", None)
    return lookup_backend(_DEVICE)(graph, example_inputs)


def _collectives(backend: str, store: Any, index: int, sizes: Sequence[int]) -> dict[Any, Any]:
    """Make the process groups, with the largest as torch's default, and return the collectives over them.

    A rank makes the groups that it isn't in too, which is how the SDK gives all ranks the same program.
    """
    *smaller, world = sizes
    distributed.init_process_group(backend, store=store, rank=index, world_size=world)
    groups: dict[int, Any] = {world: distributed.group.WORLD}
    for size in smaller:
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


def _compile_all(
    graphs: Mapping[Program, fx.GraphModule],
    flags: CompilerFlags,
    collectives: Mapping[Any, Any],
    operands_of: Callable[[Program], list[Tensor]],
) -> dict[Program, Any]:
    """Compile each graph by calling it once. Graphs share no code object, so Dynamo's recompile limit is safe."""
    compiled, groups = {}, dict[tuple[str, str], list[Program]]()
    for program, graph in graphs.items():
        if collectives:
            substitute(graph, collectives)
        if program.kernel:
            from nkilib.core.attention.attention_cte import attention_cte

            substitute(graph, {causal_attention: calling(torch_neuronx.wrap_nki(attention_cte)[(flags.cores,)])})
        compiled[program] = torch.compile(graph.forward, backend=_without_locations, fullgraph=True, dynamic=False)
        groups.setdefault((flags.level(program), flags.tuning(program)), []).append(program)
    for (level, tuning), programs in groups.items():
        with environment({"NEURON_COMPILER_OPT_LEVEL": level, "NEURON_CC_FLAGS": tuning}):
            for program in track(programs, "Loading programs"):
                _call(compiled[program], operands_of(program))
            # The SDK's threads read the environment until this, which is also where the compiler's errors come out.
            getattr(torch, _DEVICE).synchronize()
    return compiled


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
        collectives = _collectives(_DEVICE, world.store, world.index, steps.stage.group_sizes) if world else {}
        cache = Path(os.environ.get(_CACHE_VARIABLE) or _DEFAULT_CACHE)
        for path in files:
            _fill_cache(cache, path)
        self._weights = _upload(weights)
        self._pools = [_upload([torch.zeros(pool.sizes, dtype=pool.dtype, device="cpu")])[0] for pool in steps.pools]
        resident, cached = [*self._weights, *self._pools], set(cache.rglob("*.neff"))
        torch_neuronx.clear_op_tracking()
        graphs = steps.graphs(checks=False)
        self._compiled = _compile_all(
            graphs, flags, collectives, lambda program: [*resident, *_upload(steps.idle_inputs(program))]
        )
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

    def _run(self, program: Program, integers: Tensor, floats: Tensor) -> Sequence[Tensor]:
        return _call(self._compiled[program], [*self._weights, *self._pools, *_upload((integers, floats))])

    def _read_pool(self, index: int) -> Tensor:
        return self._pools[index].to("cpu", copy=True)

    def _write_pool(self, index: int, pool: Tensor) -> None:
        self._pools[index].copy_(pool)


def _fill_cache(cache: Path, path: Path) -> None:
    """Put the programs where this process's SDK looks, under the names that it gave them."""
    with zipfile.ZipFile(path) as archive:
        for name in filter(_CACHE_ENTRY.fullmatch, archive.namelist()):
            replace_file(cache / name, archive.read(name))


def _compile_only(
    resident: list[Operand], flags: CompilerFlags, graphs: Any, inputs: Any, sizes: Sequence[int]
) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore  # it registers a back end that needs no peers

    collectives = _collectives("fake", FakeStore(), 0, sizes) if sizes else {}
    blanks = [torch.empty(operand.sizes, dtype=operand.dtype, device=_DEVICE) for operand in resident]
    _compile_all(graphs, flags, collectives, lambda program: [*blanks, *_upload(inputs[program])])


if __name__ == "__main__":
    try:
        _compile_only(*pickle.load(sys.stdin.buffer))
    except Exception as error:
        traceback.print_exc()
        sys.exit(f"{_FAILED}{getattr(error, 'inner_exception', error)}")  # Dynamo wraps a back end's error
