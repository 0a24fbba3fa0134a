"""The xla route: neuronx-distributed's ModelBuilder traces every program of one module, and saves them as one file."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from neuronx_distributed import ModelBuilder, NxDModel, NxDParallelState
from neuronx_distributed.parallel_layers import comm
from neuronx_distributed.trace import model_builder_v2
from neuronx_distributed.trace.model_builder_utils import ModelBuilderConstants
from torch import Tensor, fx
from torch_neuronx.xla_impl.ops import TopK

from ..._progress import track
from ..cores import allowed_cpus
from ..memory import host_memory
from .collectives import gathered, replica_groups, scattered, summed
from .cores import World
from .flags import CompilerFlags
from .host import environment
from .kernels import KernelCalls
from .programs import Program
from .session import Session, download
from .steps import StagePrograms
from .tracing import strip_source_locations, substitute

aten = torch.ops.aten

_COMPILER_BYTES = 12 << 30  # of host memory, allowed for each run of the compiler
_RANK = 0  # among a process's, of which there is one


class Module(torch.nn.Module):
    """What ModelBuilder traces. It binds parameters and buffers by name, so all programs share one copy of each."""

    def __init__(self, steps: StagePrograms) -> None:
        super().__init__()
        self.step: Any = None  # the graph that is being traced
        for index, operand in enumerate(steps.weights):
            blank = torch.empty(operand.sizes, dtype=operand.dtype, device="cpu")  # no value enters a program
            self.register_parameter(f"weight{index}", torch.nn.Parameter(blank, requires_grad=False))
        for index, operand in enumerate(steps.pools):
            self.register_buffer(f"kv{index}", torch.empty(operand.sizes, dtype=operand.dtype, device="cpu"))
        self._counts = len(steps.weights), len(steps.pools)

    def forward(self, integers: Tensor, floats: Tensor) -> Any:
        return self._step(integers, floats)

    def _step(self, *inputs: Tensor) -> Any:
        """Run the step. A buffer becomes state only by being reassigned, so each is cloned, which is free in XLA."""
        weights = [getattr(self, f"weight{index}") for index in range(self._counts[0])]
        pools = [getattr(self, f"kv{index}").clone() for index in range(self._counts[1])]
        results = self.step(*weights, *pools, *inputs)
        for index, pool in enumerate(pools):
            setattr(self, f"kv{index}", pool)
        return results


class ModuleTakingHidden(Module):
    """For programs that take hidden states. ModelBuilder needs each argument named."""

    def forward(self, integers: Tensor, floats: Tensor, hidden: Tensor) -> Any:  # type: ignore[override]
        return self._step(integers, floats, hidden)


def _top_k(scores: Tensor, k: int, dim: int = -1, largest: bool = True, is_sorted: bool = True) -> Any:
    """topk by the SDK's TopK, which works along the last axis. torch-xla would sort the whole vocabulary."""
    values, indices = TopK.apply((scores if largest else -scores).transpose(dim, -1), k, -1)
    return (values if largest else -values).transpose(dim, -1), indices.int().transpose(dim, -1).long()


def _compare(op: Any, x: Tensor, number: float) -> Tensor:
    """Compare a tensor with a Python number in their common dtype. torch-xla would use float64."""
    return op(x, x.new_full((), number, dtype=torch.result_type(x, number)))


def _collectives(world: int) -> dict[Any, Any]:
    """The collectives in neuronx-distributed, with layouts pinned as its layers pin them."""

    def all_reduce(x: Tensor, ranks: int) -> Tensor:
        return comm.all_reduce("sum", [x.clone()], replica_groups(world, ranks))[0]  # it works in place

    def all_gather(x: Tensor, ranks: int) -> Tensor:
        return comm.all_gather(x, 0, replica_groups(world, ranks), pin_layout=False)

    def reduce_scatter(x: Tensor, ranks: int) -> Tensor:
        return comm.reduce_scatter("sum", x, 1, 0, ranks, replica_groups(world, ranks), pin_layout=False)

    return {summed: all_reduce, gathered: all_gather, scattered: reduce_scatter}


def for_torch_xla(graph: fx.GraphModule, cores: int, ranks: int) -> Any:
    """A graph as a function, with replacements for the ops whose torch-xla lowering the compiler can't take."""
    functions: dict[Any, Any] = {aten.topk.default: _top_k} | _collectives(ranks)
    for op in (aten.lt, aten.le, aten.gt, aten.ge, aten.eq, aten.ne):
        functions[op.Scalar] = lambda x, number, op=op.Tensor: _compare(op, x, number)
    functions |= KernelCalls(cores, lambda kernel: kernel[cores]).of(graph)
    return substitute(graph, functions).forward


