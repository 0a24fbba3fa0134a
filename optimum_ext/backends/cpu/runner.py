"""Running a whole pass, from the tokens to the sampled ones, in one native call.

A pass is traced once for each PassKind, into a program that calls the graphs' programs and holds for any sizes.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...engine.executor import Row
from ...ops.graph import Graph, Operand, Weights
from ..buckets import Division, pack_rows
from ..runner import Batch, GraphRunner, Microbatch, Results, RunnerSetup, Sampler
from ..stage import PassKind
from .kernels import Kernels
from .program import SAMPLE_ROWS
from .steps import Step, StepCompiler, Subprogram


class _CompiledPass(NamedTuple):
    step: Step
    arrays: list[str]  # the names of its inputs. "hidden" follows them, on a rank that has no embedding
    results: list[str]


class CpuRunner(GraphRunner):
    """Runs each pass on packed rows, as one program."""

    def __init__(self, setup: RunnerSetup, kernels: Kernels, programs: Mapping[str, Subprogram]) -> None:
        """`programs` are the compiled graphs, by their repr."""
        super().__init__(torch.device("cpu"), setup)
        self._programs, self._compiler = programs, StepCompiler(kernels)
        self._passes: dict[PassKind, _CompiledPass] = {}

    def resize_cache(self, operands: Mapping[str, Operand]) -> None:
        self._passes.clear()  # they hold the cache's addresses
        super().resize_cache(operands)

    def choose_shapes(self, rows: Sequence[Row]) -> Division:
        return pack_rows(rows)

    def bind(self, graph: Graph, weights: Weights) -> Callable[..., Any]:
        return partial(self._programs[repr(graph)], *tree_leaves(weights))

    def make_sampler(self) -> Sampler:
        most_logprobs = self.most_logprobs
        return lambda *arguments: SAMPLE_ROWS(*arguments, None, most_logprobs)

    def call_back(self, function: Callable[..., None], *tensors: Tensor) -> None:
        self._compiler.call_back(function, *tensors)

    def run(self, microbatch: Microbatch, kind: PassKind, batch: Batch, timer: AbstractContextManager[None]) -> Results:
        # No tensors are made as a rule: after a pass the CPU's caches are cold, and each call into torch is slow.
        compiled = self._passes.get(kind) or self._compile(kind)
        addresses = [batch.arrays[name].buffer_info()[0] for name in compiled.arrays]
        if batch.complete:
            with torch.inference_mode():
                batch.complete(tensors := self.array_views(kind, batch))
            if "hidden" in tensors:
                hidden = tensors["hidden"].contiguous()
                addresses.append(hidden.data_ptr())
        results: Results = dict(zip(compiled.results, compiled.step(batch.sizes, addresses, timer), strict=True))
        if kind.capped:  # the graphs have counted in place
            results["dropped"] = torch.frombuffer(batch.arrays["dropped"], dtype=torch.int32)
        return results

    def _compile(self, kind: PassKind) -> _CompiledPass:
        arrays = self.batch_operands(kind)
        inputs = arrays | {name: operand for name, operand in self.stage.inputs(kind).items() if name == "hidden"}
        results = [name for name in self.result_names(kind) if name != "dropped"]

        def forward(*tensors: Tensor) -> list[Tensor]:
            computed = self.forward(kind, self.with_position_tables(dict(zip(inputs, tensors, strict=True))))
            return [computed[name] for name in results]

        self._passes[kind] = _CompiledPass(self._compiler.compile(forward, [*inputs.values()]), [*arrays], results)
        return self._passes[kind]
