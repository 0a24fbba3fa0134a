"""`NeuronSentenceTransformers`: the interface of sentence-transformers' `SentenceTransformer`."""

from collections.abc import Sequence
from functools import partialmethod
from typing import Any, Literal

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor
from torch.nn import functional
from transformers.utils.generic import ModelOutput
from typing_extensions import Self

from .._progress import track
from ..checkpoint.sentence_modules import read_sentence_modules
from ..engine.core import EngineCore
from ..errors import InputError, UnsupportedSettingError
from ..runner.loading import LoadedModel
from .inputs import PaddedBatch
from .pretrained import ModelName
from .task_models import NeuronModelForFeatureExtraction
from .texts import TEXTS_AT_ONCE, as_list

_SETTINGS = ("prompts", "default_prompt_name", "truncate_dim", "similarity_fn_name")


def _setting(name: str) -> Any:
    """A property for one of the checkpoint's settings, which can be changed."""

    def change(model: "NeuronSentenceTransformers", value: Any) -> None:
        try:
            setattr(model.text_tokenizer.settings, name, value)
        except ValidationError as cause:
            raise InputError(f"{name}={value!r:.80} isn't valid: {cause.errors()[0]['msg']}.") from None

    return property(lambda model: getattr(model.text_tokenizer.settings, name), change)


