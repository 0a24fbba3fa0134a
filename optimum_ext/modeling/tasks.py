"""Fitting a family's model to a task, and the task that a checkpoint is for."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from ..checkpoint.sentence_modules import SentenceModules
from ..configs.overrides import with_text_config
from ..configs.tasks import (
    FEATURE_EXTRACTION,
    FILL_MASK,
    GENERATING_TASKS,
    QUESTION_ANSWERING,
    TEXT_CLASSIFICATION,
    TOKEN_CLASSIFICATION,
)
from ..errors import UnsupportedArchitectureError
from .decoder import Decoder, Ending, Module
from .hyperparameters import Hyperparameters
from .layers.ends import Head, HiddenStates
from .layers.norm import LayerNorm
from .layers.readout import Dense, NamedNorm, Readout, ReadoutLayer, UnitLength

_BY_CLASS_NAME = {
    "ForSequenceClassification": TEXT_CLASSIFICATION,
    "ForTokenClassification": TOKEN_CLASSIFICATION,
    "ForQuestionAnswering": QUESTION_ANSWERING,
    "ForMaskedLM": FILL_MASK,
    "ForPreTraining": FILL_MASK,
}
# The tensors of any task's head, of which a checkpoint may hold another than the one that is used.
_HEADS = (
    *("*lm_head.*", "embed_out.*", "cls.*", "vocab_*", "head.*", "decoder.*", "*pooler.*"),
    *("score.*", "*classifier.*", "qa_outputs.*", "[0-9]*_*"),
)


def declared_task(config: Hyperparameters) -> str | None:
    """The task of the class that config.json names, unless that generates or has no head."""
    names = config.as_dict().get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else ""
    return next((task for ending, task in _BY_CLASS_NAME.items() if name.endswith(ending)), None)


def count_labels(config: Hyperparameters) -> int:
    return config.integer("num_labels", len(config.section("id2label")) or 2)


def with_task(decoder: Decoder, task: str, config: Hyperparameters) -> Decoder:
    """Give a model the head of a task that generates nothing. `config` is the whole config.json."""
    hidden, endings = decoder.embedding.layer.hidden, decoder.endings or _endings_of_decoder(decoder, config)
    if task not in endings:
        tasks = [*([] if decoder.is_bidirectional else GENERATING_TASKS[:1]), *endings]
        raise UnsupportedArchitectureError(
            f"This {config.get('model_type')} model can't do {task}. Its tasks are {', '.join(tasks)}."
        )
    ending, fitted = endings[task](), replace(decoder, task=task, unused=(*decoder.unused, *_HEADS))
    if isinstance(ending, Readout):
        head, readout = HiddenStates(hidden, decoder.head.layer.norm), Module("readout", ending, ending.declare())
        fitted = replace(fitted, head=Module("head", head, head.declare()))
        if task != FEATURE_EXTRACTION:
            return replace(fitted, readout=readout)
        return replace(fitted, pooler=replace(readout, name="pooler")) if ending.layers else fitted
    weights = ending.declare()
    if decoder.tied:
        weights["output"]["weight"] = decoder.embedding.weights["table"]
    return replace(fitted, head=Module[Head]("head", ending, weights))


def _endings_of_decoder(decoder: Decoder, config: Hyperparameters) -> Mapping[str, Callable[[], Ending]]:
    def score(bias: bool) -> Dense:
        hidden = decoder.embedding.layer.hidden
        return Dense("score", hidden, count_labels(config), bias, other_name="classifier")

    padding = with_text_config(config.as_dict()).get("pad_token_id")
    return {
        FEATURE_EXTRACTION: lambda: Readout(()),
        TEXT_CLASSIFICATION: lambda: Readout(("lasttoken",), (score(False),), trailing_token=padding),
        TOKEN_CLASSIFICATION: lambda: Readout((), (score(config.switch("token_classification_bias", True)),)),
    }


def with_sentence_modules(decoder: Decoder, modules: SentenceModules) -> Decoder:
    """Give a model for feature extraction the readout of a sentence-transformers checkpoint."""
    pooling = modules.pooling or (("mean",) if decoder.is_bidirectional else ("lasttoken",))
    layers, width = list[ReadoutLayer](), decoder.outputs * len(pooling)
    for kind, path, values in modules.layers:
        options, name = Hyperparameters(values), path
        if kind == "Dense":
            outputs, bias, is_residual = (
                options.integer("out_features"),
                options.switch("bias", True),
                options.switch("use_residual"),
            )
            layers.append(Dense(f"{name}.linear", width, outputs, bias, values["activation_function"], is_residual))
            width = outputs
        else:
            layers.append(UnitLength() if kind == "Normalize" else NamedNorm(f"{name}.norm", LayerNorm(width, 1e-5)))
    readout = Readout(pooling, tuple(layers))
    return replace(decoder, readout=Module("readout", readout, readout.declare()))
