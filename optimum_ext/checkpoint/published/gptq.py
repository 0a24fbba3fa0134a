"""GPTQ, as AutoGPTQ, GPTQModel and Optimum write it."""

import re

import torch
from torch import Tensor

from ...quantization.matrix import Quantized
from .config import Grid, QuantizationConfig, Section, is_conv1d, is_projection
from .module import (
    SCALE_DTYPES,
    AnyModule,
    Parts,
    QuantizedModule,
    apply_act_order,
    from_words,
    recentre,
    unpack,
    word_count,
)

_WORDS = {f"{prefix}int{bits}": bits for prefix in ("", "torch.") for bits in (32, 16, 8)}


class Gptq(QuantizationConfig):
    """qweight is [words of inputs, outputs], scales [groups, outputs], and qzeros [groups, words of outputs]."""

    markers = ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, section: Section, has_conv1d: bool) -> None:
        layout = "checkpoint_format" if "checkpoint_format" in section.values else "format"
        self._zeros_are_less_one = section.choice(layout, ("gptq", "gptq_v2"), "gptq") == "gptq"
        self._word_bits = _WORDS[section.choice("pack_dtype", tuple(_WORDS), "int32")]
        section.refuse("is_marlin_format", "Marlin's layout isn't read.")
        section.refuse("rotation", "Rotations aren't applied.")
        section.refuse("adapter", "An adapter that corrects the quantization error isn't applied.")
        self._grid, self._has_conv1d = _grid(section), has_conv1d
        self._has_head, self._only = section.flag("lm_head"), tuple(section.names("modules_in_block_to_quantize"))
        self._borrows = "gptqmodel" in str(section.section("meta").values.get("quantizer"))
        self._exceptions: dict[re.Pattern[str], Grid | None] = {}
        for rule in (dynamic := section.section("dynamic")).values:
            grid = None if rule.startswith("-:") else _grid(dynamic.section(rule).over(section))
            self._exceptions[dynamic.pattern(re.sub(r"^[+-]:", "", rule))] = grid

    def open(self, parts: Parts) -> AnyModule:
        grid, word = self._grid_of(parts.module) or self._grid, f"I{self._word_bits}"
        height, columns = parts.matrix("qweight", word)
        depth = height * self._word_bits // grid.bits
        scheme = grid.scheme(depth)
        groups = scheme.groups(depth)
        parts.expect("scales", SCALE_DTYPES, (groups, columns))
        parts.expect("qzeros", [word], (groups, word_count(columns, grid.bits, self._word_bits)))

        def read() -> Quantized[Tensor]:
            stored_zeros = self._zeros(parts.read("qzeros"), grid.bits, columns).T
            zeros = parts.checked_zeros("qzeros", recentre(stored_zeros, grid.bits, scheme), scheme)
            return from_words(scheme, depth, parts.read("qweight").T, grid.bits, parts.read_scales("scales").T, zeros)

        module = QuantizedModule(scheme, columns, depth, read, self._has_conv1d and is_conv1d(parts.module))
        return apply_act_order(module, parts, "g_idx", "qweight", grid.is_reordered)

    def _zeros(self, packed: Tensor, bits: int, columns: int) -> Tensor:
        if not self._zeros_are_less_one:
            return unpack(packed, bits, columns)
        if self._borrows and bits != 3:  # GPTQModel subtracts from whole words, so a zero point of 0 borrows
            one_in_each_field = sum(1 << shift for shift in range(0, torch.iinfo(packed.dtype).bits, bits))
            return unpack(packed + one_in_each_field, bits, columns)
        return (unpack(packed, bits, columns) + 1) & ((1 << bits) - 1)

    def _grid_of(self, module: str) -> Grid | None:
        return next((grid for pattern, grid in self._exceptions.items() if pattern.match(module)), self._grid)

    def _expected_grid(self, module: str) -> Grid | None:
        if module == "lm_head":
            return self._grid_of(module) if self._has_head else None
        is_chosen = module.endswith(self._only) if self._only else is_projection(module)
        return self._grid_of(module) if is_chosen else None


def _grid(section: Section) -> Grid:
    bits = section.choice("bits", (2, 3, 4, 8))
    is_reordered = section.flag("desc_act") and not section.flag("static_groups")
    return Grid.of_integers(bits, section.group("group_size", 128), not section.flag("sym", True), is_reordered)
