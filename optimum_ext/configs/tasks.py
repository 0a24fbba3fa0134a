"""The tasks that a model is exported for, under the Hub's names."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from .validated import fold_case

TEXT_GENERATION, IMAGE_TEXT_TO_TEXT = "text-generation", "image-text-to-text"
FEATURE_EXTRACTION, FILL_MASK = "feature-extraction", "fill-mask"
TEXT_CLASSIFICATION, TOKEN_CLASSIFICATION = "text-classification", "token-classification"
QUESTION_ANSWERING = "question-answering"

GENERATING_TASKS = (TEXT_GENERATION, IMAGE_TEXT_TO_TEXT)

CLASS_NAMES = {
    TEXT_GENERATION: "NeuronModelForCausalLM",
    IMAGE_TEXT_TO_TEXT: "NeuronModelForImageTextToText",
    FEATURE_EXTRACTION: "NeuronModelForFeatureExtraction",
    TEXT_CLASSIFICATION: "NeuronModelForSequenceClassification",
    TOKEN_CLASSIFICATION: "NeuronModelForTokenClassification",
    QUESTION_ANSWERING: "NeuronModelForQuestionAnswering",
    FILL_MASK: "NeuronModelForMaskedLM",
}
# Other libraries' names.
_ALIASES = {
    "auto": None,
    "text-generation-with-past": TEXT_GENERATION,
    **dict.fromkeys(("sentence-similarity", "embed"), FEATURE_EXTRACTION),
    **dict.fromkeys(("sentiment-analysis", "zero-shot-classification", "text-ranking"), TEXT_CLASSIFICATION),
    "ner": TOKEN_CLASSIFICATION,
}


def task_name(given: Any) -> Any:
    name = fold_case(given)
    return _ALIASES.get(name, name) if isinstance(name, str) else name


Task = Literal[
    "text-generation",
    "image-text-to-text",
    "feature-extraction",
    "text-classification",
    "token-classification",
    "question-answering",
    "fill-mask",
]
OptionalTask = Annotated[Task | None, BeforeValidator(task_name)]
