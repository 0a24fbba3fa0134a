"""The xla route: neuronx-distributed's ModelBuilder traces every program of one module, and saves them as one file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from neuronx_distributed import ModelBuilder, NxDModel, NxDParallelState
from torch import Tensor, fx
from torch_neuronx.xla_impl.ops import TopK

from ..._progress import track
from ...configs.programs import Program
from .attention import calling, causal_attention
from .flags import CompilerFlags, environment
from .session import Session
from .steps import Steps, aten, substitute

_RANK = 0


class Module(torch.nn.Module):
    """The builder binds parameters and buffers by name, so all programs share one copy of each."""

    def __init__(self, steps: Steps) -> None:
        super().__init__()
        self.step: Any = None  # the graph that is being traced
        for index, operand in enumerate(steps.weights):
            blank = torch.empty(operand.sizes, dtype=operand.dtype, device="cpu")  # no value enters a program
            self.register_parameter(f"weight{index}", torch.nn.Parameter(blank, requires_grad=False))
        for index, operand in enumerate(steps.pools):
            self.register_buffer(f"kv{index}", torch.empty(operand.sizes, dtype=operand.dtype, device="cpu"))
        self._counts = len(steps.weights), len(steps.pools)

    def forward(self, integers: Tensor, floats: Tensor) -> Any:
        """A buffer becomes state by being given a new value, and not by being written. A clone is free in XLA."""
        weights = [getattr(self, f"weight{index}") for index in range(self._counts[0])]
        pools = [getattr(self, f"kv{index}").clone() for index in range(self._counts[1])]
        results = self.step(*weights, *pools, integers, floats)
        for index, pool in enumerate(pools):
            setattr(self, f"kv{index}", pool)
        return results


def _top_k(scores: Tensor, k: int, dim: int = -1, largest: bool = True, is_sorted: bool = True) -> Any:
    """torch-xla would lower topk to a sort of the whole vocabulary. The SDK's own works along the last axis."""
    values, indices = TopK.apply((scores if largest else -scores).transpose(dim, -1), k, -1)
    return (values if largest else -values).transpose(dim, -1), indices.int().transpose(dim, -1).long()


def _compare(op: Any, x: Tensor, number: float) -> Tensor:
    """torch-xla would compare with a Python float in float64."""
    return op(x, x.new_full((), number, dtype=torch.result_type(x, number)))


def for_torch_xla(graph: fx.GraphModule, cores: int) -> Any:
    """The graph as a function, with another in place of each op that the compiler couldn't take as torch-xla has it."""
    functions: dict[Any, Any] = {aten.topk.default: _top_k}
    for op in (aten.lt, aten.le, aten.gt, aten.ge, aten.eq, aten.ne):
        functions[op.Scalar] = lambda x, number, op=op.Tensor: _compare(op, x, number)
    if graph.graph.find_nodes(op="call_function", target=causal_attention):
        from nkilib.core.attention.attention_cte import attention_cte

        functions[causal_attention] = calling(attention_cte[cores])
    return substitute(graph, functions).forward


def build(
    steps: Steps, graphs: dict[Program, fx.GraphModule], flags: CompilerFlags, workdir: Path, folder: Path
) -> Path:
    """Needs no device."""
    path, module = folder / "programs.pt", Module(steps)
    plain = {f"weight{index}" for index, operand in enumerate(steps.weights) if not operand.packed}
    # Weights are laid out to suit token generation. But the builder compiles the program that rearranges them for one
    # physical core whatever the others take, so with two they stay as they are.
    priority = next((program.name for program in steps.programs if program.generates and flags.cores == 1), None)
    with environment(flags.platform), NxDParallelState(world_size=1, lnc_size=flags.cores):
        builder = ModelBuilder(module, weights_to_skip_layout_optimization=plain)
        for program in track(steps.programs, "Tracing"):
            module.step = for_torch_xla(graphs[program], flags.cores)
            builder.trace(args=steps.idle_inputs(program), tag=program.name)
        arguments = {program.name: flags.command_line(program) for program in steps.programs}
        builder.compile(priority_model_key=priority, compiler_workdir=workdir, compiler_args=arguments).save(str(path))
    return path


class OnDevice(Session):
    def __init__(self, steps: Steps, flags: CompilerFlags, path: Path, weights: Sequence[Tensor]) -> None:
        super().__init__(steps)
        self._model = NxDModel.load(str(path))
        if not isinstance(self._model, NxDModel):  # it warns, and gives a module that is called another way
            raise RuntimeError(f"neuronx-distributed couldn't rebuild its model from {path}")
        self._model.set_weights([{f"weight{index}": weight for index, weight in enumerate(weights)}])
        self._model.to_neuron()

    def _run(self, program: Program, integers: Tensor, floats: Tensor) -> Sequence[Tensor]:
        """In the default mode the logits would come to the host even when only a token is wanted."""
        results = self._model([integers], [floats], model_name=program.name, forward_mode="ranked")
        return [by_rank[_RANK] for by_rank in results]

    def _read_pool(self, layer: int) -> Tensor:
        return self._model.read_from_neuron_buffer(f"kv{layer}", _RANK)

    def _write_pool(self, layer: int, pool: Tensor) -> None:
        self._model.write_to_neuron_buffer(pool, f"kv{layer}", _RANK)
