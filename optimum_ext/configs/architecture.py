"""Settings that depend on what kind of model is exported."""

from typing import Annotated

from pydantic import Field, model_validator
from typing_extensions import Self

from .batching import BatchingSection
from .validated import Number, Validated, require


class ExpertsSection(BatchingSection):
    capacity_factor: Annotated[Number, Field(gt=0)] | None = None
    """Caps the prompt tokens that one expert takes. By default none is dropped."""
    glu_mlp: bool = True
    """Whether the MLPs are gated. It must agree with the checkpoint."""

    @model_validator(mode="after")
    def _check_capacity(self) -> Self:
        require(
            self.capacity_factor is None or not self.is_prefix_caching,
            f"capacity_factor={self.capacity_factor} makes a token's result depend on how its prompt was cut, which "
            "is_prefix_caching=True changes. Use capacity_factor=None or is_prefix_caching=False.",
        )
        return self


class ModelSection(Validated):
    qk_layernorm: bool = False
    """Whether queries and keys are normalised. The checkpoint decides."""
    fused_qkv: bool = False
    """Accepted for optimum-neuron's sake: QKV is always fused."""
