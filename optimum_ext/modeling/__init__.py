"""Architectures, each written once as a pure function over the ops.

The names here are what an architecture in another package is built from. The modules under them are private.
"""

from .decoder import Decoder, stack
from .hyperparameters import Hyperparameters
from .layers.experts import GroupedRouter, Router
from .layers.latent_attention import LatentAttention
from .layers.mlp import MLP
from .layers.norm import LayerNorm, Norm, PlainRMSNorm, RMSNorm
from .layers.recurrent import GatedDeltaNet, Mamba2, ShortConvolution
from .layout import Layout
from .rope_scaling import read_rope
from .standard import (
    by_layer_type,
    read_attention,
    read_blocks,
    read_grouped_router,
    read_head_size,
    read_mamba2,
    read_mixture,
    read_mlp,
    read_norm,
    read_routing,
)

__all__ = [
    "MLP",
    "Decoder",
    "GatedDeltaNet",
    "GroupedRouter",
    "Hyperparameters",
    "LatentAttention",
    "LayerNorm",
    "Layout",
    "Mamba2",
    "Norm",
    "PlainRMSNorm",
    "RMSNorm",
    "Router",
    "ShortConvolution",
    "by_layer_type",
    "read_attention",
    "read_blocks",
    "read_grouped_router",
    "read_head_size",
    "read_mamba2",
    "read_mixture",
    "read_mlp",
    "read_norm",
    "read_rope",
    "read_routing",
    "stack",
]
