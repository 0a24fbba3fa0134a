"""MXFP4, as gpt-oss's experts are published: 4-bit floats, with a power of two for each 32."""

import torch
from torch import Tensor

from ...quantization.matrix import Quantized
from ...quantization.scheme import Scheme
from .config import Grid, QuantizationConfig
from .module import STACK, Parts, QuantizedModule

_SCHEME = Scheme("mxfp4", 32)
_NAN = 255  # as an exponent


class Mxfp4(QuantizationConfig):
    """A stack's codes have their outputs first, though its float form has its inputs first."""

    def module_of(self, name: str) -> str | None:
        stack = STACK.fullmatch(name.removesuffix("_blocks"))
        return stack[0] if stack and stack[0] != name else None

    def open(self, parts: Parts) -> QuantizedModule:
        if len(shape := parts.shape("weight_blocks", ["U8"])) != 4 or shape[3] != _SCHEME.group // 2 or 0 in shape:
            raise parts.error("weight_blocks", f"has the shape {list(shape)}, but must be [experts, rows, groups, 16]")
        parts.expect("weight_scales", ["U8", "F8_E8M0"], shape[:3])
        experts, columns, groups, _ = shape
        depth = groups * _SCHEME.group

        def read() -> Quantized[Tensor]:
            exponents = parts.read("weight_scales").view(torch.uint8)
            if exponents.max() == _NAN:
                raise parts.error("weight_scales", "holds NaN")
            halves = torch.exp2(exponents.float() - 128).bfloat16()  # since our codes' values are doubled
            return Quantized(_SCHEME, depth, parts.read("weight_blocks").flatten(2), halves)

        return QuantizedModule(_SCHEME, columns, depth, read, transposed=True, stack=(experts,))

    def expected_scheme(self, name: str, depth: int) -> Scheme | None:
        return _SCHEME if STACK.fullmatch(name) else None

    def _expected_grid(self, module: str) -> Grid | None:
        return None
