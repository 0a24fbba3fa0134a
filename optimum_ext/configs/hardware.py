"""Neuron chips and instances, from AWS's published figures. Nothing here was measured by this project."""

from dataclasses import dataclass
from typing import Literal

# Of CPUs, best first.
InstructionSet = Literal["amx", "avx512_bf16", "avx512_vnni", "avx512", "avx2_vnni", "avx2", "generic"]

GIB = 1 << 30


@dataclass(frozen=True)
class Chip:
    cores: int  # physical ones. A rank takes `logical_nc_config` of them
    memory: int  # bytes
    bandwidth: float  # bytes a second
    flops: float  # dense, in 16 bits
    tp_degrees: tuple[int, ...]  # that AWS's own model code runs at


_POWERS_OF_TWO = tuple(2**power for power in range(8))

CHIPS = {
    "inf2": Chip(2, 32 * GIB, 820 * GIB, 190e12, (1, 2, 4, 8, 24)),
    "trn1": Chip(2, 32 * GIB, 820 * GIB, 190e12, (1, 2, 8, 16, 32)),
    "trn2": Chip(8, 96 * GIB, 2.9e12, 667e12, _POWERS_OF_TWO),
    "trn3": Chip(8, 144 * GIB, 4.9e12, 671e12, _POWERS_OF_TWO),
}


@dataclass(frozen=True)
class Instance:
    name: str
    target: str
    chips: int
    host_memory: int | None = None  # bytes, where it is no more than the chips have


INSTANCES = {
    instance.name: instance
    for instance in (
        Instance("inf2.xlarge", "inf2", 1, 16 * GIB),
        Instance("inf2.8xlarge", "inf2", 1),
        Instance("inf2.24xlarge", "inf2", 6),
        Instance("inf2.48xlarge", "inf2", 12),
        Instance("trn1.2xlarge", "trn1", 1, 32 * GIB),
        Instance("trn1.32xlarge", "trn1", 16),
        Instance("trn1n.32xlarge", "trn1", 16),
        Instance("trn2.3xlarge", "trn2", 1),
        Instance("trn2.48xlarge", "trn2", 16),
        # AWS's documents give Trainium3's servers no instance names.
        Instance("trn3.4-chip", "trn3", 4),
        Instance("trn3.16-chip", "trn3", 16),
    )
}
