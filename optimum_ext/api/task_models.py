"""The classes for the tasks that generate nothing. Each takes a tokenizer's output, as in transformers."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..configs import tasks
from ..engine.core import EngineCore
from ..errors import InputError, UnsupportedSettingError
from ..runner.loading import LoadedModel
from ..runner.readouts import LoadedReadout, Text, TextRunner
from .inputs import PaddedBatch, matrix
from .pretrained import NeuronPreTrainedModel
from .texts import TEXTS_AT_ONCE, TextTokenizer, as_list

_NO_ANSWER = -1e4  # the logit of padding, as the start or the end of an answer
_WITHOUT_EFFECT = ("use_cache", "return_dict")


class TaskModel(NeuronPreTrainedModel):
    """Any number of rows runs, padded on either side, each as if it were alone. Results are in float32."""

    output_name: ClassVar[str]  # of transformers' class for them

    def _on_loaded(self, core: EngineCore, loaded: LoadedModel) -> None:
        self._runner = TextRunner(core, self.plan.decoder)

    @property
    def runner(self) -> TextRunner:
        self._running_core()
        return self._runner

    @cached_property
    def text_tokenizer(self) -> TextTokenizer:
        return TextTokenizer(self.assets, self.plan)

    @property
    def readout(self) -> LoadedReadout:
        readout = self.loaded_model().readout
        assert readout is not None
        return readout

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        **others: Any,
    ) -> Any:
        """As transformers' `forward`, with zeros at padding, which is never computed."""
        from transformers import modeling_outputs

        for name, value in others.items():
            if name not in _WITHOUT_EFFECT and value is not None and value is not False:
                raise UnsupportedSettingError(
                    f"forward doesn't support {name}. The compiled graphs take only a tokenizer's tensors, and give "
                    "only their last outputs."
                )
        batch = PaddedBatch.read(input_ids, attention_mask)
        fields = self._outputs(batch, self._texts(batch, token_type_ids, position_ids))
        output = getattr(modeling_outputs, self.output_name)(
            **{name: value.to(batch.device) for name, value in fields.items()}
        )
        return output.to_tuple() if others.get("return_dict") is False else output

    __call__ = forward

    def pooled(self, texts: Sequence[Text]) -> Tensor:
        """The readout's result for each text, [texts, outputs]."""
        by_index = dict(self.runner.run(texts, pooled=True))
        return self.readout(torch.cat([by_index[index] for index in range(len(texts))]))

    def _outputs(self, batch: PaddedBatch, texts: list[Text]) -> dict[str, Tensor]:
        raise NotImplementedError

    def _per_token(
        self, batch: PaddedBatch, texts: list[Text], readout: LoadedReadout | None, padding: float = 0
    ) -> Tensor:
        """[batch, length, width]"""
        results = None
        for row, states in self.runner.run(texts, pooled=False):
            values = readout(states) if readout else states
            results = values.new_full((*batch.ids.shape, values.shape[1]), padding) if results is None else results
            results[row, batch.mask[row]] = values
        assert results is not None
        return results

    def _texts(self, batch: PaddedBatch, token_type_ids: Any, position_ids: Any) -> list[Text]:
        def by_row(values: Any, name: str) -> list[list[int]]:
            given = matrix(values, name).cpu()
            if given.is_floating_point() or given.shape not in (batch.ids.shape, (1, batch.ids.shape[1])):
                raise InputError(f"{name} must be whole numbers in the shape of input_ids, {list(batch.ids.shape)}.")
            return PaddedBatch(given.long().expand_as(batch.ids), batch.mask, batch.device).prompts()

        prompts, first = batch.prompts(), self.plan.decoder.embedding.layer.first_position
        if position_ids is not None:
            for positions in by_row(position_ids, "position_ids"):
                if positions != list(range(first, first + len(positions))):
                    raise InputError(f"position_ids must count each row's tokens from {first}. Leave them out.")
        types = [()] * len(prompts) if token_type_ids is None else by_row(token_type_ids, "token_type_ids")
        return list(map(Text, prompts, types))


