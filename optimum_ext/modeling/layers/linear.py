"""Linear layers."""

from torch import Tensor

from ...ops import dispatch
from ...ops.graph import Weights
from ..weights import declare


def declare_linear(name: str, bias: bool, **axes: int) -> Weights:
    """The weights of one, with the output axis first: `declare_linear("up_proj", False, mlp=1536, hidden=576)`."""
    weights = {"weight": declare(f"{name}.weight", None, False, False, **axes)}
    if bias:
        output = next(iter(axes))
        weights["bias"] = declare(f"{name}.bias", None, False, False, **{output: axes[output]})
    return weights


def linear(weights: Weights, x: Tensor, columns: int) -> Tensor:
    """[tokens, depth] -> [tokens, columns]"""
    return dispatch.linear(x, weights["weight"], weights.get("bias"), columns)
