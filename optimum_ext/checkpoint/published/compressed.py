"""compressed-tensors, as llm-compressor writes it."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from ...quantization.matrix import Quantized, from_codes
from ...quantization.scheme import Scheme
from .config import Grid, QuantizationConfig, Section, is_embedding
from .module import (
    SCALAR_SHAPES,
    SCALE_DTYPES,
    AnyModule,
    Parts,
    QuantizedModule,
    apply_act_order,
    from_words,
    recentre,
    repeat_rows,
    unpack,
    word_count,
)

_FP4_FORMATS = ("nvfp4-pack-quantized", "mxfp4-pack-quantized")
_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized", *_FP4_FORMATS)
_ZEROS, _GLOBAL_SCALE = "weight_zero_point", "weight_global_scale"
_E2M1_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of fp4's codes 0 to 7. The next eight are their negatives


@dataclass(frozen=True)
class _Group:
    grid: Grid
    height: int | None  # rows that share their scales. None is all
    layout: str


class CompressedTensors(QuantizationConfig):
    """Codes and zero points are signed, but packed ones have the middle added, as ours do."""

    markers = ("weight_packed", "weight_scale", _ZEROS)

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
                overrides_format = "format" in group.values
                layout = (group if overrides_format else section).choice("format", _FORMATS)
                self._targets |= dict.fromkeys(group.names("targets"), _group(group.section("weights"), layout))
        self._ignored = section.names("ignore")
        self._patterns: dict[str, re.Pattern[str]] = {
            target: section.pattern(target[3:]) for target in (*self._targets, *self._ignored) if target[:3] == "re:"
        }

    def open(self, parts: Parts) -> AnyModule:
        group = self._group_of(parts.module)
        if not group and len(set(self._targets.values())) == 1:  # it may name a class that we can't tell
            group = next(iter(self._targets.values()))
        if not group:
            marker = next((marker for marker in self.markers if marker in parts), "weight")
            raise parts.error(marker, "is of a quantized module, which none of config.json's config_groups targets")
        if group.layout in _FP4_FORMATS:
            return _open_fp4(parts, group)
        codes = "weight_packed" if group.layout == "pack-quantized" else "weight"
        return apply_act_order(_open(parts, group, codes), parts, "weight_g_idx", codes, group.grid.is_reordered)

    def _expected_grid(self, module: str) -> Grid | None:
        group = None if any(self._matches(module, target) for target in self._ignored) else self._group_of(module)
        return group.grid if group else None

    def _group_of(self, module: str) -> _Group | None:
        """The config group that targets a module. A name wins over a pattern, and a pattern over a class."""
        matching = [target for target in self._targets if self._matches(module, target)]
        matching.sort(key=lambda target: (target != module, target not in self._patterns, target))
        return self._targets[matching[0]] if matching else None

    def _matches(self, module: str, target: str) -> bool:
        if target in self._patterns:
            return bool(self._patterns[target].match(module))
        return target in (module, "Embedding" if is_embedding(module) else "Linear")


def _group(weights: Section, layout: str) -> _Group:
    is_fp4 = layout in _FP4_FORMATS
    types = ("int",) if layout == "pack-quantized" else ("float",) if "fp" in layout else ("int", "float")
    is_float = weights.choice("type", types, "int") == "float"
    bits = weights.choice("num_bits", (4,) if is_fp4 else (8,) if is_float else range(1, 9), 8)
    weights.refuse("dynamic", "Weights must have stored scales.")
    has_zeros = not weights.flag("symmetric", True)
    if is_float and has_zeros:
        raise weights.unsupported("symmetric", "Float weights must be symmetric.")
    implied = "group" if weights.group("group_size") else "channel" if "group_size" in weights.values else "tensor"
    strategies = ("group", "tensor_group") if is_fp4 else ("tensor", "channel", "group", "block")
    strategy = weights.choice("strategy", strategies, implied)
    height, width = (None if strategy == "tensor" else 1), None
    if strategy == "block":
        height, width = weights.block("block_structure")
    elif strategy in ("group", "tensor_group") and not (width := weights.group("group_size")):
        raise weights.invalid("group_size", f"positive, since the strategy is {strategy}")
    is_reordered = weights.values.get("actorder") in (True, "group", "dynamic")
    grid = Grid("fp8", width) if is_float else Grid.of_integers(bits, width, has_zeros, is_reordered)
    return _Group(grid, height, layout)


def _open(parts: Parts, group: _Group, codes: str) -> QuantizedModule:
    is_packed, bits = codes == "weight_packed", group.grid.bits
    columns, depth = parts.matrix(codes, "I32" if is_packed else "F8_E4M3" if group.grid.kind == "fp8" else "I8")
    if is_packed:
        parts.expect("weight_shape", ["I64", "I32"], (2,))
        depth = int(parts.read_exemplar("weight_shape", codes)[1])
        parts.expect(codes, ["I32"], (columns, word_count(depth, bits)))
    scheme, height = group.grid.scheme(depth), group.height or columns
    cells = -(-columns // height), scheme.groups(depth)
    shapes = SCALAR_SHAPES if cells == (1, 1) else (cells, cells[:1]) if cells[1] == 1 else (cells,)
    parts.expect("weight_scale", _scale_dtypes(group), *shapes)
    if stores_zeros := scheme.has_zeros or _ZEROS in parts:
        if is_packed and group.height == 1 and parts.dtype(_ZEROS) == "I32":
            parts.expect(_ZEROS, ["I32"], (word_count(columns, bits), cells[1]))
        else:
            parts.expect(_ZEROS, ["F8_E4M3", *SCALE_DTYPES, "I8"] if scheme.kind == "fp8" else ["I8"], *shapes)

    def read() -> Quantized[Tensor]:
        scales, zeros = repeat_rows(_scales(parts).reshape(cells), height, columns), None
        if stores_zeros:
            stored_zeros = _zeros(parts, scheme, bits, columns).reshape(cells)
            zeros = parts.checked_zeros(_ZEROS, repeat_rows(stored_zeros, height, columns), scheme)
        if not is_packed:
            unpacked = parts.read_fp8(codes) if scheme.kind == "fp8" else _unsigned(parts, codes, scheme, bits)
            return from_codes(scheme, unpacked, scales, zeros)
        if (stated := parts.read("weight_shape").tolist()) != [columns, depth]:
            raise parts.error("weight_shape", f"is {stated}, but must be {[columns, depth]}")
        return from_words(scheme, depth, parts.read(codes), bits, scales, zeros)

    return QuantizedModule(scheme, columns, depth, read)


def _open_fp4(parts: Parts, group: _Group) -> QuantizedModule:
    """Every fp4 number is an fp8 number too, so NVFP4 and MXFP4 are held exactly in fp8's codes."""
    columns, width = parts.matrix("weight_packed", "U8")
    depth = 2 * width
    scheme = group.grid.scheme(depth)
    parts.expect("weight_scale", _scale_dtypes(group), (columns, scheme.groups(depth)))
    if has_global_scale := group.layout.startswith("nv"):
        parts.expect(_GLOBAL_SCALE, SCALE_DTYPES, *SCALAR_SHAPES)

    def read() -> Quantized[Tensor]:
        scales = _scales(parts)
        if has_global_scale:
            if not (divisor := parts.read_scales(_GLOBAL_SCALE)):
                raise parts.error(_GLOBAL_SCALE, "is 0, but divides the other scales")
            scales = scales / divisor
        sizes = torch.tensor(_E2M1_SIZES, device=scales.device)
        table = torch.cat((sizes, -sizes)).to(torch.float8_e4m3fn).view(torch.uint8)
        return Quantized(scheme, depth, table[unpack(parts.read("weight_packed"), 4, depth).int()], scales)

    return QuantizedModule(scheme, columns, depth, read)


