"""The routes of a model that embeds texts or scores pairs of them. Requests share the engine's batches."""

import asyncio
import base64
from collections.abc import Sequence
from typing import Any

import torch
from fastapi import Request, Response
from torch import Tensor
from torch.nn import functional

from ..api.texts import TextTokenizer
from ..configs.tasks import FEATURE_EXTRACTION, TEXT_CLASSIFICATION
from ..configs.validated import require
from ..engine.admission import TOO_LONG, check_prompt
from ..engine.executor import Limits
from ..engine.sampling_params import SamplingParams
from ..modeling.layers.readout import UnitLength
from ..plan.plan import Plan
from ..runner.assets import ModelAssets
from ..runner.readouts import Text
from .app import Api
from .dispatch import PendingRequest
from .errors import ApiError, as_api_error
from .gateway import json_response
from .protocol import Job, Pooled
from .replying import new_id
from .retrieval_bodies import RERANK_ROUTES, Embeddings, Rerank, TextsBody

_TEXTS_IN_A_JOB = 32  # so that replicas share a large request
_LONGEST_QUERY = 1 << 18


class Retrieval:
    """Turns bodies into jobs, and their results into responses. Both are too slow for the event loop."""

    def __init__(self, plan: Plan, assets: ModelAssets) -> None:
        readout, task = plan.decoder.readout, plan.config.task
        self.embeds = task == FEATURE_EXTRACTION
        require(
            self.embeds or (task == TEXT_CLASSIFICATION and readout is not None and readout.layer.outputs(0) == 1),
            f"serve has routes for generating, for embeddings, and for reranking with a classifier of one label, but "
            f"this model is {'a classifier of several' if task == TEXT_CLASSIFICATION else f'for {task}'}.",
        )
        self.tokenizer = TextTokenizer(assets, plan)
        assert readout is not None
        self._width = readout.layer.outputs(plan.decoder.outputs)
        self._normalises = readout.layer.layers[-1:] == (UnitLength(),)
        self._activation = None if self.embeds else self.tokenizer.activation

    def embedding_jobs(self, limits: Limits, body: Embeddings, salt: str) -> list[Job]:
        if (body.dimensions or 0) > self._width:
            raise ApiError(f"This model's embeddings have {self._width} dimensions.", "dimensions")
        given: Any = body.input
        inputs = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        role = "document" if body.input_type == "passage" else body.input_type
        limit, truncate_to = self._limits(body, limits, role)
        with as_api_error("prompt_name"):
            prompt = self.tokenizer.prompt_for(body.prompt_name, role)
        if isinstance(inputs[0], str):
            texts = self._encode(body, inputs, prompt, limit, truncate_to, add_special_tokens=body.add_special_tokens)
        elif prompt and (body.prompt_name or role):
            raise ApiError(
                "A prompt goes before text, but the input is tokens.",
                "prompt_name" if body.prompt_name else "input_type",
            )
        else:
            texts = [Text(self.tokenizer.truncate(each, truncate_to, body.truncation_side)) for each in inputs]
        return _jobs(_checked(texts, "input", limit, limits), body, salt)

    def rerank_jobs(self, limits: Limits, body: Rerank, salt: str) -> list[Job]:
        tokenizer, (limit, truncate_to) = self.tokenizer, self._limits(body, limits, "document")
        documents = body.texts
        if body.max_tokens_per_doc:
            documents, truncate_to = (
                [tokenizer.cut(each, min(body.max_tokens_per_doc, limit)) for each in documents],
                truncate_to or limit,
            )
        if self.embeds:
            longest, cut = self._limits(body, limits, "query")
            query = self._encode(body, [body.query], tokenizer.prompt_for(role="query"), longest, cut)
            texts = self._encode(body, documents, tokenizer.prompt_for(role="document"), limit, truncate_to)
            return _jobs(
                [*_checked(query, "query", longest, limits), *_checked(texts, "documents", limit, limits)], body, salt
            )
        side = body.truncation_side if truncate_to else None
        question, *documents = (tokenizer.enough_of(text, limit, side) for text in (body.query, *documents))
        if len(question) > _LONGEST_QUERY:  # it is tokenized again with each document
            raise ApiError(f"It has more than {_LONGEST_QUERY:,} characters.", "query")
        if not truncate_to:
            _checked(tokenizer.encode([question], "", None), "query", limit, limits)
        with as_api_error("documents"):
            texts = tokenizer.encode_pairs([(question, document) for document in documents], truncate_to, side=side)
        return _jobs(_checked(texts, "documents", limit, limits, "With the query it"), body, salt)

    def embeddings(self, body: Embeddings, results: Tensor) -> list[dict[str, Any]]:
        if width := body.dimensions or self.tokenizer.settings.truncate_dim:
            results = functional.normalize(results[:, :width]) if self._normalises else results[:, :width]
        rows = results.numpy().astype("<f4")
        values = (
            rows.tolist()
            if body.encoding_format == "float"
            else [base64.b64encode(row.tobytes()).decode() for row in rows]
        )
        return [{"object": "embedding", "index": index, "embedding": value} for index, value in enumerate(values)]

    def ranking(self, body: Rerank, results: Tensor) -> list[dict[str, Any]]:
        if self._activation:
            scores = self._activation(results)[:, 0].tolist()
        else:
            scores = functional.cosine_similarity(results[:1], results[1:]).tolist()
        texts, order = body.texts, sorted(range(len(scores)), key=lambda index: -scores[index])
        return [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": texts[index]}} if body.return_documents else {})
            for index in order[: body.top_n or None]
        ]

    def _limits(self, body: TextsBody, limits: Limits, role: str | None) -> tuple[int, int | None]:
        """The most tokens that a text may have, and those that it is truncated to, if the request asks for that."""
        limit, count = min(self.tokenizer.limit_for(role), limits.max_context_length), body.truncate_prompt_tokens
        if count is not None and count != -1 and not self.tokenizer.least_tokens <= count:
            raise ApiError(
                f"It is -1, or a number of tokens from {self.tokenizer.least_tokens} up.", "truncate_prompt_tokens"
            )
        if count is None:
            return limit, limit if body.truncate else None
        return limit, limit if count == -1 else min(count, limit)

    def _encode(
        self, body: TextsBody, texts: Sequence[str], prompt: str, limit: int, truncate_to: int | None, **options: Any
    ) -> list[Text]:
        side = body.truncation_side if truncate_to else None
        return self.tokenizer.encode(
            [self.tokenizer.enough_of(text, limit, side) for text in texts], prompt, truncate_to, side=side, **options
        )


