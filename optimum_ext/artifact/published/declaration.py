"""What config.json says of a checkpoint's quantization."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass

from ...configs.precision import Quantization
from ...quantization.scheme import Scheme
from .module import Module, Parts

# The libraries choose modules by class, which only a name can stand for here.
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|wpe)$")
_STACK = re.compile(r"\.(input|output)_linear$")
_ROUTER = re.compile(r"\.(gate|router|router\.layer)$")


@dataclass(frozen=True)
class Grid:
    """A scheme before the length of a row is known."""

    kind: Quantization
    group: int | None  # None is a whole row
    has_zeros: bool = False

    def scheme(self, depth: int) -> Scheme:
        return Scheme(self.kind, self.group or depth, self.has_zeros, wide_scales=True).within(depth)


class Declaration(ABC):
    method: str
    marks: tuple[str, ...]  # a module that has a tensor of one of these names is quantized
    adds_biases = False  # whether its writers give a bias of zeros to layers that have none

    def guess(self, name: str, depth: int) -> Scheme | None:
        """The scheme that the checkpoint's matrix of this name probably has. Only its tensors can tell for sure."""
        module, _, last = name.rpartition(".")
        grid = self._expect(module) if last == "weight" and not _STACK.search(module) else None
        return grid.scheme(depth) if grid else None

    @abstractmethod
    def open(self, parts: Parts) -> Module:
        """Check a quantized module's headers."""

    @abstractmethod
    def _expect(self, module: str) -> Grid | None: ...


def is_embedding(module: str) -> bool:
    return bool(_EMBEDDING.search(module))


def is_projection(module: str) -> bool:
    """What is quantized unless a config says otherwise."""
    return module != "lm_head" and not is_embedding(module) and not _ROUTER.search(module)
