"""Trying the SDK's kernels before a model's programs rely on them.

A trial is a program of one kernel, at a layer's sizes. On a device it must give what the portable ops give on the host,
for random inputs. With no device it must compile. It runs in a child process, which a crash can't take the model with.
"""

import importlib
import json
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ... import ops
from ..._files import replace_file
from ..._progress import announce
from ...artifact.cache import cache_folder
from ...ops.attention import SCALE_BYTES
from ...ops.experts import Activation
from ...ops.graph import Graph, Operand, Weights
from ..builds import short_digest
from ..stage import GraphCall, StageGraphs
from .children import call_in_child
from .cores import CoreAssignment, runtime_is_started
from .flags import CompilerFlags
from .host import environment
from .kernel_forms import Use
from .programs import Program
from .session import download
from .steps import StagePrograms

_TOLERANCE = {torch.float32: 0.002, torch.float16: 0.01, torch.bfloat16: 0.04}  # of the result's root mean square

Inputs = dict[str, Tensor]
Case = tuple[Callable[..., Tensor], Weights, Inputs]  # a function of the weights and the inputs, and those two


@dataclass(frozen=True)
class Trial:
    use: Use
    model: StagePrograms  # with only the program whose shape is tried, and none of the model's graphs
    flags: CompilerFlags
    assignment: CoreAssignment | None  # None if there is no device

    def failure(self, toolchain: object) -> str | None:
        """Why the kernel can't be used, or None if it can. The verdict is kept for this machine's later loads."""
        shapes = self.model.programs, self.model.page_size, self.model.options.dtype
        key = short_digest(toolchain, self.use, shapes, self.flags, self.assignment is None)
        path = cache_folder() / "neuron" / "kernels" / f"{key}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            with suppress(OSError, ValueError):
                return json.loads(path.read_text())
            announce(f"Trying the SDK's {self.use.kernel} kernel")
            try:
                # A runtime that has started may hold every core, so that a child could get none.
                verdict = self.run() if runtime_is_started() else call_in_child(self.run)
            except Exception as error:  # it may be the machine's fault, as when the core is busy, so it isn't kept
                return " ".join(str(error.__cause__ or error).split())[:300]
            replace_file(path, json.dumps(verdict).encode())
            return verdict

    def run(self) -> str | None:
        """Compile the kernel and compare it. An error of the device's is raised, and any other is the verdict."""
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            torch.manual_seed(0)
            function, weights, inputs = _CASES[self.use.kernel](self.model, *self.use.sizes)
        steps = self._steps(function, weights, inputs)
        with environment(self.flags.platform):
            route = importlib.import_module(f"{__package__}.{self.flags.route}")
        with tempfile.TemporaryDirectory(prefix="optimum-ext-") as scratch:
            (workdir := Path(scratch, "work")).mkdir()
            try:
                path = route.build(steps, steps.graphs(), self.flags, workdir, Path(scratch))
            except Exception as error:
                return f"it doesn't compile: {' '.join(str(error.__cause__ or error).split())[:300]}"
            if self.assignment is None:
                return None
            with self.assignment.taken(self.flags), torch.inference_mode(False):
                session = route.DeviceSession(steps, self.flags, [path], steps.arranged(tree_leaves(weights)), None)
        for index, name in enumerate(steps.stage.cache):
            session.write_pages(index, range(len(inputs[name])), inputs[name])
        found, expected = (
            download(session.run(steps.programs[0], inputs)["hidden"]),
            function(weights, *inputs.values()),
        )
        gap = float((found - expected).norm() / expected.norm())
        return None if gap <= _TOLERANCE[steps.options.dtype] else f"it is {gap:.1%} away from the portable form"

    def _steps(self, function: Callable[..., Tensor], weights: Weights, inputs: Inputs) -> StagePrograms:
        def describe(tensor: Tensor) -> Operand:
            return Operand((*tensor.shape,), tensor.dtype)

        operands, places = tree_map(describe, inputs), iter(range(len(tree_leaves(weights))))
        graph = Graph("trial", function, tree_map(describe, weights), tuple(operands.values()))
        call = GraphCall("a kernel's trial", graph, tree_map(lambda _: next(places), weights), operands)
        cache = {name: operand for name, operand in operands.items() if name.startswith("cache.")}
        layers: Any = dict.fromkeys(((False, False), (True, False)), (call,))
        stage = StageGraphs(tuple(tree_leaves(graph.weights)), cache, layers, None, None, None, (), {})
        return replace(self.model, stage=stage).with_kernels(("MLP", self.use.kernel))


