"""What all formats share for reading one module: checking its tensors, unpacking its codes, and act-order."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ...errors import OptimumExtError, UnsupportedArchitectureError
from ...quantization.matrix import Quantized, codes_of, decode_mxfp4, from_codes
from ...quantization.scheme import Scheme
from ..tensors import Tensors

STACK = re.compile(r".+\.experts\.(gate_up|up|down)_proj")
SCALE_DTYPES = ("F32", "BF16", "F16", "F8_E8M0")
SCALAR_SHAPES = ((1,), (), (1, 1))  # the shapes that a whole tensor's scale comes in
USE_UNQUANTIZED = "Use the unquantized checkpoint, with quantization='int8', 'int4' or 'fp8'."


@dataclass(frozen=True)
class QuantizedModule:
    """A module whose headers have been checked, and whose codes fit one of our schemes."""

    scheme: Scheme
    columns: int
    depth: int
    read: Callable[[], Quantized[Tensor]]
    transposed: bool = False  # transformers holds its float matrix as [depth, columns]
    stack: tuple[int, ...] = ()  # the number of experts, if the module is a stack of them


@dataclass(frozen=True)
class FloatModule:
    """A module whose values none of our schemes can hold, and which is therefore read as float32."""

    reason: str  # what it has that our schemes lack, for the warning
    columns: int
    depth: int
    read: Callable[[], Tensor]
    transposed: bool = False
    stack: tuple[int, ...] = ()


AnyModule = QuantizedModule | FloatModule


def name_of(module: str, part: str) -> str:
    """The full name of a module's tensor. A stack of experts has no `.weight`: its scales are `down_proj_scale`."""
    return module + part.removeprefix("weight") if STACK.fullmatch(module) else f"{module}.{part}"


class Parts:
    """A module's tensors, by the last word of their names."""

    def __init__(self, files: Tensors, module: str, exemplars: dict[object, Tensor]) -> None:
        self.module, self._files, self._exemplars = module, files, exemplars
        self.claimed: set[str] = set()  # the full names of those that were checked

    def __contains__(self, part: str) -> bool:
        return self._name(part) in self._files.headers

    def beside(self, module: str) -> "Parts":
        """The tensors of another module with the same parent, which are claimed along with these."""
        other = Parts(self._files, f"{self.module.rpartition('.')[0]}.{module}", self._exemplars)
        other.claimed = self.claimed
        return other

    def dtype(self, part: str) -> str:
        if part not in self:
            raise self._files.error(
                f"{self._files.label} lacks {self._name(part)}, without which {self.module} can't be dequantized."
            )
        return self._files.headers[self._name(part)].dtype

    def shape(self, part: str, dtypes: Sequence[str]) -> tuple[int, ...]:
        if (dtype := self.dtype(part)) not in dtypes:
            raise self.error(part, f"is {dtype}, but config.json calls for {' or '.join(dtypes)}")
        self.claimed.add(self._name(part))
        return self._files.headers[self._name(part)].shape

    def matrix(self, part: str, dtype: str) -> tuple[int, int]:
        stack, rows, width = self.matrices(part, dtype)
        if stack:
            raise self.unsupported(part, "is a quantized stack of experts, which isn't supported in this format")
        return rows, width

    def matrices(self, part: str, dtype: str) -> tuple[tuple[int, ...], int, int]:
        """The shape of a matrix or a stack of them: the stack's size if there is one, the rows and their width."""
        if (found := self.dtype(part)).startswith("F8_") and found != dtype == "F8_E4M3":
            raise self.unsupported(part, f"is {found}, and the only 8-bit float that is supported is F8_E4M3")
        shape = self.shape(part, [dtype])
        if len(shape) not in (2, 3) or 0 in shape:
            raise self.error(part, f"has the shape {list(shape)}, but must be a matrix")
        return shape[:-2], shape[-2], shape[-1]

    def expect(self, part: str, dtypes: Sequence[str], *shapes: tuple[int, ...]) -> None:
        if (shape := self.shape(part, dtypes)) not in shapes:
            raise self.error(
                part, f"has the shape {list(shape)}, but config.json and the module's codes call for {list(shapes[0])}"
            )

    def read(self, part: str) -> Tensor:
        return self._files.read(self._name(part))

    def read_exemplar(self, part: str, codes: str) -> Tensor:
        """Read this part from one module for all layers and experts, since reading thousands would slow opening."""
        shapes = (self._files.headers[self._name(each)].shape for each in (part, codes))
        key = (re.sub(r"\.\d+\.", ".", self._name(part)), *shapes)
        if key not in self._exemplars:
            self._exemplars[key] = self.read(part).clone()
        return self._exemplars[key]

    def read_scales(self, part: str) -> Tensor:
        scales = self.read(part).float()
        if not scales.isfinite().all():
            raise self.error(part, "holds NaN or infinite scales")
        return scales

    def read_fp8(self, part: str) -> Tensor:
        codes = self.read(part).contiguous().view(torch.uint8)
        if codes.max() == 0xFF or codes.view(torch.int8).max() == 0x7F:
            raise self.error(part, "holds NaN")
        return codes

    def checked_zeros(self, part: str, zeros: Tensor, scheme: Scheme) -> Tensor | None:
        if not scheme.has_zeros and (zeros != scheme.middle).any():
            raise self.error(part, "holds zero points off the middle, but config.json says that they are symmetric")
        return zeros if scheme.has_zeros else None

    def error(self, part: str, fault: str) -> OptimumExtError:
        return self._files.error(f"{self._name(part)} of {self._files.label} {fault}.")

    def unsupported(self, part: str, fault: str) -> UnsupportedArchitectureError:
        return UnsupportedArchitectureError(f"{self._name(part)} of {self._files.label} {fault}. {USE_UNQUANTIZED}")

    def _name(self, part: str) -> str:
        return name_of(self.module, part)


