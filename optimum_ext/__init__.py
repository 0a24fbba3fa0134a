"""Export Hugging Face language models to compiled graphs, and generate with them.

The names below, `optimum_ext.errors` and `optimum_ext.modeling` are the public interface. Each loads on first use, so
importing the package loads neither torch nor transformers.
"""

import importlib
from typing import TYPE_CHECKING, Any

from . import errors
from ._gc import gc_paused_for_imports
from ._version import __version__

if TYPE_CHECKING:
    from .api.image_model import NeuronModelForImageTextToText
    from .api.model import NeuronModelForCausalLM
    from .api.pipeline import pipeline
    from .api.sentence_model import NeuronSentenceTransformers
    from .api.task_models import (
        NeuronModelForEmbedding,
        NeuronModelForFeatureExtraction,
        NeuronModelForMaskedLM,
        NeuronModelForQuestionAnswering,
        NeuronModelForSequenceClassification,
        NeuronModelForTokenClassification,
    )
    from .configs.neuron_config import NeuronConfig, NxDNeuronConfig, register_neuron_config
    from .engine.sampling_params import SamplingParams
    from .errors import IncompatibleConfigError
    from .modeling.registry import register_architecture

__all__ = [
    "IncompatibleConfigError",
    "NeuronConfig",
    "NeuronModelForCausalLM",
    "NeuronModelForEmbedding",
    "NeuronModelForFeatureExtraction",
    "NeuronModelForImageTextToText",
    "NeuronModelForMaskedLM",
    "NeuronModelForQuestionAnswering",
    "NeuronModelForSequenceClassification",
    "NeuronModelForTokenClassification",
    "NeuronSentenceTransformers",
    "NxDNeuronConfig",
    "SamplingParams",
    "__version__",
    "errors",
    "pipeline",
    "register_architecture",
    "register_neuron_config",
]

_HOMES = {
    "IncompatibleConfigError": ".errors",
    "NeuronConfig": ".configs.neuron_config",
    "NeuronModelForCausalLM": ".api.model",
    "NeuronModelForEmbedding": ".api.task_models",
    "NeuronModelForFeatureExtraction": ".api.task_models",
    "NeuronModelForImageTextToText": ".api.image_model",
    "NeuronModelForMaskedLM": ".api.task_models",
    "NeuronModelForQuestionAnswering": ".api.task_models",
    "NeuronModelForSequenceClassification": ".api.task_models",
    "NeuronModelForTokenClassification": ".api.task_models",
    "NeuronSentenceTransformers": ".api.sentence_model",
    "NxDNeuronConfig": ".configs.neuron_config",
    "SamplingParams": ".engine.sampling_params",
    "pipeline": ".api.pipeline",
    "register_architecture": ".modeling.registry",
    "register_neuron_config": ".configs.neuron_config",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with gc_paused_for_imports():
        return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
