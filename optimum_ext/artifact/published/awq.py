"""AWQ, in AutoAWQ's GEMM layout."""

import torch
from torch import Tensor

from ...quantization.matrix import Quantized
from .declaration import Declaration, Grid, is_projection
from .module import SCALE_DTYPES, Module, Parts
from .section import Section

_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # where a word has each of its eight outputs


class Awq(Declaration):
    """qweight is [inputs, words of outputs], scales [groups, outputs], and qzeros [groups, words of outputs]."""

    method = "awq"
    marks = ("qweight", "qzeros", "scales")

    def __init__(self, section: Section) -> None:
        for key in ("version", "format", "checkpoint_format"):
            section.choice(key, ("gemm",), "gemm")
        if section.values.get("backend") == "llm-awq":
            raise section.unsupported("backend", "Only AutoAWQ's GEMM layout is read.")
        section.choice("bits", (4,), 4)
        self._grid = Grid("int4", section.group("group_size", 128), section.flag("zero_point", True))
        self._skipped = section.names("modules_to_not_convert")

    def open(self, parts: Parts) -> Module:
        if parts.module.endswith(".act") and "scales" in parts:
            raise parts.unsupported("scales", "scales an activation function's output, which isn't supported")
        depth, width = parts.matrix("qweight", "I32")
        scheme, columns = self._grid.scheme(depth), 8 * width
        parts.expect("scales", SCALE_DTYPES, (scheme.groups(depth), columns))
        if stores_zeros := scheme.has_zeros or "qzeros" in parts:
            parts.expect("qzeros", ["I32"], (scheme.groups(depth), width))

        def read() -> Quantized[Tensor]:
            zeros = parts.keep_zeros("qzeros", _zeros(parts.read("qzeros")), scheme) if stores_zeros else None
            return Quantized(scheme, depth, _codes(parts.read("qweight")), parts.read_scales("scales").T, zeros)

        return Module(scheme, columns, depth, read)

    def _expect(self, module: str) -> Grid | None:
        return self._grid if is_projection(module) and not any(name in module for name in self._skipped) else None


def _zeros(packed: Tensor) -> Tensor:
    return torch.stack([(packed.T >> shift & 15).to(torch.uint8) for shift in _SHIFTS], 1).flatten(0, 1)


def _codes(packed: Tensor) -> Tensor:
    """Two inputs are joined into a byte without ever holding a byte for each."""
    if len(packed) % 2:
        packed = torch.nn.functional.pad(packed, (0, 0, 0, 1))
    even, odd = packed[0::2].T.contiguous(), packed[1::2].T.contiguous()
    codes = even.new_empty((len(even), 8, even.shape[1]), dtype=torch.uint8)
    for output, shift in enumerate(_SHIFTS):
        codes[:, output] = (even >> shift).to(torch.uint8) & 15 | (odd >> shift).to(torch.uint8) << 4
    return codes.flatten(0, 1)