def _checked(texts: list[Text], field: str, limit: int, limits: Limits, subject: str = "It") -> list[Text]:
    for index, text in enumerate(texts):
        where = f"{field}[{index}]" if len(texts) > 1 else field
        if len(text.tokens) > limit:
            raise ApiError(
                f"{TOO_LONG}. {subject} has more than the {limit} tokens that this model takes. Shorten it, or set "
                "truncate_prompt_tokens to -1.",
                where,
                code="context_length_exceeded",
            )
        with as_api_error(where):
            check_prompt(text.tokens, False, limits)
    return texts


def _jobs(texts: list[Text], body: TextsBody, salt: str) -> list[Job]:
    params, starts = SamplingParams(cache_salt=salt), range(0, len(texts), _TEXTS_IN_A_JOB)
    return [Job([], params, priority=body.priority, texts=texts[first : first + _TEXTS_IN_A_JOB]) for first in starts]


def add_retrieval_routes(retrieval: Retrieval, limits: Limits, api: Api) -> None:
    async def answer(pending: PendingRequest, name: str, write: Any, body: TextsBody, **fields: Any) -> Response:
        by_job = {job: update.results async for job, update in pending.updates() if isinstance(update, Pooled)}
        results, count = torch.cat([by_job[job] for job in range(len(by_job))]), pending.usage.prompt_tokens
        fields |= {"model": api.model_name, "usage": {"prompt_tokens": count, "total_tokens": count}}
        return await asyncio.to_thread(lambda: json_response(fields | {name: write(body, results)}))

    async def rerank(body: Rerank, request: Request) -> Response:
        pending = await api.submit(lambda *given: retrieval.rerank_jobs(limits, *given), body, request)
        return await answer(pending, "results", retrieval.ranking, body, id=new_id("rerank-"))

    async def embeddings(body: Embeddings, request: Request) -> Response:
        pending = await api.submit(lambda *given: retrieval.embedding_jobs(limits, *given), body, request)
        return await answer(pending, "data", retrieval.embeddings, body, object="list")

    if retrieval.embeds:
        api.app.post("/v1/embeddings")(embeddings)
        api.invocations["input"] = Embeddings, embeddings
    for path in RERANK_ROUTES:
        api.app.post(path)(rerank)
    api.invocations["documents"] = Rerank, rerank
