"""The format of a quantized matrix."""

from dataclasses import dataclass, replace

from ..configs.precision import Quantization

# The integer kernels are fastest on multiples of 64, and larger groups miss the bounds on KL. 0 is a whole row.
_DEFAULT_GROUPS = {"int8": 64, "int4": 64, "fp8": 0, "mxfp4": 32}


@dataclass(frozen=True)
class Scheme:
    """A weight is (code - zero) * scale. For fp8 and mxfp4 it is its code's value * scale.

    An fp8 code is an e4m3. An mxfp4 code is an e2m1 whose value is doubled, which makes it a whole number.
    """

    kind: Quantization
    group: int  # consecutive weights of a row that share a scale and a zero. The last group may be shorter
    has_zeros: bool = False  # otherwise every zero is `middle`
    wide_scales: bool = False  # float32, which holds any published scale exactly, and not bfloat16

    @classmethod
    def ours(cls, kind: Quantization, group: int | None, depth: int) -> "Scheme":
        """The scheme that an export quantizes a matrix with, given the length of its rows."""
        return cls(kind, group or _DEFAULT_GROUPS[kind] or depth, has_zeros=kind == "int4").within(depth)

    def __str__(self) -> str:
        zeros = " with zero points" if self.has_zeros else ""
        return f"{self.kind} in groups of {self.group}{zeros}"

    def within(self, depth: int) -> "Scheme":
        return replace(self, group=min(self.group, depth))

    @property
    def bits(self) -> int:
        return 4 if self.kind in ("int4", "mxfp4") else 8

    @property
    def middle(self) -> int:
        return 0 if self.kind in ("fp8", "mxfp4") else 1 << (self.bits - 1)

    def groups(self, depth: int) -> int:
        return -(-depth // self.group)

    def code_bytes(self, depth: int) -> int:
        """The bytes that one row's codes take."""
        return -(-depth * self.bits // 8)

    @property
    def group_bytes(self) -> int:
        """The bytes that one group's scale and zero point take."""
        return (4 if self.wide_scales else 2) + self.has_zeros

    def row_bytes(self, depth: int) -> int:
        return self.code_bytes(depth) + self.groups(depth) * self.group_bytes
