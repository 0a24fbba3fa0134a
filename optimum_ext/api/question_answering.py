"""A pipeline for extractive question answering, which transformers had until version 5."""

from collections.abc import Mapping
from typing import Any

import torch

from ..errors import InputError

Answer = dict[str, Any]


class QuestionAnsweringPipeline:
    """Finds the span of a context that answers a question. A long context is read in windows that overlap."""

    task = "question-answering"

    def __init__(self, model: Any, tokenizer: Any, defaults: Mapping[str, Any]) -> None:
        self.model, self.tokenizer, self._defaults = model, tokenizer, defaults

    def __call__(self, question: Any = None, context: Any = None, **options: Any) -> Any:
        """Takes a question and a context, lists of them, or dicts of both. An answer has `score`, `start`, `end` and
        `answer`. The options are `top_k`, `max_answer_len`, `max_seq_len`, `doc_stride` and `handle_impossible_answer`.
        """
        options.pop("batch_size", None)
        if isinstance(question, Mapping):
            question, context = question.get("question"), question.get("context")
        if isinstance(question, list | tuple):
            contexts = context if isinstance(context, list | tuple) else [context] * len(question)
            if len(contexts) != len(question):
                raise InputError(f"There are {len(question)} questions and {len(contexts)} contexts.")
            return [self(*pair, **options) for pair in zip(question, contexts, strict=True)]
        if not (question and context and isinstance(question, str) and isinstance(context, str)):
            raise InputError("Give a question and a context, each as text that isn't empty.")
        return self._answer(question, context, **{**self._defaults, **options})

    def _answer(
        self,
        question: str,
        context: str,
        top_k: int = 1,
        max_answer_len: int = 15,
        max_seq_len: int = 384,
        doc_stride: int = 128,
        handle_impossible_answer: bool = False,
    ) -> Answer | list[Answer]:
        tokenizer = self.tokenizer
        length = min(max_seq_len, tokenizer.model_max_length)
        room = length - len(tokenizer.tokenize(question)) - tokenizer.num_special_tokens_to_add(pair=True)
        if room < 2:
            raise InputError(f"The question leaves no room for its context in {length} tokens.")
        windows = tokenizer(
            question, context, truncation="only_second", max_length=length, stride=min(doc_stride, room // 2),
            return_overflowing_tokens=True, padding=True, padding_side="right", return_tensors="pt",
        )  # fmt: skip
        output = self.model(**{name: windows[name] for name in tokenizer.model_input_names})
        scores: dict[tuple[int, int], float] = {}  # by the characters that a span begins and ends at
        for index, window in enumerate(windows.encodings):
            is_context = torch.tensor([part == 1 for part in window.sequence_ids], device="cpu")
            competes = is_context.index_fill(0, torch.zeros(1, dtype=torch.long, device="cpu"), True)  # for no answer
            start, end = (logits[index].masked_fill(~competes, -torch.inf).softmax(0) for logits in output.to_tuple())
            if handle_impossible_answer:
                scores[0, 0] = min(scores.get((0, 0), 1.0), float(start[0] * end[0]))
            spans = torch.outer(start * is_context, end * is_context).triu().tril(max_answer_len - 1)
            best = spans.flatten().topk(min(2 * top_k + 10, spans.numel()))
            for score, place in zip(best.values.tolist(), best.indices.tolist(), strict=True):
                if score > 0:  # spans that cut a word count for the whole word
                    first, last = (
                        window.word_to_chars(window.token_to_word(at), 1) for at in divmod(place, len(spans))
                    )
                    scores[first[0], last[1]] = scores.get((first[0], last[1]), 0.0) + score
        ranked = sorted(scores.items(), key=lambda item: -item[1])[:top_k]
        answers = [
            {"score": score, "start": start, "end": end, "answer": context[start:end]} for (start, end), score in ranked
        ]
        return answers[0] if len(answers) == 1 else answers
