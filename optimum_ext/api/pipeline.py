"""`pipeline`: transformers' pipeline for each task, around our model."""

import copy
import os
from typing import Any

import transformers
from transformers import AutoTokenizer

from ..artifact.source import Source
from ..configs.loading import KEYWORDS, LoadOptions, split_keywords
from ..configs.tasks import (
    FEATURE_EXTRACTION,
    FILL_MASK,
    GENERATING_TASKS,
    IMAGE_TEXT_TO_TEXT,
    QUESTION_ANSWERING,
    TEXT_CLASSIFICATION,
    TEXT_GENERATION,
    TOKEN_CLASSIFICATION,
    task_name,
)
from ..errors import InputError, UnsupportedSettingError
from ..plan.task import choose_task
from ..validation.transformers_model import IS_TRANSFORMERS_4
from .auto import CLASS_OF_TASK
from .loading_keywords import device_settings, torch_device
from .pretrained import NeuronPreTrainedModel
from .question_answering import QuestionAnsweringPipeline
from .text_pipeline import TextPipeline

_CLASS_NAMES = {
    FEATURE_EXTRACTION: "FeatureExtractionPipeline",
    TEXT_CLASSIFICATION: "TextClassificationPipeline",
    "zero-shot-classification": "ZeroShotClassificationPipeline",
    TOKEN_CLASSIFICATION: "TokenClassificationPipeline",
    FILL_MASK: "FillMaskPipeline",
}
# In a batch, transformers would return the padding's features too, and can't join images of different sizes.
_ONE_AT_A_TIME = (FEATURE_EXTRACTION, IMAGE_TEXT_TO_TEXT)
_LOADING_OPTIONS = {*KEYWORDS, "neuron_config", "export", "config", "disable_validation"}


def pipeline(
    task: str | None = None,
    model: NeuronPreTrainedModel | str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    *,
    model_kwargs: dict[str, Any] | None = None,
    **options: Any,
) -> Any:
    """As transformers' `pipeline`, for a loaded model, a checkpoint or an artifact. By default the model has the task.

    With a name, the options that `from_pretrained` takes go to it, and the rest to the pipeline. `batch_size` goes to
    both, and by default the pipeline batches as many prompts as the model does.
    """
    if task is not None and task_name(task) not in CLASS_OF_TASK:
        raise UnsupportedSettingError(f"The task {task!r} isn't supported. Use one of {', '.join(CLASS_OF_TASK)}.")
    if model is None:
        raise InputError("pipeline needs a model: a checkpoint, an artifact or one that is loaded.")
    device = options.pop("device", None) if "device" in options else options.pop("device_map", "auto")
    device = None if device in (None, "auto") else torch_device("cpu" if device == -1 else device)
    loading = {name: options.pop(name) for name in options.keys() & _LOADING_OPTIONS}
    if isinstance(model, NeuronPreTrainedModel):
        if late := sorted((loading.keys() - {"batch_size"}) | (model_kwargs or {}).keys()):
            raise InputError(f"{late[0]} is an option of loading, but the model is already loaded.")
        task = task or model.tasks[0]
        if not isinstance(model, wanted := CLASS_OF_TASK[task_name(task)]):
            raise InputError(f"The task {task!r} needs a {wanted.__name__}, not a {type(model).__name__}.")
    else:
        if device is not None:
            loading = device_settings(device) | loading
        if isinstance(tokenizer, str | os.PathLike):
            loading["tokenizer"], tokenizer = tokenizer, None
        task = task or _default_task(model, {**(model_kwargs or {}), **loading})
        model = CLASS_OF_TASK[task_name(task)].from_pretrained(model, **(model_kwargs or {}), **loading)
    if device is not None:
        model.to(device)
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    tokenizer = copy.deepcopy(model.tokenizer if tokenizer is None else tokenizer)  # its padding is changed below
    if tokenizer is None:
        raise InputError("pipeline needs a tokenizer, and this model has none. Pass tokenizer=.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if not model.can_generate():
        tokenizer.model_max_length = min(tokenizer.model_max_length, model.plan.config.max_context_length)
    if task_name(task) == QUESTION_ANSWERING:
        return QuestionAnsweringPipeline(model, tokenizer, options)
    if task_name(task) == IMAGE_TEXT_TO_TEXT and not options.get("processor"):
        options["processor"] = model.assets.processor
    is_batched = tokenizer.pad_token and task_name(task) not in _ONE_AT_A_TIME
    options["batch_size"] = loading.get("batch_size") or (model.neuron_config.batch_size if is_batched else 1)
    if IS_TRANSFORMERS_4:  # it would look for a torch base class to tell
        options["framework"] = "pt"
    built = _pipeline_class(task)(model=model, tokenizer=tokenizer, task=task, device=model.device, **options)
    tokenizer.padding_side = model.neuron_config.padding_side
    return built


def _default_task(model: str | os.PathLike[str], keywords: dict[str, Any]) -> str:
    """The model's own, but a language model with a tower is taken for its text."""
    options, _ = split_keywords({name: value for name, value in keywords.items() if name in LoadOptions.model_fields})
    task = choose_task(Source(model, options), None, ())
    return TEXT_GENERATION if task in GENERATING_TASKS else task


def _pipeline_class(task: str) -> Any:
    if task_name(task) == TEXT_GENERATION:
        return TextPipeline
    if task_name(task) == IMAGE_TEXT_TO_TEXT:
        from .image_pipeline import ImagePipeline

        return ImagePipeline
    base = getattr(transformers, _CLASS_NAMES.get(task) or _CLASS_NAMES[task_name(task)])
    # The base class logs an error for any model class from outside transformers.
    return type(base.__name__, (base,), {"check_model_type": lambda *_: None})