class NeuronModelForFeatureExtraction(TaskModel):
    """Gives `last_hidden_state`, and BERT's `pooler_output` if the checkpoint has its weights."""

    tasks, output_name = (tasks.FEATURE_EXTRACTION,), "BaseModelOutputWithPooling"

    def _outputs(self, batch: PaddedBatch, texts: list[Text]) -> dict[str, Tensor]:
        states, pooler = self._per_token(batch, texts, None), self.loaded_model().pooler
        if pooler is None or pooler.is_absent:
            return {"last_hidden_state": states}
        firsts = states[torch.arange(len(states)), batch.mask.int().argmax(1)]
        return {"last_hidden_state": states, "pooler_output": pooler(firsts)}


class NeuronModelForEmbedding(NeuronModelForFeatureExtraction):
    """optimum-neuron's name for feature extraction with a decoder, such as Qwen3-Embedding."""


class NeuronModelForTokenClassification(TaskModel):
    """Gives `logits`, [batch, length, labels]."""

    tasks, output_name = (tasks.TOKEN_CLASSIFICATION,), "TokenClassifierOutput"

    def _outputs(self, batch: PaddedBatch, texts: list[Text]) -> dict[str, Tensor]:
        return {"logits": self._per_token(batch, texts, self.readout)}


class NeuronModelForQuestionAnswering(TaskModel):
    """Gives `start_logits` and `end_logits`, [batch, length], which are very low at padding."""

    tasks, output_name = (tasks.QUESTION_ANSWERING,), "QuestionAnsweringModelOutput"

    def _outputs(self, batch: PaddedBatch, texts: list[Text]) -> dict[str, Tensor]:
        logits = self._per_token(batch, texts, self.readout, _NO_ANSWER)
        return {"start_logits": logits[..., 0].contiguous(), "end_logits": logits[..., 1].contiguous()}


class NeuronModelForMaskedLM(TaskModel):
    """Gives `logits`, [batch, length, vocabulary]."""

    tasks, output_name = (tasks.FILL_MASK,), "MaskedLMOutput"

    def _outputs(self, batch: PaddedBatch, texts: list[Text]) -> dict[str, Tensor]:
        return {"logits": self._per_token(batch, texts, None)}


class NeuronModelForSequenceClassification(TaskModel):
    """Gives `logits`, [batch, labels]. A cross-encoder also has `predict` and `rank`, as in sentence-transformers."""

    tasks, output_name = (tasks.TEXT_CLASSIFICATION,), "SequenceClassifierOutput"

    def _outputs(self, batch: PaddedBatch, texts: list[Text]) -> dict[str, Tensor]:
        return {"logits": self.pooled(texts)}

    def predict(
        self,
        inputs: Sequence[Sequence[str]] | Sequence[str],
        *,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
        activation_fn: Any = None,
        apply_softmax: bool = False,
        convert_to_numpy: bool = True,
        convert_to_tensor: bool = False,
    ) -> Any:
        """Score one pair of texts, or each of several. A pair that is too long loses the end of its longer text.

        By default the scores go through the checkpoint's activation, which for one label is a sigmoid unless it names
        another. `batch_size` and `show_progress_bar` have no effect.
        """
        pairs, tokenizer = as_list(inputs), self.text_tokenizer
        if is_single := bool(pairs) and isinstance(pairs[0], str):
            pairs = [pairs]
        pieces = [
            self.pooled(tokenizer.encode_pairs(pairs[first : first + TEXTS_AT_ONCE]))
            for first in range(0, len(pairs), TEXTS_AT_ONCE)
        ]
        scores = (activation_fn or tokenizer.activation)(
            torch.cat(pieces) if pieces else torch.empty(0, 1, device="cpu")
        )
        scores = scores[:, 0] if scores.shape[1] == 1 else scores.softmax(1) if apply_softmax else scores
        results = scores if convert_to_tensor else scores.numpy() if convert_to_numpy else list(scores)
        return results[0] if is_single else results

    def rank(
        self,
        query: str,
        documents: Sequence[str],
        top_k: int | None = None,
        return_documents: bool = False,
        **options: Any,
    ) -> list[dict[str, Any]]:
        """The documents from best to worst, each as its `corpus_id` and `score`. `options` are those of `predict`."""
        documents = as_list(documents)
        scores = self.predict([(query, document) for document in documents], **options | {"convert_to_tensor": True})
        if scores.dim() > 1:
            raise InputError(f"rank needs a model with one label, but this one has {scores.shape[1]}. Use predict.")
        ranked = sorted(enumerate(scores.tolist()), key=lambda pair: -pair[1])[:top_k]
        return [
            {"corpus_id": index, "score": score} | ({"text": documents[index]} if return_documents else {})
            for index, score in ranked
        ]
