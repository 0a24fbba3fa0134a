"""From a checkpoint's config.json to its architecture."""

import importlib
import importlib.metadata
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from ..checkpoint.names import TOWERS
from ..configs.tasks import GENERATING_TASKS, IMAGE_TEXT_TO_TEXT
from ..errors import UnsupportedArchitectureError
from . import architectures
from .decoder import Decoder
from .hyperparameters import Hyperparameters
from .missing import missing_family
from .multimodal import language_config
from .tasks import with_task
from .vision import with_vision

ENTRY_POINT_GROUP = "optimum_ext.architectures"

Build = Callable[[Hyperparameters], Decoder]
SomeBuild = TypeVar("SomeBuild", bound=Build)

_SAME_AS = {
    "kimi_k2": "deepseek_v3",
    "qwen2_5_vl_text": "qwen2_vl_text",
    "xlm-roberta": "roberta",
    "camembert": "roberta",
}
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


def build_decoder(config: Hyperparameters, task: str | None = None) -> Decoder:
    """The model that a config.json describes, for a task or else for its family's own."""
    built_in = [module.name for module in pkgutil.iter_modules(architectures.__path__)]
    offered = {point.name: point for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)}
    families = sorted({*built_in, *_SAME_AS, *offered, *_REGISTERED})
    whole, config = config, language_config(config, families)
    if "model_type" in config and config.get("model_type") not in families:
        raise missing_family(config, whole.get("model_type"), families)
    model_type = config.choice("model_type", families)
    build = _find(model_type, offered)
    config.only(is_causal=True)
    decoder = build(config)
    if not isinstance(decoder, Decoder):
        raise UnsupportedArchitectureError(
            f"The architecture {model_type!r} gave a {type(decoder).__name__}, not the result of `stack`."
        )
    if "per_layer_config" not in config.keys_read and config.get("per_layer_config"):
        config.only(per_layer_config=None)
    decoder = decoder if config is whole else replace(decoder, unused=(*decoder.unused, *TOWERS))
    if (task := task or decoder.task) not in GENERATING_TASKS or decoder.is_bidirectional:
        return with_task(decoder, task, whole)
    return with_vision(decoder, whole, config) if task == IMAGE_TEXT_TO_TEXT else decoder


def _find(model_type: str, offered: Mapping[str, importlib.metadata.EntryPoint]) -> Build:
    """Find a family's `build`. An entry point is named for its model_type, so only the needed package is imported."""
    if model_type in _REGISTERED:
        return _REGISTERED[model_type]
    if model_type not in offered:
        return importlib.import_module(f"{architectures.__name__}.{_SAME_AS.get(model_type, model_type)}").build
    subject = f"The entry point {offered[model_type].value!r} for {model_type!r}"
    try:
        loaded = offered[model_type].load()
    except Exception as cause:  # another package's code
        raise UnsupportedArchitectureError(f"{subject} can't be loaded: {cause!r}.") from cause
    if not callable(build := _REGISTERED.get(model_type, loaded)):
        raise UnsupportedArchitectureError(f"{subject} is no function, and doesn't register one for it.")
    return build
