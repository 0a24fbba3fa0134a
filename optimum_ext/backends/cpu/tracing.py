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
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ...ops.graph import Graph, Operand
from ...ops.library import RESULTS, substituting
from .packing import as_held
from .program import DTYPES, OPS, Program, Traced, Variable, evaluate
from .recording import Recorder, UntraceableError, active, example
from .size_watch import SizeWatch

# The three values of each name. No name, nor product of two, is a linear function of another over them.
EXAMPLES = ((2, 3, 5), (3, 5, 6), (5, 6, 7), (4, 7, 8), (6, 9, 11), (7, 12, 13), (9, 10, 14), (8, 11, 15))
_LARGER = 37


def trace_graph(graph: Graph) -> Traced:
    """A graph that no one program can stand for, such as one that branches on its values, runs in torch as a whole."""
    operands, function = _as_flat_function(graph)
    try:
        return trace(function, operands, is_foreign=bool(graph.foreign_code))
    except UntraceableError as reason:
        return trace(partial(_call_back_whole, f"the whole {graph.name}, since {reason}", function), operands)


def gives_the_results_of(program: Program, graph: Graph) -> bool:
    """Whether they have the same number, dtypes and shapes, on an example."""
    operands, function = _as_flat_function(graph)
    sizes = {name: EXAMPLES[index][0] for index, name in enumerate(names_of(operands))}
    likes = _results_on_examples(function, [own.sized(sizes) for own in operands])
    dtypes = [DTYPES[program.buffers[result.buffer - len(operands)].dtype] for result in program.results]
    shapes = [tuple(evaluate(size, sizes) for size in result.sizes) for result in program.results]
    return (dtypes, shapes) == ([like.dtype for like in likes], [like.shape for like in likes])


def _as_flat_function(graph: Graph) -> tuple[list[Operand], Callable[..., Any]]:
    operands, structure = flatten(graph, lanes=4)
    return operands, lambda *tensors: graph.function(*tree_unflatten(tensors, structure))


def _results_on_examples(function: Callable[..., Any], operands: Sequence[Operand]) -> list[Tensor]:
    """None of our ops is computed, so only the results' shapes and dtypes mean anything."""

    def stand_in(op: Any, *arguments: Any) -> Tensor | None:
        return None if (like := RESULTS[op](*arguments)) is None else example(like.shape, like.dtype, is_random=True)

    tensors = [example(own.sizes, own.dtype, is_random=True) for own in operands]
    return tree_leaves(substituting({op: partial(stand_in, op) for op in OPS.values()}, function, *tensors))


def flatten(graph: Graph, lanes: int) -> tuple[list[Operand], Any]:
    """A graph's weights as this back end holds them and then its inputs, with the structure that they came in.

    A program takes a packed weight whole, so it is the same for any number of lanes.
    """
    weights, structure = tree_flatten(graph.weights)
    return tree_flatten((tree_unflatten([as_held(own, lanes) for own in weights], structure), *graph.inputs))


def names_of(operands: Sequence[Operand]) -> list[str]:
    return list(dict.fromkeys(size for operand in operands for size in operand.shape if isinstance(size, str)))


def trace(function: Callable[..., Any], operands: Sequence[Operand], is_foreign: bool = False) -> Traced:
    """Another package's code is watched, and recorded once more at larger sizes."""
    names, runs, seen = names_of(operands), [], []
    assignments = [{name: EXAMPLES[index][run] for index, name in enumerate(names)} for run in range(3)]
    assignments += [{name: _LARGER + index for index, name in enumerate(names)}] * is_foreign
    with torch.inference_mode(False), torch.no_grad():
        for sizes in assignments:
            tensors = [example(operand.sized(sizes).sizes, operand.dtype, is_foreign) for operand in operands]
            recorder, watch = Recorder(tensors, is_foreign), SizeWatch()
            runs.append(recorder.record(partial(_within, watch if is_foreign else None, function), *tensors))
            seen.append(watch.seen + recorder.overrun)
    if any(own != seen[0] for own in seen):
        raise UntraceableError("its Python computes with the number of tokens")
    program = _solve([run.program for run in runs], assignments)
    for first, *others in zip(*(run.constants.values() for run in runs), strict=True):
        if not all(own.data_ptr() == first.data_ptr() or own.equal(first) for own in others):
            raise UntraceableError("it makes a tensor that differs from call to call")
    return runs[0]._replace(program=program)


def _within(watch: SizeWatch | None, function: Callable[..., Any], *tensors: Tensor) -> Any:
    with watch or nullcontext():
        return function(*tensors)


def _solve(parts: Sequence[Any], assignments: Sequence[Mapping[str, int]]) -> Any:
    """One part of a program, from that part of each recording. A number that changes becomes a Variable."""
    first, second, *_ = parts
    if parts.count(first) == len(parts):
        return first
    if all(type(own) is int for own in parts):
        for count in (1, 2):
            for names in combinations_with_replacement(sorted(assignments[0]), count):
                values = [evaluate(Variable(1, names), sizes) for sizes in assignments]
                scale = (second - first) // (values[1] - values[0])
                if all(own - first == scale * (value - values[0]) for own, value in zip(parts, values, strict=True)):
                    return Variable(scale, names, first - scale * values[0])
    elif all(isinstance(own, tuple) and type(own) is type(first) and len(own) == len(first) for own in parts):
        solved = [_solve(own, assignments) for own in zip(*parts, strict=True)]
        return tuple(solved) if type(first) is tuple else type(first)(*solved)
    raise UntraceableError("what it does changes with the number of tokens")


def _call_back_whole(name: str, function: Callable[..., Any], *tensors: Tensor) -> list[Tensor]:
    def callback(kernels: Any, *values: Tensor) -> None:
        def tuned(op: Any, *arguments: Any) -> Any:
            return kernels.call(op, *(own.contiguous() if isinstance(own, Tensor) else own for own in arguments))

        computed = substituting({op: partial(tuned, op) for op in OPS.values()}, function, *values[:count])
        for home, result in zip(values[count:], tree_leaves(computed), strict=True):
            home.copy_(result)

    recorder, count = active.get(), len(tensors)
    with _disable_current_modes():
        likes = _results_on_examples(function, [Operand(tuple(own.shape), own.dtype) for own in tensors])
        results = [recorder.new(like.shape, like.dtype) for like in likes]
        recorder.call_back(name, callback, *tensors, *results)
    return results