def _scale_dtypes(group: _Group) -> tuple[str, ...]:
    extra = {"nv": ("F8_E4M3",), "mx": ("U8",)}.get(group.layout[:2], ())
    return (*SCALE_DTYPES, *extra)


def _scales(parts: Parts) -> Tensor:
    """Read the scales as float32. The MX formats store one as its exponent plus 127, and 255 for NaN."""
    if parts.dtype("weight_scale") != "U8":
        return parts.read_scales("weight_scale")
    exponents = parts.read("weight_scale")
    if exponents.max() == 255:
        raise parts.error("weight_scale", "holds NaN or infinite scales")
    return exponents.view(torch.float8_e8m0fnu).float()


def _zeros(parts: Parts, scheme: Scheme, bits: int, columns: int) -> Tensor:
    if scheme.kind == "fp8":
        return parts.read(_ZEROS).float()
    if parts.dtype(_ZEROS) == "I32":
        return recentre(unpack(parts.read(_ZEROS).T, bits, columns).T, bits, scheme)
    return _unsigned(parts, _ZEROS, scheme, bits)


def _unsigned(parts: Parts, part: str, scheme: Scheme, bits: int) -> Tensor:
    signed, half = parts.read(part), 1 << (bits - 1)
    if bits < 8 and (signed.min() < -half or signed.max() >= half):
        raise parts.error(
            part, f"holds values outside {-half} to {half - 1}, but config.json says that they have {bits} bits"
        )
    return signed.view(torch.uint8) + scheme.middle
