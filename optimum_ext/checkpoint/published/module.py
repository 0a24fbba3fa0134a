"""The tensors of one quantized module, and the checks that all formats share."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...errors import OptimumExtError, UnsupportedArchitectureError
from ...quantization.matrix import Quantized
from ...quantization.scheme import Scheme
from ..tensors import Tensors

STACK = re.compile(r".+\.experts\.(gate_up|down)_proj")
SCALE_DTYPES = ("F32", "BF16", "F16", "F8_E8M0")
_PICKLED_DTYPES = {
    "torch.int8": "I8",
    "torch.uint8": "U8",
    "torch.int16": "I16",
    "torch.int32": "I32",
    "torch.int64": "I64",
    "torch.float8_e4m3fn": "F8_E4M3",
    "torch.float8_e4m3fnuz": "F8_E4M3FNUZ",
    "torch.float8_e5m2": "F8_E5M2",
    "torch.float8_e5m2fnuz": "F8_E5M2FNUZ",
    "torch.float8_e8m0fnu": "F8_E8M0",
}


@dataclass(frozen=True)
class Module:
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


def name_of(module: str, part: str) -> str:
    """The full name of a module's tensor. A stack of experts has no `.weight`: its scales are `down_proj_scale`."""
    return module + part.removeprefix("weight") if STACK.fullmatch(module) else f"{module}.{part}"


def dtype_of(files: Tensors, name: str) -> str:
    dtype = files.headers[name].dtype
    return _PICKLED_DTYPES.get(dtype, dtype)


class Parts:
    """A module's tensors, by the last word of their names."""

    def __init__(self, files: Tensors, module: str, samples: dict[object, Tensor]) -> None:
        self.module, self._files, self._samples = module, files, samples
        self.claimed: set[str] = set()  # the full names of those that were checked

    def __contains__(self, part: str) -> bool:
        return self._name(part) in self._files.headers

    def beside(self, module: str) -> "Parts":
        """The tensors of another module with the same parent, which are claimed along with these."""
        other = Parts(self._files, f"{self.module.rpartition('.')[0]}.{module}", self._samples)
        other.claimed = self.claimed
        return other

    def dtype(self, part: str) -> str:
        if part not in self:
            raise self._files.error(
                f"{self._files.label} lacks {self._name(part)}, without which {self.module} can't be dequantized."
            )
        return dtype_of(self._files, self._name(part))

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

    def sample(self, part: str, codes: str) -> Tensor:
        """This part of the first such module in any layer or expert, since reading thousands would slow opening."""
        shapes = (self._files.headers[self._name(each)].shape for each in (part, codes))
        key = (re.sub(r"\.\d+\.", ".", self._name(part)), *shapes)
        if key not in self._samples:
            self._samples[key] = self.read(part).clone()
        return self._samples[key]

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

    def keep_zeros(self, part: str, zeros: Tensor, scheme: Scheme) -> Tensor | None:
        if not scheme.has_zeros and (zeros != scheme.middle).any():
            raise self.error(part, "holds zero points off the middle, but config.json says that they are symmetric")
        return zeros if scheme.has_zeros else None

    def error(self, part: str, fault: str) -> OptimumExtError:
        return self._files.error(f"{self._name(part)} of {self._files.label} {fault}.")

    def unsupported(self, part: str, fault: str) -> UnsupportedArchitectureError:
        return UnsupportedArchitectureError(
            f"{self._name(part)} of {self._files.label} {fault}. "
            "Use the unquantized checkpoint, with quantization='int8', 'int4' or 'fp8'."
        )

    def _name(self, part: str) -> str:
        return name_of(self.module, part)