class _Builder(ModelBuilder):  # type: ignore[misc]
    """Builds a model for one rank a process. The SDK's drives every rank from one, which `NxDModel.load` can't undo."""

    def _build_nxd_model(self, compilation_results: dict[str, Any]) -> Any:
        layout = compilation_results.get(ModelBuilderConstants.LAYOUT_TRANSFORMER_KEY)
        model = NxDModel(self.world_size, start_rank=0, local_ranks_size=1, layout_transformer=layout)
        for key, traced in self.trace_artifacts_collection.items():
            model.add(key=key, trace_artifacts=traced, compilation_artifacts=compilation_results[key])
        return model


def build(
    steps: StagePrograms, graphs: dict[Program, fx.GraphModule], flags: CompilerFlags, workdir: Path, folder: Path
) -> Path:
    """Compile a stage's programs, which needs no device, and return the file that holds them."""
    path = folder / "programs.pt"
    module = (ModuleTakingHidden if "hidden" in steps.inputs(steps.programs[0]) else Module)(steps)
    plain = {f"weight{index}" for index, operand in enumerate(steps.weights) if not operand.packed}
    priority = next((program.name for program in steps.programs if program.generates), None)  # weights suit this one
    workers = max(1, min(len(allowed_cpus()), host_memory() // _COMPILER_BYTES))
    state = {"world_size": steps.ranks, "tensor_model_parallel_size": steps.ranks, "lnc_size": flags.cores}
    with environment(flags.platform), NxDParallelState(**state):
        builder = (_Builder if steps.ranks > 1 else ModelBuilder)(module, weights_to_skip_layout_optimization=plain)
        for program in track(steps.programs, "Tracing"):
            module.step = for_torch_xla(graphs[program], flags.cores, steps.ranks)
            builder.trace(args=steps.idle_inputs(program), tag=program.name)
        arguments = {program.name: flags.command_line(program) for program in steps.programs}
        # The builder would compile the program that rearranges the weights for one physical core, whatever they take.
        layout = partial(model_builder_v2.compile_layout_transformer, logical_nc_config=flags.cores)
        with mock.patch.object(model_builder_v2, "compile_layout_transformer", layout):
            builder.compile(priority, compiler_workdir=workdir, compiler_args=arguments, max_workers=workers).save(
                str(path)
            )
    strip_source_locations(path)
    return path


class DeviceSession(Session):
    def __init__(
        self,
        steps: StagePrograms,
        flags: CompilerFlags,
        files: Sequence[Path],
        weights: Sequence[Tensor],
        world: World | None,
    ) -> None:
        """Load this stage's programs, which are in the first of `files`."""
        super().__init__(steps)
        self._in_flight: deque[tuple[Sequence[Tensor], Tensor]] = deque()  # each step's inputs, and its last result
        self._model = NxDModel.load(str(files[0]), start_rank=world.index if world else 0, local_ranks_size=1)
        if not isinstance(self._model, NxDModel):  # it warns, and gives a module that is called another way
            raise RuntimeError(f"neuronx-distributed couldn't rebuild its model from {files[0]}")
        self._model.set_weights([{f"weight{index}": weight for index, weight in enumerate(weights)}])
        self._model.to_neuron()
        if world:  # so that the ranks have met while the runtime can still read where
            self._run(steps.programs[0], *steps.idle_inputs(steps.programs[0]))

    def _run(self, program: Program, *inputs: Tensor) -> Sequence[Tensor]:
        """The default mode would copy the logits to the host when only a token is wanted."""
        overlaps = self.steps.kept_tokens and program.samples
        self._wait(1 if overlaps else 0)  # the runtime takes two executions at a time
        mode = "async" if overlaps else "ranked"
        by_rank = self._model(*([tensor] for tensor in inputs), model_name=program.name, forward_mode=mode)
        results = [each[_RANK] for each in by_rank]
        if overlaps:
            self._in_flight.append((inputs, results[-1]))
        return results

    def _wait(self, left: int = 0) -> None:
        while len(self._in_flight) > left:
            download(self._in_flight.popleft()[1])

    def _read_pool(self, index: int) -> Tensor:
        self._wait()
        return self._model.read_from_neuron_buffer(f"kv{index}", _RANK)

    def _write_pool(self, index: int, pool: Tensor) -> None:
        self._wait()
        self._model.write_to_neuron_buffer(pool, f"kv{index}", _RANK)
