"""Where the weights come from, and where the model runs."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, model_validator
from typing_extensions import Self

from .hardware import INSTANCES
from .validated import Validated, fold_case, require

FIRST_NEURON_CHIPS = ("inf2", "trn1")
LATER_NEURON_CHIPS = ("trn2", "trn3")
NEURON_CHIPS = (*FIRST_NEURON_CHIPS, *LATER_NEURON_CHIPS)


def target_name(value: Any) -> Any:
    if isinstance(value := fold_case(value), str) and value in INSTANCES:
        return INSTANCES[value].target
    return "trn1" if value == "trn1n" else value


Target = Annotated[Literal["cpu", "cuda", "inf2", "trn1", "trn2", "trn3"], BeforeValidator(target_name)]


class SourceSection(Validated):
    checkpoint_id: str | None = None
    """The checkpoint that the weights came from. Export records it."""
    checkpoint_revision: str | None = None
    """The checkpoint's Hub revision. Export records the commit that it read."""


class TargetSection(Validated):
    target: Target | None = None
    """The device. By default the best one present."""
    enforce_eager: bool = False
    """Use no compiler: run the portable ops on padded, static shapes."""
    neuron_route: Literal["xla", "native"] | None = None
    """Which Neuron SDK compiles the graphs. By default the one installed."""
    role: Literal["both", "prefill", "decode"] = "both"
    """The half of a split server that this model serves. prefill gives only a prompt's first token."""

    @property
    def _is_neuron(self) -> bool:
        return self.target in NEURON_CHIPS

    @model_validator(mode="after")
    def _check_route(self) -> Self:
        require(
            self.neuron_route is None or self.target not in ("cpu", "cuda"),
            f"neuron_route={self.neuron_route!r} needs a Neuron target, but target={self.target!r}. "
            "Use neuron_route=None or target='trn2'.",
        )
        require(
            self.neuron_route != "native" or self.target not in FIRST_NEURON_CHIPS,
            f"neuron_route='native' needs trn2 or trn3, but target={self.target!r}. Use neuron_route='xla'.",
        )
        return self
