"""Trying the SDK's kernels before a model's programs rely on them.

A trial is a program of one kernel, at a layer's sizes. On a device it must give what the portable ops give on the host,
for random inputs. With no device it must compile. It runs in a child process, which a crash can't take the model with.
"""

import importlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ... import ops
from ..._files import is_disk_full
from ..._progress import announce
from ...ops.attention import SCALE_BYTES
from ...ops.experts import Activation
from ...ops.graph import Graph, Operand, Weights
from ..stage import VARIANTS, GraphCall, StageGraphs
from .children import call_in_child
from .cores import CoreAssignment, runtime_is_started
from .flags import CompilerFlags
from .host import environment
from .kernel_forms import FEW_TOKENS, Use
from .programs import Program
from .session import download
from .steps import StagePrograms

_TOLERANCE = {torch.float32: 0.002, torch.float16: 0.01, torch.bfloat16: 0.04}  # of the result's root mean square
_MOST_SCORES = 1 << 27  # for each head, which the host has to compute too
_MOST_SECONDS = 1800

Inputs = dict[str, Tensor]
Case = tuple[Callable[..., Tensor], Weights, Inputs]  # a function of the weights and the inputs, and those two


@dataclass(frozen=True)
class Trial:
    use: Use
    model: StagePrograms  # with only the program whose shape is tried, and none of the model's graphs
    flags: CompilerFlags
    assignment: CoreAssignment | None  # None if there is no device

    def failure(self) -> str | None:
        """Why the kernel can't be used, or None if it can."""
        announce(f"Trying the SDK's {self.use.kernel} kernel")
        try:
            # A runtime that has started may hold every core, so that a child could get none.
            return self.run() if runtime_is_started() else call_in_child(self.run, seconds=_MOST_SECONDS)
        except Exception as error:
            if is_disk_full(error):
                raise
            return " ".join(str(error.__cause__ or error).split())[:300]

    def run(self) -> str | None:
        """Compile the kernel, and if there is a device compare it."""
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            torch.manual_seed(0)
            function, weights, inputs = _CASES[self.use.kernel](self.model, self.use.tokens, *self.use.sizes)
        steps = self._steps(function, weights, inputs)
        assert any(self.use in traced.uses for *_, traced in steps.traces()), "the trial doesn't reach its kernel"
        with environment(self.flags.platform):
            route = importlib.import_module(f"{__package__}.{self.flags.route}")
        with tempfile.TemporaryDirectory(prefix="optimum-ext-") as scratch:
            (workdir := Path(scratch, "work")).mkdir()
            path = route.build(steps, steps.graphs(), self.flags, workdir, Path(scratch))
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
        layers: Any = dict.fromkeys(VARIANTS, (call,))
        stage = StageGraphs(tuple(tree_leaves(graph.weights)), cache, layers, None, None, None, (), {})
        return replace(self.model, stage=stage).with_kernels(("MLP", self.use.kernel))


def trials_of(steps: StagePrograms, flags: CompilerFlags, assignment: CoreAssignment | None) -> list[Trial]:
    """A trial for each form of each kernel, at each layer's sizes, in the smallest program that has it.

    Attention is tried in the largest too, since its kernels tile and shard by the length and the batch.
    """
    chosen: dict[Any, tuple[Use, Program]] = {}
    for program, _, traced in sorted(steps.traces(), key=lambda each: (each[0].tokens, each[0].positions)):
        for use in traced.uses:
            is_attention = "attention" in use.kernel
            form = use.kernel, use.sizes, program.is_fresh if is_attention else use.tokens > FEW_TOKENS
            chosen.setdefault(form, (use, program))
            if is_attention and program.tokens * program.positions <= _MOST_SCORES:
                chosen[form, "largest"] = use, program
    alone = replace(steps, stage=None, ranks=1, stages=1, kept_tokens=0, spare_copies=0)  # type: ignore[arg-type]
    plain = {"samples": False, "share": None, "is_greedy": False}
    return [
        Trial(use, replace(alone, programs=(replace(program, **plain),)), flags, assignment)  # type: ignore[arg-type]
        for use, program in dict.fromkeys(chosen.values())
    ]


# The cases.


def _matrix(steps: StagePrograms, *shape: int) -> Tensor:
    return (torch.randn(shape) * shape[-1] ** -0.5).to(steps.options.dtype)


def _attention(
    steps: StagePrograms, tokens: int, heads: int, kv_heads: int, size: int, cache_dtype: torch.dtype, window: int
) -> Case:
    (program,), page_size = steps.programs, steps.page_size
    rows, width = program.rows, -(-program.positions // page_size)
    table = 1 + torch.randperm(rows * width).view(rows, width)
    # Rows end at different positions, and the first at the last that there is.
    start = (program.positions - program.stride) // torch.arange(1, rows + 1) * (not program.is_fresh)
    positions = start[:, None] + torch.arange(program.stride)
    slots = table.gather(1, positions // page_size) * page_size + positions % page_size
    inputs = {"queries": 3 * torch.randn(tokens, heads, size)}  # sharp, so that a key too many or few shows
    for name in ("keys", "values"):
        stored = size + SCALE_BYTES * (cache_dtype == torch.int8)
        cache = torch.zeros(1 + rows * width, kv_heads, page_size, stored, dtype=cache_dtype)
        every_slot = torch.arange(len(cache) * page_size)
        ops.write_kv(cache, torch.randn(len(every_slot), kv_heads, size), every_slot)
        inputs |= {name: torch.randn(tokens, kv_heads, size), f"cache.{name}": cache}
    indices = {"slots": slots.flatten(), "length": torch.full((rows,), program.stride), "start": start, "table": table}
    weights = {"scale": torch.full((1,), size**-0.5)}
    return partial(_attend, window), weights, inputs | {name: index.int() for name, index in indices.items()}


def _attend(window: int, weights: Weights, *inputs: Tensor) -> Tensor:
    queries, keys, key_cache, values, value_cache, slots, length, start, table = inputs
    ops.write_kv(key_cache, keys, slots)
    ops.write_kv(value_cache, values, slots)
    scoring = start, table, None, 1.0, window, 0, 0.0, None
    return ops.paged_attention(queries * weights["scale"], key_cache, value_cache, length, length, *scoring)


def _qkv(steps: StagePrograms, tokens: int, depth: int, columns: int, has_bias: bool) -> Case:
    bias = {"bias": torch.randn(columns).to(steps.options.dtype)} if has_bias else {}
    weights = {"qkv": {"weight": _matrix(steps, columns, depth), **bias}}

    def linear(weights: Weights, x: Tensor) -> Tensor:
        return ops.linear(x, weights["qkv"]["weight"], weights["qkv"].get("bias"), columns)

    return linear, weights, {"x": torch.randn(tokens, depth)}


def _mlp(steps: StagePrograms, tokens: int, hidden: int, width: int) -> Case:
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    weights = {name: _matrix(steps, *shape) for name, shape in shapes.items()} | {"gain": 0.5 + torch.rand(hidden)}

    def feed_forward(weights: Weights, x: Tensor, residual: Tensor) -> Tensor:
        total = (x + residual).unflatten(1, (1, hidden))
        normed = (total * (total.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * weights["gain"]).flatten(1)
        return ops.linear(ops.swiglu(normed, weights["gate"], weights["up"], width), weights["down"], None, hidden)

    return feed_forward, weights, {name: torch.randn(tokens, hidden) for name in ("x", "residual")}


def _experts(steps: StagePrograms, tokens: int, hidden: int, width: int, count: int, top_k: int, kind: int) -> Case:
    shapes = (width, hidden), (width, hidden), (hidden, width)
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
