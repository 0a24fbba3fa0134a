"""Tracing a function into a program that holds for any value of each named size.

The function is recorded three times, with other sizes each time, and each number that changes is solved for. That takes
milliseconds, where torch.export's symbolic shapes take seconds to import.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import combinations_with_replacement
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from ...ops.graph import Graph, Operand
from ...ops.library import RESULTS, substituting
from .packing import packed_operand
from .program import OPS, Program, Traced, Variable, evaluate
from .recording import Recorder, UntraceableError, active, example
from .size_watch import SizeWatch

# The three values of each name. No name, nor product of two, is a linear function of another over them.
EXAMPLES = ((2, 3, 5), (3, 5, 6), (5, 6, 7), (4, 7, 8), (6, 9, 11), (7, 12, 13), (9, 10, 14), (8, 11, 15))
_LARGER = 37


def trace_graph(graph: Graph) -> Traced:
    """Trace a graph. One that no single program can express, as when it branches on values, runs wholly in torch."""
    operands, function = flatten(graph)
    try:
        return trace(function, operands, is_foreign=bool(graph.foreign_code))
    except UntraceableError as reason:
        return trace(partial(_call_back_whole, f"the whole {graph.name}, since {reason}", function), operands)


def gives_the_results_of(program: Program, graph: Graph) -> bool:
    """Whether a program's results match a graph's in number, shapes and dtypes, on an example."""
    operands, function = flatten(graph)
    sizes = {name: EXAMPLES[index][0] for index, name in enumerate(names_of(operands))}
    likes = _results_on_examples(function, [operand.sized(sizes) for operand in operands])
    return program.result_types(len(operands), sizes) == [(like.shape, like.dtype) for like in likes]


def _results_on_examples(function: Callable[..., Any], operands: Sequence[Operand]) -> list[Tensor]:
    """Call a function without computing our ops, so that only its results' shapes and dtypes are right."""

    def stand_in(op: Any, *arguments: Any) -> Tensor | None:
        return None if (like := RESULTS[op](*arguments)) is None else example(like.shape, like.dtype, is_random=True)

    tensors = [example(operand.sizes, operand.dtype, is_random=True) for operand in operands]
    return tree_leaves(substituting({op: partial(stand_in, op) for op in OPS.values()}, function, *tensors))


def flatten(graph: Graph, lanes: int = 4) -> tuple[list[Operand], Callable[..., Any]]:
    """`Graph.flatten` with packed weights. A program takes those whole, so it is the same for any number of lanes."""
    return graph.flatten(partial(packed_operand, lanes=lanes))


def names_of(operands: Sequence[Operand]) -> list[str]:
    return list(dict.fromkeys(size for operand in operands for size in operand.shape if isinstance(size, str)))


def trace(function: Callable[..., Any], operands: Sequence[Operand], is_foreign: bool = False) -> Traced:
    """Trace a function. If `is_foreign`, from another package, it is watched, and recorded again at larger sizes."""
    names, runs, seen = names_of(operands), [], []
    assignments = [{name: EXAMPLES[index][run] for index, name in enumerate(names)} for run in range(3)]
    if is_foreign:
        assignments.append({name: _LARGER + index for index, name in enumerate(names)})
    with torch.inference_mode(False), torch.no_grad():
        for sizes in assignments:
            tensors = [example(operand.sized(sizes).sizes, operand.dtype, is_foreign) for operand in operands]
            recorder, watch = Recorder(tensors, is_foreign), SizeWatch()
            runs.append(recorder.record(partial(_within, watch if is_foreign else None, function), *tensors))
            seen.append(watch.seen + recorder.overrun)
    if any(watched != seen[0] for watched in seen):
        raise UntraceableError("its Python computes with the number of tokens")
    program = _solve([run.program for run in runs], assignments)
    for first, *others in zip(*(run.constants.values() for run in runs), strict=True):
        if not all(other.data_ptr() == first.data_ptr() or other.equal(first) for other in others):
            raise UntraceableError("it makes a tensor that differs from call to call")
    return runs[0]._replace(program=program)


def _within(watch: "SizeWatch | None", function: Callable[..., Any], *tensors: Tensor) -> Any:
    with watch or nullcontext():
        return function(*tensors)


def _solve(parts: Sequence[Any], assignments: Sequence[Mapping[str, int]]) -> Any:
    """Merge one part of a program from that part of each recording. A number that changes becomes a Variable."""
    first, second, *_ = parts
    if parts.count(first) == len(parts):
        return first
    if all(type(part) is int for part in parts):
        for count in (1, 2):
            for names in combinations_with_replacement(sorted(assignments[0]), count):
                values = [evaluate(Variable(1, names), sizes) for sizes in assignments]
                scale = (second - first) // (values[1] - values[0])
                if all(part - first == scale * (value - values[0]) for part, value in zip(parts, values, strict=True)):
                    return Variable(scale, names, first - scale * values[0])
    elif all(isinstance(part, tuple) and type(part) is type(first) and len(part) == len(first) for part in parts):
        solved = [_solve(fields, assignments) for fields in zip(*parts, strict=True)]
        return tuple(solved) if type(first) is tuple else type(first)(*solved)
    raise UntraceableError("what it does changes with the number of tokens")


def _call_back_whole(name: str, function: Callable[..., Any], *tensors: Tensor) -> list[Tensor]:
    def callback(kernels: Any, *values: Tensor) -> None:
        def tuned(op: Any, *arguments: Any) -> Any:
            return kernels.call(op, *(arg.contiguous() if isinstance(arg, Tensor) else arg for arg in arguments))

        computed = substituting({op: partial(tuned, op) for op in OPS.values()}, function, *values[:count])
        for target, result in zip(values[count:], tree_leaves(computed), strict=True):
            target.copy_(result)

    recorder, count = active.get(), len(tensors)
    with _disable_current_modes():
        likes = _results_on_examples(function, [Operand(tuple(tensor.shape), tensor.dtype) for tensor in tensors])
        results = [recorder.new(like.shape, like.dtype) for like in likes]
        recorder.call_back(name, callback, *tensors, *results)
    return results
