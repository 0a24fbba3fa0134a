"""The table of targets, and the settings that choose one. Neuron's figures are those that AWS publishes."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator
from typing_extensions import Self

from .validated import Integer, Positive, Validated, fold_case, require

# The CPU instruction sets that have kernels, best first.
InstructionSet = Literal[
    "amx", "avx512_bf16", "avx512_vnni", "avx512", "avx2_vnni", "avx2", "neon_i8mm", "neon_dotprod", "generic"
]

MIB, GIB = 1 << 20, 1 << 30


@dataclass(frozen=True)
class Chip:
    cores: int  # physical ones. A rank takes `logical_nc_config` of them
    memory: int  # bytes
    bandwidth: float  # bytes a second
    flops: float  # dense, in 16 bits
    core_memory: int  # bytes of a physical core's own, its SBUF
    tp_degrees: tuple[int, ...]  # that AWS's model code runs at


_POWERS_OF_TWO = tuple(2**power for power in range(8))

CHIPS = {
    "inf2": Chip(2, 32 * GIB, 820 * GIB, 190e12, 24 * MIB, (1, 2, 4, 8, 12, 24)),
    "trn1": Chip(2, 32 * GIB, 820 * GIB, 190e12, 24 * MIB, (1, 2, 8, 16, 32)),
    "trn2": Chip(8, 96 * GIB, 2.9e12, 667e12, 28 * MIB, _POWERS_OF_TWO),
    "trn3": Chip(8, 144 * GIB, 4.9e12, 671e12, 32 * MIB, _POWERS_OF_TWO),
}
FIRST_NEURON_CHIPS, LATER_NEURON_CHIPS = ("inf2", "trn1"), ("trn2", "trn3")
NEURON_CHIPS = tuple(CHIPS)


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
        Instance("trn3.3xlarge", "trn3", 1),
        Instance("trn3.48xlarge", "trn3", 16),
    )
}


def target_name(value: Any) -> Any:
    """The target that an instance's name, or another spelling of a target, stands for."""
    if isinstance(value := fold_case(value), str) and value in INSTANCES:
        return INSTANCES[value].target
    return "trn1" if value == "trn1n" else value


Target = Annotated[Literal["cpu", "cuda", "inf2", "trn1", "trn2", "trn3"], BeforeValidator(target_name)]


class TargetSection(Validated):
    checkpoint_id: str | None = None
    """The checkpoint that the weights came from. Export records it."""
    checkpoint_revision: str | None = None
    """The checkpoint's Hub revision. Export records the commit that it read."""
    target: Target | None = None
    """The device. By default the best one present."""
    enforce_eager: bool = False
    """Use no compiler: run the portable ops on padded, static shapes."""
    neuron_route: Literal["xla", "native"] | None = None
    """Which Neuron SDK compiles the graphs. By default the one installed."""
    role: Literal["both", "prefill", "decode"] = "both"
    """The half of a split server that this model serves. prefill gives only a prompt's first token."""

    @model_validator(mode="after")
    def _check_route(self) -> Self:
        require(
            self.neuron_route is None or self.target in (None, *NEURON_CHIPS),
            f"neuron_route={self.neuron_route!r} needs a Neuron target, but target={self.target!r}. "
            "Use neuron_route=None or target='trn2'.",
        )
        require(
            self.neuron_route != "native" or self.target not in FIRST_NEURON_CHIPS,
            f"neuron_route='native' needs trn2 or trn3, but target={self.target!r}. Use neuron_route='xla'.",
        )
        return self


class CompilerSection(TargetSection):
    attn_kernel_enabled: bool | None = None
    """Use the Neuron SDK's attention kernels. By default, if they pass a trial. Other targets use their own."""
    qkv_kernel_enabled: bool | None = None
    """Use the Neuron SDK's kernel for the QKV projection. By default, if it passes a trial."""
    mlp_kernel_enabled: bool | None = None
    """Use the Neuron SDK's kernels for MLPs and experts. By default, if they pass a trial."""
    mlp_kernel_fuse_residual_add: bool | None = None
    """Have the MLP kernel do the residual add and the norm before it. By default, if that passes a trial."""
    logical_nc_config: Annotated[Integer, Field(ge=1, le=2)] = Field(
        default_factory=lambda given: 2 if given["target"] in LATER_NEURON_CHIPS else 1
    )
    """Physical Neuron cores in a logical one. By default 2 on trn2 and trn3, else 1."""
    cc_pipeline_tiling_factor: Positive = 2
    """How finely the Neuron compiler tiles collectives to overlap them with compute."""
    optlevel: Annotated[Integer, Field(ge=1, le=3)] | None = None
    """The Neuron compiler's -O. By default 1 for prompts and 2 for token generation."""

    @model_validator(mode="after")
    def _check_chip(self) -> Self:
        if self.target in FIRST_NEURON_CHIPS:
            for name, works in (
                ("qkv_kernel_enabled", False),
                ("mlp_kernel_enabled", False),
                ("mlp_kernel_fuse_residual_add", False),
                ("logical_nc_config", 1),
            ):
                require(
                    getattr(self, name) in (works, None),
                    f"{name}={getattr(self, name)} needs trn2 or trn3, but target={self.target!r}. Use {name}={works}.",
                )
        return self
