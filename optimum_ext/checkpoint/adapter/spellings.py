"""One name for each tensor of a mixture, which checkpoints and versions of transformers spell in several ways.

An adapter has the names of the model that it was trained on: transformers 5 stacks a layer's experts, and
transformers 4 mostly doesn't. Its base may be stored in either form.
"""

import re
from dataclasses import dataclass

from torch import Tensor

STACKS = ("gate_up_proj", "down_proj")  # in the order in which transformers declares them

_RENAMES = {
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.router(\.layer)?\.": ".gate.",
    r"\.gate\.moe_statics\.": ".moe_statics.",
    r"\.input_linear\.weight$": ".experts.gate_up_proj",
    r"\.output_linear\.weight$": ".experts.down_proj",
}
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(w[123]|gate_proj|up_proj|down_proj)\.weight")
_HALVES = {"w1": 0, "gate_proj": 0, "w3": 1, "up_proj": 1}


@dataclass(frozen=True)
class RankPlacement:
    """A whole tensor, or one expert's matrix in a stack."""

    tensor: str
    expert: int | None = None
    half: int | None = None  # of gate_up_proj's rows: 0 for the gate's, and 1 for the up projection's

    @property
    def is_stack(self) -> bool:
        return self.expert is None and self.tensor.endswith(tuple(f".experts.{stack}" for stack in STACKS))

    def rows(self, matrix: Tensor) -> Tensor:
        """This place's rows of its expert's matrix, as a view."""
        return matrix if self.half is None else matrix.chunk(2)[self.half]


def place_of(name: str) -> RankPlacement:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    if found := _EXPERT.fullmatch(name):
        half = _HALVES.get(found[3])
        return RankPlacement(f"{found[1]}.{STACKS[half is None]}", int(found[2]), half)
    return RankPlacement(name)