def word_count(count: int, bits: int, word_bits: int = 32) -> int:
    return -(-count * bits // word_bits)


def as_bytes(packed: Tensor) -> Tensor:
    """View [rows, words] as uint8 [rows, bytes]."""
    # Through a flat view, since an axis of length 1 may have any stride.
    return packed.contiguous().as_strided((packed.numel(),), (1,)).view(torch.uint8).view(len(packed), -1)


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """Unpack [rows, words] to uint8 [rows, count], lowest bits first. A code may lie across two words."""
    stream = as_bytes(packed)
    if bits == 8:
        return stream[:, :count]
    period = math.lcm(bits, 8) // 8  # after this many bytes, a code starts at a byte's start again
    runs = functional.pad(stream, (0, -stream.shape[1] % period)).unflatten(1, (-1, period))
    codes = []
    for start in range(0, 8 * period, bits):
        byte, shift = divmod(start, 8)
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code |= runs[..., byte + 1] << (8 - shift)
        codes.append(code & ((1 << bits) - 1))
    return torch.stack(codes, -1).flatten(1)[:, :count]


def recentre(codes: Tensor, bits: int, scheme: Scheme) -> Tensor:
    """Move codes or zero points of this width so that their middle is the scheme's, which may be wider."""
    return codes + (scheme.middle - (1 << (bits - 1)))


def from_words(
    scheme: Scheme, depth: int, packed: Tensor, bits: int, scales: Tensor, zeros: Tensor | None
) -> Quantized[Tensor]:
    """Make a matrix from [columns, words] of codes of this width. `zeros` are recentred already."""
    if bits == scheme.bits:  # a little-endian word's bytes are in our order already
        return Quantized(scheme, depth, as_bytes(packed)[:, : scheme.code_bytes(depth)].contiguous(), scales, zeros)
    return from_codes(scheme, recentre(unpack(packed, bits, depth), bits, scheme), scales, zeros)


def repeat_rows(values: Tensor, height: int, columns: int) -> Tensor:
    """Expand scales or zero points that blocks of `height` columns share to [..., columns, groups]."""
    return values[..., torch.arange(columns, device=values.device) // height, :]


def to_floats(matrix: Quantized[Tensor]) -> Tensor:
    """Dequantize a matrix or a stack in place, so that the result is the only float copy."""
    scheme, scales = matrix.scheme, matrix.scales
    assert scales is not None
    values = code_values(matrix)
    whole = matrix.depth // scheme.group
    body, rest = values[..., : whole * scheme.group], values[..., whole * scheme.group :]
    for view, groups in (body.unflatten(-1, (whole, -1)), slice(whole)), (rest[..., None, :], slice(-1, None)):
        view -= scheme.middle if matrix.zeros is None else matrix.zeros[..., groups, None].float()
        view *= scales[..., groups, None]
    return values


def code_values(matrix: Quantized[Tensor]) -> Tensor:
    """The number that each code stands for before its zero point and scale are applied, in float32."""
    if matrix.scheme.kind == "mxfp4":
        return decode_mxfp4(codes_of(matrix).float())
    return (matrix.codes.view(torch.float8_e4m3fn) if matrix.scheme.kind == "fp8" else codes_of(matrix)).float()


def apply_act_order(module: QuantizedModule, parts: Parts, order: str, codes: str, is_declared: bool) -> AnyModule:
    """Keep the module in its codes if its groups are consecutive, as ours are, and otherwise dequantize it.

    Under act-order the inputs that share a scale aren't neighbours, and a tensor names each input's group.
    `order` and `codes` name two of its parts. `is_declared` is whether config.json says that it has act-order.
    """
    group, groups = module.scheme.group, module.scheme.groups(module.depth)
    if order not in parts and not (is_declared and groups > 1):
        return module
    parts.expect(order, ["I32", "I64"], (module.depth,))

    def is_consecutive(indices: Tensor) -> bool:
        is_unset = (indices == -1).all()  # as compressed-tensors makes it, before any order is chosen
        return bool(is_unset or (indices == torch.arange(len(indices), device=indices.device) // group).all())

    def read_codes() -> Quantized[Tensor]:
        if not is_consecutive(parts.read(order)):
            raise parts.error(
                order, "puts the inputs into groups out of order, but config.json sets neither desc_act nor actorder"
            )
        return module.read()

    def read_floats() -> Tensor:
        matrix, indices = module.read(), parts.read(order).long()
        assert matrix.scales is not None
        if is_consecutive(indices):
            indices = torch.arange(module.depth, device=indices.device) // group
        if indices.min() < 0 or indices.max() >= groups:
            raise parts.error(order, f"names groups outside 0 to {groups - 1}, which are those that have scales")
        values = code_values(matrix)
        values -= matrix.scheme.middle if matrix.zeros is None else matrix.zeros[:, indices]
        return values.mul_(matrix.scales[:, indices])

    if is_consecutive(parts.read_exemplar(order, codes)) and (not is_declared or is_consecutive(parts.read(order))):
        return QuantizedModule(module.scheme, module.columns, module.depth, read_codes, module.transposed)
    return FloatModule("act-order", module.columns, module.depth, read_floats, module.transposed)
