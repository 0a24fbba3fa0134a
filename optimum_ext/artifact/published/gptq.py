"""GPTQ, as AutoGPTQ, GPTQModel and Optimum write it."""

import re

from torch import Tensor

from ...quantization.matrix import Quantized
from .declaration import Declaration, Grid, is_projection
from .module import SCALE_DTYPES, Module, Parts
from .packing import as_codes, unpack, words
from .section import Section

_CONV1D = re.compile(r"\.c_(attn|proj|fc)$")


class Gptq(Declaration):
    """qweight is [words of inputs, outputs], scales [groups, outputs], and qzeros [groups, words of outputs]."""

    method = "gptq"
    marks = ("qweight", "qzeros", "scales", "g_idx")
    adds_biases = True

    def __init__(self, section: Section, has_conv1d: bool) -> None:
        layout = "checkpoint_format" if "checkpoint_format" in section.values else "format"
        self._zeros_are_less_one = section.choice(layout, ("gptq", "gptq_v2"), "gptq") == "gptq"
        section.choice("pack_dtype", ("int32", "torch.int32"), "int32")
        section.refuse("is_marlin_format", "Marlin's layout isn't read.")
        section.refuse("rotation", "Rotations aren't applied.")
        section.refuse("adapter", "An adapter that corrects the rounding isn't applied.")
        self._grid, self._has_conv1d = _grid(section), has_conv1d
        self._has_head, self._only = section.flag("lm_head"), tuple(section.names("modules_in_block_to_quantize"))
        self._is_reordered = section.flag("desc_act") and not section.flag("static_groups")
        self._borrows = "gptqmodel" in str(section.section("meta").values.get("quantizer"))
        self._exceptions: dict[re.Pattern[str], Grid | None] = {}
        for rule in (dynamic := section.section("dynamic")).values:
            grid = None if rule.startswith("-:") else _grid(dynamic.section(rule).over(section))
            self._exceptions[dynamic.pattern(re.sub(r"^[+-]:", "", rule))] = grid

    def open(self, parts: Parts) -> Module:
        grid = self._grid_of(parts.module) or self._grid
        height, columns = parts.matrix("qweight", "I32")
        bits = 4 if grid.kind == "int4" else 8
        depth = height * 32 // bits
        scheme = grid.scheme(depth)
        groups = scheme.groups(depth)
        parts.expect("scales", SCALE_DTYPES, (groups, columns))
        parts.expect("qzeros", ["I32"], (groups, words(columns, bits)))
        if has_order := "g_idx" in parts or (self._is_reordered and groups > 1):
            parts.expect("g_idx", ["I32", "I64"], (depth,))
            parts.check_order("g_idx", parts.sample("g_idx", "qweight"), scheme)

        def read() -> Quantized[Tensor]:
            if has_order:
                parts.check_order("g_idx", parts.read("g_idx"), scheme)
            zeros = parts.keep_zeros("qzeros", self._zeros(parts.read("qzeros"), bits, columns).T, scheme)
            codes = as_codes(parts.read("qweight").T, scheme, depth)
            return Quantized(scheme, depth, codes, parts.read_scales("scales").T, zeros)

        return Module(scheme, columns, depth, read, self._has_conv1d and bool(_CONV1D.search(parts.module)))

    def _zeros(self, packed: Tensor, bits: int, columns: int) -> Tensor:
        if not self._zeros_are_less_one:
            return unpack(packed, bits, columns)
        if self._borrows:  # GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next
            return unpack(packed + (0x11111111 if bits == 4 else 0x01010101), bits, columns)
        return (unpack(packed, bits, columns) + 1) & ((1 << bits) - 1)

    def _grid_of(self, module: str) -> Grid | None:
        return next((grid for pattern, grid in self._exceptions.items() if pattern.match(module)), self._grid)

    def _expect(self, module: str) -> Grid | None:
        if module == "lm_head":
            return self._grid_of(module) if self._has_head else None
        is_chosen = module.endswith(self._only) if self._only else is_projection(module)
        return self._grid_of(module) if is_chosen else None


def _grid(section: Section) -> Grid:
    bits = section.choice("bits", (4, 8))
    return Grid("int4" if bits == 4 else "int8", section.group("group_size", 128), not section.flag("sym", True))