class NeuronSentenceTransformers(NeuronModelForFeatureExtraction):
    """Embeds texts by the checkpoint's own prompts, length limit, pooling, dense layers and normalisation.

    A checkpoint without those gets the mean of an encoder's tokens, or a decoder's last token.
    """

    prompts, default_prompt_name, truncate_dim, similarity_fn_name = map(_setting, _SETTINGS)

    @classmethod
    def from_pretrained(cls, model_id: ModelName, **keywords: Any) -> Self:
        """Also takes `prompts`, `default_prompt_name`, `truncate_dim` and `similarity_fn_name`."""
        changes = {name: value for name in _SETTINGS if (value := keywords.pop(name, None)) is not None}
        model = super().from_pretrained(model_id, **keywords)
        for name, value in changes.items():
            setattr(model, name, value)
        return model

    def _on_loaded(self, core: EngineCore, loaded: LoadedModel) -> None:
        read_sentence_modules(self.plan.source.small_files)  # which refuses a module that we lack
        super()._on_loaded(core, loaded)

    @property
    def max_seq_length(self) -> int:
        """The tokens that a text is truncated to. It can be set, up to sequence_length."""
        return self.text_tokenizer.max_length

    @max_seq_length.setter
    def max_seq_length(self, length: int) -> None:
        if not 0 < length <= (most := self.text_tokenizer.most_tokens):
            raise InputError(f"max_seq_length={length}, but this model is loaded for up to {most} tokens.")
        self.text_tokenizer.max_length = length

    def get_embedding_dimension(self) -> int:
        width = self.readout.layer.outputs(self.plan.decoder.outputs)
        return min(width, self.truncate_dim or width)

    get_sentence_embedding_dimension = get_embedding_dimension

    def encode(
        self,
        sentences: str | Sequence[str] | None = None,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
        output_value: Literal["sentence_embedding", "token_embeddings"] = "sentence_embedding",
        precision: Literal["float32", "binary", "ubinary"] = "float32",
        convert_to_numpy: bool = True,
        convert_to_tensor: bool = False,
        device: Any = None,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        *,
        inputs: str | Sequence[str] | None = None,
        task: Literal["query", "document"] | None = None,
    ) -> Any:
        """Embed a text, or each of several: [texts, dimensions]. A text that is too long is truncated.

        `inputs` is the newer name of `sentences`. `batch_size` has no effect, since the model's own applies.
        """
        _check_choice("output_value", output_value, "sentence_embedding", "token_embeddings")
        _check_choice(
            "precision", precision, "float32", *["binary", "ubinary"] * (output_value == "sentence_embedding")
        )
        _check_choice("task", task, None, "query", "document")
        given, tokenizer = inputs if sentences is None else sentences, self.text_tokenizer
        texts, results = [given] if isinstance(given, str) else as_list(given), list[Any]()
        prompt = tokenizer.prompt_for(prompt_name, task) if prompt is None else prompt
        width = self.truncate_dim if truncate_dim is None else truncate_dim
        if width is not None and width < 1:
            raise InputError(f"truncate_dim={width}, but it must be 1 or more.")
        starts = range(0, len(texts), TEXTS_AT_ONCE)
        for first in track(starts, "Encoding") if show_progress_bar else starts:
            encoded = tokenizer.encode(texts[first : first + TEXTS_AT_ONCE], prompt, tokenizer.limit_for(task))
            if output_value == "token_embeddings":
                results += [
                    states.clone() for _, states in sorted(self.runner.run(encoded, False), key=lambda pair: pair[0])
                ]
            else:
                results.append(self.pooled(encoded)[:, :width])
        if output_value == "sentence_embedding":
            whole = torch.cat(results) if results else torch.empty(0, device="cpu")
            whole = _in_precision(functional.normalize(whole, dim=-1) if normalize_embeddings else whole, precision)
            on_device = whole.to(device or self.device) if convert_to_tensor or not convert_to_numpy else None
            results = whole.numpy() if on_device is None else on_device if convert_to_tensor else list(on_device)  # type: ignore[assignment]
        return results[0] if isinstance(given, str) else results

    encode_query = partialmethod(encode, task="query")
    encode_document = partialmethod(encode, task="document")

    def similarity(self, embeddings1: Any, embeddings2: Any) -> Tensor:
        """Each of the first against each of the second, by the checkpoint's function or else the cosine."""
        first, second = (torch.atleast_2d(_as_floats(each)) for each in (embeddings1, embeddings2))
        return self._similarity(first, second)

    def similarity_pairwise(self, embeddings1: Any, embeddings2: Any) -> Tensor:
        """Each of the first against the one at its place among the second."""
        first, second = (torch.atleast_2d(_as_floats(each))[:, None] for each in (embeddings1, embeddings2))
        return self._similarity(first, second)[:, 0, 0]

    def _similarity(self, first: Tensor, second: Tensor) -> Tensor:
        match self.similarity_fn_name:
            case "dot":
                return first @ second.mT
            case "euclidean" | "manhattan" as name:
                return -torch.cdist(first, second, p=2 if name == "euclidean" else 1)
        return functional.normalize(first, dim=-1) @ functional.normalize(second, dim=-1).mT

    def forward(self, input_ids: Any = None, attention_mask: Any = None, token_type_ids: Any = None) -> Any:  # type: ignore[override]
        """From a tokenizer's output to `token_embeddings` and `sentence_embedding`, as in optimum-neuron."""
        batch = PaddedBatch.read(input_ids, attention_mask)
        states = self._per_token(batch, self._texts(batch, token_type_ids, None), None)
        pooled = torch.cat([self.readout.layer.pool(row[mask]) for row, mask in zip(states, batch.mask, strict=True)])
        fields = {
            "token_embeddings": states,
            "sentence_embedding": self.readout(pooled),
            "attention_mask": batch.mask.long(),
        }
        return ModelOutput({name: value.to(batch.device) for name, value in fields.items()})

    __call__ = forward  # type: ignore[assignment]


def _check_choice(name: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        raise UnsupportedSettingError(
            f"encode doesn't support {name}={value!r:.40}. Use {' or '.join(map(repr, supported))}."
        )


def _in_precision(embeddings: Tensor, precision: str) -> Tensor:
    if precision == "float32":
        return embeddings
    bits = torch.from_numpy(np.packbits(embeddings.numpy() > 0, axis=-1))
    return bits if precision == "ubinary" else (bits.short() - 128).to(torch.int8)


def _as_floats(embeddings: Any) -> Tensor:
    if isinstance(embeddings, list | tuple):
        return torch.stack([torch.as_tensor(each) for each in embeddings]).float()
    return torch.as_tensor(embeddings).float()
