"""AWQ, in AutoAWQ's GEMM, GEMV and fast GEMV layouts."""

import torch
from torch import Tensor

from ...quantization.matrix import Quantized
from ...quantization.scheme import Scheme
from .config import Grid, QuantizationConfig, Section, is_projection
from .module import SCALE_DTYPES, AnyModule, FloatModule, Parts, QuantizedModule, from_words, to_floats, unpack

_LAYOUTS = ("gemm", "gemv", "gemv_fast")
_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # where a word has each of its eight outputs


class Awq(QuantizationConfig):
    markers = ("qweight", "qzeros", "scales")

    def __init__(self, section: Section) -> None:
        named = {section.choice(key, _LAYOUTS, "gemm") for key in ("version", "format", "checkpoint_format")}
        self._layout = max(named, key=_LAYOUTS.index)
        if section.values.get("backend") == "llm-awq":
            raise section.unsupported("backend", "Only AutoAWQ's layouts are read.")
        section.choice("bits", (4,), 4)
        self._grid = Grid.of_integers(4, section.group("group_size", 128), section.flag("zero_point", True))
        self._skipped = section.names("modules_to_not_convert")

    def module_of(self, name: str) -> str | None:
        if name.endswith(".act.scales"):
            return name.removesuffix("act.scales") + "down_proj"
        return super().module_of(name)

    def open(self, parts: Parts) -> AnyModule:
        open_layout = {"gemm": _open_gemm, "gemv": _open_gemv, "gemv_fast": _open_gemv_fast}[self._layout]
        module, activation = open_layout(parts, self._grid), parts.beside("act")
        if parts.module.endswith(".down_proj") and "scales" in activation:
            return _after_scaled_activation(module, activation)
        return module

    def _expected_grid(self, module: str) -> Grid | None:
        is_chosen = is_projection(module) and not any(name in module for name in self._skipped)
        return self._grid if is_chosen and self._layout != "gemv_fast" else None


def _open_gemm(parts: Parts, grid: Grid) -> AnyModule:
    """qweight is [inputs, words of outputs], scales [groups, outputs], and qzeros [groups, words of outputs]."""
    depth, width = parts.matrix("qweight", "I32")
    scheme, columns = grid.scheme(depth), 8 * width
    parts.expect("scales", SCALE_DTYPES, (scheme.groups(depth), columns))
    if stores_zeros := scheme.has_zeros or "qzeros" in parts:
        parts.expect("qzeros", ["I32"], (scheme.groups(depth), width))

    def read() -> Quantized[Tensor]:
        zeros = parts.checked_zeros("qzeros", _zeros(parts.read("qzeros")), scheme) if stores_zeros else None
        return Quantized(scheme, depth, _codes(parts.read("qweight")), parts.read_scales("scales").T, zeros)

    return QuantizedModule(scheme, columns, depth, read)


def _open_gemv(parts: Parts, grid: Grid) -> AnyModule:
    """qweight is [outputs, words of inputs], scales [outputs, padded groups], and qzeros [outputs, words of those]."""
    columns, width = parts.matrix("qweight", "I32")
    depth = 8 * width
    scheme = grid.scheme(depth)
    groups, padded = scheme.groups(depth), _padded_groups(scheme, depth)
    parts.expect("scales", SCALE_DTYPES, (columns, padded))
    parts.expect("qzeros", ["I32"], (columns, padded // 8))

    def read() -> Quantized[Tensor]:
        zeros = parts.checked_zeros("qzeros", unpack(parts.read("qzeros"), 4, groups), scheme)
        return from_words(scheme, depth, parts.read("qweight"), 4, parts.read_scales("scales")[:, :groups], zeros)

    return QuantizedModule(scheme, columns, depth, read)


def _open_gemv_fast(parts: Parts, grid: Grid) -> AnyModule:
    """qweight is int16 [outputs / 4, inputs]. A weight is code * scale + qzero, each [padded groups, outputs]."""
    height, depth = parts.matrix("qweight", "I16")
    columns, scheme = 4 * height, grid.scheme(depth)
    if depth % 64:
        raise parts.error("qweight", f"has {depth} inputs, but its layout needs a multiple of 64")
    for part in ("scales", "qzeros"):
        parts.expect(part, SCALE_DTYPES, (_padded_groups(scheme, depth), columns))

    def read() -> Tensor:
        # Four outputs take turns with 64 inputs each. Within 32 inputs, even ones come first in each run of 8 codes.
        tiles = unpack(parts.read("qweight"), 4, 4 * depth).reshape(height, depth // 64, 4, 2, 4, 2, 4)
        codes = tiles.permute(0, 2, 1, 3, 6, 4, 5).reshape(columns, depth)
        groups = torch.arange(depth, device=codes.device) // scheme.group
        return (codes * parts.read_scales("scales").T[:, groups]).add_(parts.read_scales("qzeros").T[:, groups])

    return FloatModule("AWQ's gemv_fast layout", columns, depth, read)


def _padded_groups(scheme: Scheme, depth: int) -> int:
    """The GEMV layouts pad a row's groups to a multiple of 8, and to cover a multiple of 1,024 inputs."""
    multiple = 8 * max(1, 128 // scheme.group)
    return -(-scheme.groups(depth) // multiple) * multiple


def _after_scaled_activation(module: AnyModule, activation: Parts) -> FloatModule:
    """In MPT, AWQ divides the activation function's output by scales, which is dividing the next matrix's inputs."""
    activation.expect("scales", SCALE_DTYPES, (module.depth,))

    def read() -> Tensor:
        values = to_floats(module.read()) if isinstance(module, QuantizedModule) else module.read()
        return values.div_(activation.read_scales("scales"))

    return FloatModule("AWQ's scaled activation function", module.columns, module.depth, read)


def _zeros(packed: Tensor) -> Tensor:
    return torch.stack([(packed.T >> shift & 15).to(torch.uint8) for shift in _SHIFTS], 1).flatten(0, 1)


def _codes(packed: Tensor) -> Tensor:
    """Repack GEMM's [inputs, words of outputs] as our 4-bit codes, without ever holding a byte for each."""
    if len(packed) % 2:
        packed = torch.nn.functional.pad(packed, (0, 0, 0, 1))
    even, odd = packed[0::2].T.contiguous(), packed[1::2].T.contiguous()
    codes = even.new_empty((len(even), 8, even.shape[1]), dtype=torch.uint8)
    for output, shift in enumerate(_SHIFTS):
        codes[:, output] = (even >> shift).to(torch.uint8) & 15 | (odd >> shift).to(torch.uint8) << 4
    return codes.flatten(0, 1)
