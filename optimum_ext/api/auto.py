"""The class for each task."""

from .image_model import NeuronModelForImageTextToText
from .model import NeuronModelForCausalLM
from .pretrained import NeuronPreTrainedModel
from .task_models import (
    NeuronModelForFeatureExtraction,
    NeuronModelForMaskedLM,
    NeuronModelForQuestionAnswering,
    NeuronModelForSequenceClassification,
    NeuronModelForTokenClassification,
)

_CLASSES: tuple[type[NeuronPreTrainedModel], ...] = (
    NeuronModelForCausalLM,
    NeuronModelForImageTextToText,
    NeuronModelForFeatureExtraction,
    NeuronModelForSequenceClassification,
    NeuronModelForTokenClassification,
    NeuronModelForQuestionAnswering,
    NeuronModelForMaskedLM,
)
CLASS_OF_TASK = {cls.tasks[0]: cls for cls in _CLASSES}
