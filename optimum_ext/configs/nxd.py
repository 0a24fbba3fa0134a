"""The Neuron compiler's options."""

from typing import Annotated

from pydantic import Field, model_validator
from typing_extensions import Self

from .neuron_config import NeuronConfig, register_neuron_config
from .target import FIRST_NEURON_CHIPS, LATER_NEURON_CHIPS
from .validated import Integer, Positive, require

# What means something only to the Neuron compiler.
NEURON_ONLY = ("neuron_route", "logical_nc_config", "cc_pipeline_tiling_factor", "optlevel")


@register_neuron_config
class NxDNeuronConfig(NeuronConfig):
    """A NeuronConfig with the options of the Neuron compiler."""

    attn_kernel_enabled: bool = False
    """Use the Neuron SDK's attention kernel. Other targets always use their own."""
    qkv_kernel_enabled: bool = False
    """Accepted for optimum-neuron's sake. Export for Neuron refuses it, and other targets use their own kernels."""
    mlp_kernel_enabled: bool = False
    """Accepted for optimum-neuron's sake. Export for Neuron refuses it, and other targets use their own kernels."""
    mlp_kernel_fuse_residual_add: bool = False
    """Accepted for optimum-neuron's sake. Export for Neuron refuses it, and other targets use their own kernels."""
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
                    getattr(self, name) == works,
                    f"{name}={getattr(self, name)} needs trn2 or trn3, but target={self.target!r}. Use {name}={works}.",
                )
        return self