def trials_of(steps: StagePrograms, *others: Any) -> list[Trial]:
    """A trial for each kernel, at each layer's sizes, in the smallest program of each kind that has it."""
    smallest: dict[tuple[Use, bool, bool], Program] = {}
    for program, _, traced in sorted(steps.traces(), key=lambda each: (each[0].tokens, each[0].positions)):
        for use in traced.uses:
            smallest.setdefault((use, program.generates, program.is_fresh and "attention" in use.kernel), program)
    alone = replace(steps, stage=None, ranks=1, stages=1, kept_tokens=0, spare_copies=0)  # type: ignore[arg-type]
    plain = {"samples": False, "share": None, "is_greedy": False}
    return [
        Trial(use, replace(alone, programs=(replace(program, **plain),)), *others)  # type: ignore[arg-type]
        for (use, *_), program in smallest.items()
    ]


# The cases.


def _matrix(steps: StagePrograms, *shape: int) -> Tensor:
    return (torch.randn(shape) * shape[-1] ** -0.5).to(steps.options.dtype)


def _attention(
    steps: StagePrograms, heads: int, kv_heads: int, size: int, cache_dtype: torch.dtype, window: int
) -> Case:
    (program,), page_size = steps.programs, steps.page_size
    rows, width = program.rows, -(-program.positions // page_size)
    table = 1 + torch.randperm(rows * width).view(rows, width)
    # Rows end at different positions, and the first at the last that there is.
    start = (program.positions - program.stride) // torch.arange(1, rows + 1) * (not program.is_fresh)
    positions = start[:, None] + torch.arange(program.stride)
    slots = table.gather(1, positions // page_size) * page_size + positions % page_size
    inputs = {"queries": 3 * torch.randn(program.tokens, heads, size)}  # sharp, so that a key too many or few shows
    for name in ("keys", "values"):
        stored = size + SCALE_BYTES * (cache_dtype == torch.int8)
        cache = torch.zeros(1 + rows * width, kv_heads, page_size, stored, dtype=cache_dtype)
        every_slot = torch.arange(len(cache) * page_size)
        ops.write_kv(cache, torch.randn(len(every_slot), kv_heads, size), every_slot)
        inputs |= {name: torch.randn(program.tokens, kv_heads, size), f"cache.{name}": cache}
    indices = {"slots": slots.flatten(), "length": torch.full((rows,), program.stride), "start": start, "table": table}
    weights = {"scale": torch.full((1,), size**-0.5)}
    return partial(_attend, window), weights, inputs | {name: index.int() for name, index in indices.items()}


def _attend(window: int, weights: Weights, *inputs: Tensor) -> Tensor:
    queries, keys, key_cache, values, value_cache, slots, length, start, table = inputs
    ops.write_kv(key_cache, keys, slots)
    ops.write_kv(value_cache, values, slots)
    scoring = start, table, None, 1.0, window, 0, 0.0, None
    return ops.paged_attention(queries * weights["scale"], key_cache, value_cache, length, length, *scoring)


def _qkv(steps: StagePrograms, depth: int, columns: int, has_bias: bool) -> Case:
    bias = {"bias": torch.randn(columns).to(steps.options.dtype)} if has_bias else {}
    weights = {"qkv": {"weight": _matrix(steps, columns, depth), **bias}}

    def project(weights: Weights, x: Tensor) -> Tensor:
        return ops.linear(x, weights["qkv"]["weight"], weights["qkv"].get("bias"), columns)

    return project, weights, {"x": torch.randn(steps.programs[0].tokens, depth)}


def _mlp(steps: StagePrograms, hidden: int, width: int) -> Case:
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    weights = {name: _matrix(steps, *shape) for name, shape in shapes.items()} | {"gain": 0.5 + torch.rand(hidden)}

    def feed_forward(weights: Weights, x: Tensor, residual: Tensor) -> Tensor:
        total = (x + residual).unsqueeze(1)
        normed = (total * (total.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weights["gain"]).flatten(1)
        return ops.linear(ops.swiglu(normed, weights["gate"], weights["up"], width), weights["down"], None, hidden)

    return feed_forward, weights, {name: torch.randn(steps.programs[0].tokens, hidden) for name in ("x", "residual")}


def _experts(steps: StagePrograms, hidden: int, width: int, count: int, top_k: int, kind: int) -> Case:
    shapes, tokens = ((width, hidden), (width, hidden), (hidden, width)), steps.programs[0].tokens
    weights = {"stacks": [_matrix(steps, count, *shape) for shape in shapes]}
    gates = torch.rand(tokens, count) * (torch.rand(tokens, count).argsort(1) < top_k)

    def route(weights: Weights, x: Tensor, gates: Tensor) -> Tensor:
        return ops.routed_experts(x, gates, *weights["stacks"], width, top_k, 0, None, 1.0, *Activation(kind))  # type: ignore[call-arg]

    return route, weights, {"x": torch.randn(tokens, hidden), "gates": gates}


_CASES: dict[str, Callable[..., Case]] = {
    "prompt attention": _attention,
    "decode attention": _attention,
    "QKV": _qkv,
    "MLP": _mlp,
    "experts": _experts,
    "MLP with the residual add": _mlp,
}
