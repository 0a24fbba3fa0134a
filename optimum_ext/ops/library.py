"""Turning a portable function into an op."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

Portable = TypeVar("Portable", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("optimum_ext", "DEF")

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # an op takes a dtype as its index here

PORTABLE: dict[Any, Callable[..., Any]] = {}  # each op that models are written in, with its body
RESULTS: dict[Any, Callable[..., Any]] = {}  # for each op, a function that gives an empty tensor like its result


def declare(schema: str, result: Callable[..., Any]) -> Any:
    """Declare an op with no body, which can only be traced."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.needs_contiguous_strides,))
    torch.library.register_fake(f"optimum_ext::{name}", result, lib=_LIBRARY)
    RESULTS[declared := getattr(torch.ops.optimum_ext, name).default] = result
    return declared


def op(result: Callable[..., Any], mutates: tuple[str, ...] = ()) -> Callable[[Portable], Portable]:
    """Register the function as an op. While tracing, `result` gives an empty tensor of the result's shape."""

    # torch.library.custom_op would do, but its first call spends seconds importing the compiler.
    def register(portable: Portable) -> Portable:
        name = portable.__name__
        declared = declare(name + torch.library.infer_schema(portable, mutates_args=mutates), result)
        _LIBRARY.impl(name, portable, "CompositeExplicitAutograd")
        PORTABLE[declared] = portable
        return declared

    return register


def declare_variant(original: Any, prefix: str, body: Callable[..., Any]) -> Any:
    """Declare a back end's variant of an op, with this body. Its result has the dtype of its first argument."""

    def result(first: torch.Tensor, *others: Any) -> torch.Tensor | None:
        return None if (like := original(first, *others)) is None else like.to(first.dtype)

    declared = declare(f"{prefix}_{str(original._schema).partition('::')[2]}", result)
    _LIBRARY.impl(declared, body, "CompositeExplicitAutograd")
    return declared


class _Substituting(TorchFunctionMode):
    def __init__(self, bodies: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self._bodies = bodies

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._bodies.get(function, function)(*args, **(kwargs or {}))


def substituting(bodies: Mapping[Any, Callable[..., Any]], function: Callable[..., Any], *arguments: Any) -> Any:
    """Call the function with a body in place of each of these ops."""
    with _Substituting(bodies):
        return function(*arguments)


def quotient(counts: torch.Tensor, divisor: int) -> torch.Tensor:
    """`//` for whole numbers from 0 up. That operator itself is lowered to StableHLO through float64."""
    return counts.div(divisor, rounding_mode="trunc")
