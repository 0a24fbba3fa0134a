"""compressed-tensors, as llm-compressor writes it."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from ...quantization.matrix import Quantized, from_codes
from ...quantization.scheme import Scheme
from .declaration import Declaration, Grid, is_embedding
from .module import SCALE_DTYPES, Module, Parts
from .packing import ONE_VALUE, as_codes, spread, unpack, words
from .section import Section

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_ZEROS, _ORDER = "weight_zero_point", "weight_g_idx"


@dataclass(frozen=True)
class _Group:
    grid: Grid
    height: int | None  # rows that share their scales. None is all
    is_packed: bool
    is_reordered: bool


class CompressedTensors(Declaration):
    """Codes and zero points are signed, but packed ones have the middle added, as ours do."""

    method = "compressed-tensors"
    marks = ("weight_packed", "weight_scale", _ZEROS)

    def __init__(self, section: Section) -> None:
        section.section("sparsity_config").choice("format", ("dense",), "dense")
        section.refuse("transform_config", "Transforms, such as rotations, aren't applied.")
        section.refuse("moe_sparsity_config", "Pruned or replaced experts aren't read.")
        self._targets: dict[str, _Group] = {}
        groups = section.section("config_groups")
        for name, value in groups.values.items():
            if isinstance(value, list):
                raise groups.unsupported(name, "A group must spell out its weights, and not name a preset.")
            if "weights" in (group := groups.section(name)).values:
                has_own_format = "format" in group.values
                layout = (group if has_own_format else section).choice("format", _FORMATS)
                self._targets |= dict.fromkeys(group.names("targets"), _group(group.section("weights"), layout))
        self._ignored = section.names("ignore")
        self._patterns: dict[str, re.Pattern[str]] = {
            target: section.pattern(target[3:]) for target in (*self._targets, *self._ignored) if target[:3] == "re:"
        }

    def open(self, parts: Parts) -> Module:
        group = self._group_of(parts.module)
        if not group and len(set(self._targets.values())) == 1:  # it may name a class that we can't tell
            group = next(iter(self._targets.values()))
        if not group:
            mark = next((mark for mark in self.marks if mark in parts), "weight")
            raise parts.error(mark, "is of a quantized module, which none of config.json's config_groups targets")
        return _open(parts, group)

    def _expect(self, module: str) -> Grid | None:
        group = None if any(self._matches(module, target) for target in self._ignored) else self._group_of(module)
        return group.grid if group else None

    def _group_of(self, module: str) -> _Group | None:
        """A name comes before a pattern, and that before a class."""
        matching = [target for target in self._targets if self._matches(module, target)]
        matching.sort(key=lambda target: (target != module, target not in self._patterns, target))
        return self._targets[matching[0]] if matching else None

    def _matches(self, module: str, target: str) -> bool:
        if target in self._patterns:
            return bool(self._patterns[target].match(module))
        return target in (module, "Embedding" if is_embedding(module) else "Linear")


def _group(weights: Section, layout: str) -> _Group:
    is_float = weights.choice("type", ("int",) if layout == "pack-quantized" else ("int", "float"), "int") == "float"
    bits = weights.choice("num_bits", (8,) if is_float else (4, 8), 8)
    weights.refuse("dynamic", "Weights must have stored scales.")
    has_zeros = not weights.flag("symmetric", True)
    if is_float and has_zeros:
        raise weights.unsupported("symmetric", "fp8 weights must be symmetric.")
    implied = "group" if weights.group("group_size") else "channel" if "group_size" in weights.values else "tensor"
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "block"), implied)
    height, width = (None if strategy == "tensor" else 1), None
    if strategy == "block":
        height, width = weights.block("block_structure")
    elif strategy == "group" and not (width := weights.group("group_size")):
        raise weights.invalid("group_size", "positive, since the strategy is group")
    grid = Grid("fp8" if is_float else "int4" if bits == 4 else "int8", width, has_zeros)
    return _Group(
        grid, height, layout == "pack-quantized", weights.values.get("actorder") in (True, "group", "dynamic")
    )


def _open(parts: Parts, group: _Group) -> Module:
    codes = "weight_packed" if group.is_packed else "weight"
    columns, depth = parts.matrix(codes, "I32" if group.is_packed else "F8_E4M3" if group.grid.kind == "fp8" else "I8")
    if group.is_packed:
        parts.expect("weight_shape", ["I64", "I32"], (2,))
        depth = int(parts.sample("weight_shape", codes)[1])
        parts.expect(codes, ["I32"], (columns, words(depth, group.grid.scheme(depth).bits)))
    scheme, height = group.grid.scheme(depth), group.height or columns
    cells = -(-columns // height), scheme.groups(depth)
    shapes = ONE_VALUE if cells == (1, 1) else (cells, cells[:1]) if cells[1] == 1 else (cells,)
    parts.expect("weight_scale", SCALE_DTYPES, *shapes)
    if stores_zeros := scheme.has_zeros or _ZEROS in parts:
        if group.is_packed and group.height == 1 and parts.dtype(_ZEROS) == "I32":
            parts.expect(_ZEROS, ["I32"], (words(columns, scheme.bits), cells[1]))
        else:
            parts.expect(_ZEROS, ["F8_E4M3", *SCALE_DTYPES, "I8"] if scheme.kind == "fp8" else ["I8"], *shapes)
    if has_order := _ORDER in parts or (group.is_reordered and cells[1] > 1):
        parts.expect(_ORDER, ["I32", "I64"], (depth,))
        _check_order(parts, parts.sample(_ORDER, codes), scheme)

    def read() -> Quantized[Tensor]:
        if has_order:
            _check_order(parts, parts.read(_ORDER), scheme)
        scales, zeros = spread(parts.read_scales("weight_scale"), height, columns, cells[1]), None
        if stores_zeros:
            zeros = parts.keep_zeros(_ZEROS, spread(_zeros(parts, scheme, columns), height, columns, cells[1]), scheme)
        if not group.is_packed:
            unpacked = parts.read_fp8(codes) if scheme.kind == "fp8" else _unsigned(parts, codes, scheme)
            return from_codes(scheme, unpacked, scales, zeros)
        if (stated := parts.read("weight_shape").tolist()) != [columns, depth]:
            raise parts.error("weight_shape", f"is {stated}, but must be {[columns, depth]}")
        return Quantized(scheme, depth, as_codes(parts.read(codes), scheme, depth), scales, zeros)

    return Module(scheme, columns, depth, read)


def _check_order(parts: Parts, groups: Tensor, scheme: Scheme) -> None:
    if (groups != -1).any():  # as it is made, before any order is chosen
        parts.check_order(_ORDER, groups, scheme)


def _zeros(parts: Parts, scheme: Scheme, columns: int) -> Tensor:
    if scheme.kind == "fp8":
        return parts.read(_ZEROS).float()
    if parts.dtype(_ZEROS) == "I32":
        return unpack(parts.read(_ZEROS).T, scheme.bits, columns).T
    return _unsigned(parts, _ZEROS, scheme)


def _unsigned(parts: Parts, part: str, scheme: Scheme) -> Tensor:
    codes = parts.read(part).view(torch.uint8) + scheme.middle
    if scheme.bits == 4 and codes.max() > 15:
        raise parts.error(part, "holds values outside -8 to 7, but config.json says that they have 4 bits")
    return codes
