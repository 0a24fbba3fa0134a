"""From a checkpoint's config.json to its architecture."""

import importlib
import importlib.metadata
import pkgutil
from collections.abc import Callable
from typing import TypeVar

from ..errors import UnsupportedArchitectureError
from . import architectures
from .decoder import Decoder
from .hyperparameters import Hyperparameters

ENTRY_POINT_GROUP = "optimum_ext.architectures"

Build = Callable[[Hyperparameters], Decoder]
SomeBuild = TypeVar("SomeBuild", bound=Build)

_REGISTERED: dict[str, Build] = {}


def register_architecture(model_type: str) -> Callable[[SomeBuild], SomeBuild]:
    """Have the decorated `build(config) -> Decoder` serve checkpoints of this model_type, before any built-in one."""
    if not isinstance(model_type, str):
        raise TypeError('register_architecture takes a model_type, as in @register_architecture("olmo2").')

    def register(build: SomeBuild) -> SomeBuild:
        _REGISTERED[model_type] = build
        return build

    return register


def registered_in(model_type: str) -> str | None:
    """The module that another process must import to have the same architecture."""
    return getattr(_REGISTERED.get(model_type), "__module__", None)


def build_decoder(config: Hyperparameters) -> Decoder:
    build = _find(config)
    config.only(is_causal=True)
    if config.get("per_layer_config"):
        config.only(per_layer_config=None)
    decoder = build(config)
    if not isinstance(decoder, Decoder):
        raise UnsupportedArchitectureError(
            f"The architecture {config.get('model_type')!r} gave a {type(decoder).__name__}, not the result of `stack`."
        )
    return decoder


def _find(config: Hyperparameters) -> Build:
    """Find the config's `build`. An entry point is named for its model_type, so only the needed package is imported."""
    built_in = [module.name for module in pkgutil.iter_modules(architectures.__path__)]
    offered = {point.name: point for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)}
    try:
        model_type = config.choice("model_type", sorted({*built_in, *offered, *_REGISTERED}))
    except UnsupportedArchitectureError as cause:
        raise UnsupportedArchitectureError(f"{cause} If another package adds it, install that here.") from None
    if model_type in _REGISTERED:
        return _REGISTERED[model_type]
    if model_type not in offered:
        return importlib.import_module(f"{architectures.__name__}.{model_type}").build
    subject = f"The entry point {offered[model_type].value!r} for {model_type!r}"
    try:
        loaded = offered[model_type].load()
    except Exception as cause:  # another package's code
        raise UnsupportedArchitectureError(f"{subject} can't be loaded: {cause!r}.") from cause
    if not callable(build := _REGISTERED.get(model_type, loaded)):
        raise UnsupportedArchitectureError(f"{subject} is no function, and doesn't register one for it.")
    return build
