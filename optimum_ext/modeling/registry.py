"""From a checkpoint's config.json to its architecture."""

import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from ..errors import UnsupportedArchitectureError
from . import architectures
from .decoder import Decoder
from .hyperparameters import Hyperparameters


def build_decoder(values: Mapping[str, Any]) -> Decoder:
    config = Hyperparameters(values)
    model_type = config.choice("model_type", [module.name for module in pkgutil.iter_modules(architectures.__path__)])
    if "quantization_config" in config:
        raise UnsupportedArchitectureError(
            "config.json has a quantization_config, and quantized checkpoints aren't supported. "
            "Use the checkpoint that it was made from."
        )
    if not config.switch("is_causal", True):
        raise UnsupportedArchitectureError("config.json has is_causal=False, but only causal attention is supported.")
    return importlib.import_module(f"{architectures.__name__}.{model_type}").build(config)
