"""Turning a portable function into an op."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Portable = TypeVar("Portable", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("optimum_ext", "DEF")

OPS: list[Any] = []


def op(result: Callable[..., Any], mutates: tuple[str, ...] = ()) -> Callable[[Portable], Portable]:
    """Register the function as an op. While tracing, `result` gives an empty tensor of the result's shape."""

    # torch.library.custom_op would do, but its first call spends seconds importing the compiler.
    def register(portable: Portable) -> Portable:
        name = portable.__name__
        schema = torch.library.infer_schema(portable, mutates_args=mutates)
        _LIBRARY.define(name + schema, tags=(torch.Tag.needs_contiguous_strides,))
        _LIBRARY.impl(name, portable, "CompositeExplicitAutograd")
        torch.library.register_fake(f"optimum_ext::{name}", result, lib=_LIBRARY)
        OPS.append(getattr(torch.ops.optimum_ext, name).default)
        return OPS[-1]

    return register
