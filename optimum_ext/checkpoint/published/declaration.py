"""What config.json says of a checkpoint's quantization."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass

from ...configs.precision import Quantization
from ...quantization.scheme import Scheme
from .module import FloatModule, Module, Parts

# The libraries choose modules by class, which only a name can stand for here.
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|wpe)$")
_STACK = re.compile(r"\.(input|output)_linear$")
_CONV1D = re.compile(r"\.c_(attn|proj|fc)$")
_ROUTER = re.compile(r"\.(gate|router|router\.layer)$")


@dataclass(frozen=True)
class Grid:
    """A scheme before the length of a row is known."""

    kind: Quantization
    group: int | None  # None is a whole row
    has_zeros: bool = False
    bits: int = 8  # of a published integer code, which may be fewer than the kind's
    is_reordered: bool = False  # act-order

    @classmethod
    def of_integers(cls, bits: int, group: int | None, has_zeros: bool, is_reordered: bool = False) -> "Grid":
        """Codes of any width up to 8 bits fit the next wider of our two."""
        return cls("int4" if bits <= 4 else "int8", group, has_zeros, bits, is_reordered)

    def scheme(self, depth: int) -> Scheme:
        return Scheme(self.kind, self.group or depth, self.has_zeros, wide_scales=True).within(depth)


class Declaration(ABC):
    method: str
    marks: tuple[str, ...]  # a module that has a tensor of one of these names is quantized

    def guess(self, name: str, depth: int) -> Scheme | None:
        """The scheme that the matrix of this name is probably kept in. Only its tensors can tell for sure."""
        module, _, last = name.rpartition(".")
        grid = self._expect(module) if last == "weight" and not _STACK.search(module) else None
        if grid is None or (grid.is_reordered and grid.scheme(depth).groups(depth) > 1):
            return None
        return grid.scheme(depth)

    def module_of(self, name: str) -> str | None:
        """The quantized module that this tensor is a mark of, if it is one."""
        module, _, part = name.rpartition(".")
        return module if part in self.marks else None

    @abstractmethod
    def open(self, parts: Parts) -> Module | FloatModule:
        """Check a quantized module's headers."""

    @abstractmethod
    def _expect(self, module: str) -> Grid | None: ...


def is_embedding(module: str) -> bool:
    return bool(_EMBEDDING.search(module))


def is_conv1d(module: str) -> bool:
    """Whether a module of GPT-2's holds its float matrix with the inputs first."""
    return bool(_CONV1D.search(module))


def is_projection(module: str) -> bool:
    """What is quantized unless a config says otherwise."""
    return module != "lm_head" and not is_embedding(module) and not _ROUTER.search(module)
