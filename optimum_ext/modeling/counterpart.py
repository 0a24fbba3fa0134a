"""What it takes for transformers to compute the same model, as the reference of `verify`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Counterpart:
    # Options of this config.json that transformers passes over. With any, it is no reference.
    ignores: tuple[str, ...] = ()
    # config.json for a sequence of this many tokens.
    config: Callable[[dict[str, Any], int], dict[str, Any]] = lambda values, length: values
    # A tensor of the checkpoint, by its name there.
    tensor: Callable[[str, Tensor], Tensor] = lambda name, tensor: tensor
