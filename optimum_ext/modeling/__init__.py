"""Architectures, each written once as a pure function over the ops.

The names here are what an architecture in another package is built from. The modules under them are private.
"""

from .decoder import Decoder, stack
from .hyperparameters import Hyperparameters
from .layers.experts import Router
from .layers.norm import LayerNorm, Norm, RMSNorm
from .layout import Layout
from .standard import read_attention, read_blocks, read_head_size, read_mixture, read_mlp, read_norm, read_routing

__all__ = [
    "Decoder",
    "Hyperparameters",
    "LayerNorm",
    "Layout",
    "Norm",
    "RMSNorm",
    "Router",
    "read_attention",
    "read_blocks",
    "read_head_size",
    "read_mixture",
    "read_mlp",
    "read_norm",
    "read_routing",
    "stack",
]
