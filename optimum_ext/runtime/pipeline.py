"""transformers' text-generation pipeline, around our model."""

import copy
import os
from typing import Any

import torch
import transformers
from transformers import AutoTokenizer, TextGenerationPipeline

from ..configs.loading import KEYWORDS
from ..errors import InputError, UnsupportedSettingError
from .model import NeuronModelForCausalLM

_TASK = "text-generation"


class _Pipeline(TextGenerationPipeline):
    def check_model_type(self, supported_models: Any) -> None:
        """The base class logs an error for any model that isn't one of transformers' own."""


def pipeline(
    task: str = _TASK,
    model: NeuronModelForCausalLM | str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    *,
    model_kwargs: dict[str, Any] | None = None,
    **options: Any,
) -> TextGenerationPipeline:
    """As transformers' `pipeline`, for a loaded model, a checkpoint or an artifact.

    With a name, the options that `from_pretrained` takes go to it, and the rest to the pipeline. `batch_size` goes to
    both, and by default the pipeline batches as many prompts as the model does.
    """
    if task != _TASK:
        raise UnsupportedSettingError(f"The task {task!r} isn't supported. Use {_TASK!r}.")
    if model is None:
        raise InputError("pipeline needs a model: a checkpoint, an artifact or a loaded NeuronModelForCausalLM.")
    device = options.pop("device", None) if "device" in options else options.pop("device_map", "auto")
    loading = {
        name: options.pop(name)
        for name in options.keys()
        & {*KEYWORDS, "neuron_config", "export", "config", "disable_validation", "draft_model"}
    }
    if device not in (None, "auto"):
        device = torch.device("cpu" if device == -1 else f"cuda:{device}" if isinstance(device, int) else device)
    if isinstance(model, NeuronModelForCausalLM):
        if late := sorted((loading.keys() - {"batch_size"}) | (model_kwargs or {}).keys()):
            raise InputError(f"{late[0]} is an option of loading, but the model is already loaded.")
    else:
        if isinstance(device, torch.device):
            loading.setdefault("target", device.type)
            if device.type == "cuda" and device.index:
                loading.setdefault("device_ids", [device.index])
        if isinstance(tokenizer, str | os.PathLike):
            loading["tokenizer"], tokenizer = tokenizer, None
        model = NeuronModelForCausalLM.from_pretrained(model, **(model_kwargs or {}), **loading)
    if isinstance(device, torch.device):
        model.to(device)
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    tokenizer = copy.deepcopy(model.tokenizer if tokenizer is None else tokenizer)  # its padding is changed below
    if tokenizer is None:
        raise InputError("pipeline needs a tokenizer, and this model has none. Pass tokenizer=.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    options["batch_size"] = loading.get("batch_size") or (model.neuron_config.batch_size if tokenizer.pad_token else 1)
    if transformers.__version__.startswith("4."):  # it would look for a torch base class to tell
        options["framework"] = "pt"
    built = _Pipeline(model=model, tokenizer=tokenizer, task=task, device=model.device, **options)
    tokenizer.padding_side = model.neuron_config.padding_side
    return built
