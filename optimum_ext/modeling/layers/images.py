"""The graphs through which a tower's features enter the language model."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...ops.graph import Operand, Weights
from .step import PER_TOKEN, Inputs, StepInputs


def image_inputs(hidden: int) -> Inputs:
    return {"is_image": PER_TOKEN, "image_features": Operand(("tokens", hidden), torch.float32)}


@dataclass(frozen=True)
class InsertImages:
    """Put the features in place of the image tokens' hidden states, or with `adds` add them to those."""

    hidden: int
    adds: bool

    def inputs(self, dtype: torch.dtype) -> Inputs:
        return {"hidden": Operand(("tokens", self.hidden), torch.float32), **image_inputs(self.hidden)}

    def __call__(self, weights: Weights, step: StepInputs) -> Tensor:
        """[tokens, hidden] -> [tokens, hidden]"""
        features = step.hidden + step.image_features if self.adds else step.image_features
        return torch.where(step.is_image[:, None] > 0, features, step.hidden)
