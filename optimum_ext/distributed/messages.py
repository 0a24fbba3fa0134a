"""Tensors in a channel's messages, and a step's rows and outcomes as tensors."""

import math
from array import array
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..engine.executor import Row, RowResult, SamplingState, Want
from ..engine.sampling_params import SamplingParams
from ..errors import StepError
from ..runner.sampling import penalised_counts
from .channel import Channel, Header

_DTYPES = {
    str(own): own for own in (torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int8)
}
# What a draw depends on, but for the biases.
_FRACTIONS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_COUNTS = ("top_k", "repeat_last_n", "min_tokens", "logprobs")


class Message(NamedTuple):
    header: Header
    tensors: Sequence[Tensor] = ()

    def send(self, channel: Channel) -> None:
        layouts = [(str(tensor.dtype), tensor.shape) for tensor in self.tensors]
        buffers = [tensor.contiguous().view(-1).view(torch.uint8).numpy().data for tensor in self.tensors]
        channel.send(self.header | {"layouts": layouts}, buffers)

    @classmethod
    def receive(cls, channel: Channel) -> "Message":
        header, buffers = channel.receive()
        layouts = zip(buffers, header.pop("layouts", ()), strict=True)
        return cls(
            header, [torch.frombuffer(data, dtype=_DTYPES[dtype]).view(shape) for data, (dtype, shape) in layouts]
        )


def pack_rows(rows: Sequence[Row]) -> list[Tensor]:
    """Of a sequence's earlier tokens, only those that a penalty looks at."""
    whole: list[int] = [len(rows)]
    real: list[float] = [0.0]
    for row in rows:
        draw, params, follows = row.sampling, row.sampling.params, -1 if row.follows is None else row.follows
        seen = draw.tokens[max(0, len(draw.tokens) - max(penalised_counts(draw))) :]
        eos = [token for token in draw.eos if 0 <= token < 1 << 31]
        whole += (row.start, row.total, row.want.value, row.drafts, follows)
        whole += (len(draw.tokens), draw.prompt_length, draw.unread)
        for run in (row.tokens, row.pages[0], seen, eos, str(draw.seed).encode(), params.logit_bias or ()):
            whole += (len(run), *run)
        values = (getattr(params, name) for name in (*_FRACTIONS, *_COUNTS))
        real += (math.nan if value is None else min(value, 1e300) for value in values)
        real += (params.logit_bias or {}).values()
    return _flat(whole, real)


def unpack_rows(tensors: Sequence[Tensor]) -> list[Row]:
    whole, real = (iter(tensor.tolist()) for tensor in tensors)
    rows, _ = [], next(real)
    for _ in range(next(whole)):
        start, total, want, drafts, follows, length, prompt_length, unread = islice(whole, 8)
        tokens, pages, seen, eos, seed, biased = (_run(whole) for _ in range(6))
        values = tuple(None if math.isnan(value) else value for value in islice(real, len(_FRACTIONS + _COUNTS)))
        params = _params(values, tuple(zip(biased, real, strict=False)))
        draw = SamplingState(params, [0] * (length - len(seen)) + seen, prompt_length, int(bytes(seed)), eos, unread)
        rows.append(Row(tokens, start, total, [pages], Want(want), draw, drafts, None if follows < 0 else follows))
    return rows


@lru_cache(maxsize=256)
def _params(values: tuple[float | None, ...], biases: tuple[tuple[int, float], ...]) -> SamplingParams:
    """They were checked when the request was made."""
    fields: dict[str, Any] = dict(zip((*_FRACTIONS, *_COUNTS), values, strict=True))
    fields |= {name: int(fields[name]) for name in _COUNTS if fields[name] is not None}
    return SamplingParams.model_construct(**fields, logit_bias=dict(biases) or None)


def pack_outcomes(outcomes: Sequence[RowResult]) -> list[Tensor]:
    whole: list[int] = [len(outcomes)]
    real: list[float] = [0.0]
    for own in outcomes:
        whole += (own.is_nan, own.assignments, own.dropped, own.logits is not None, len(own.logprobs))
        for run in (own.tokens, str(own.error or "").encode(), *own.logprobs):
            whole += (len(run), *run)
        real += (value for ranked in own.logprobs for value in ranked.values())
    return _flat(whole, real) + [own.logits for own in outcomes if own.logits is not None]


def unpack_outcomes(tensors: Sequence[Tensor]) -> list[RowResult]:
    (whole, real), logits = (iter(tensor.tolist()) for tensor in tensors[:2]), iter(tensors[2:])
    outcomes, _ = [], next(real)
    for _ in range(next(whole)):
        is_nan, assignments, dropped, has_logits, count = islice(whole, 5)
        tokens, error = _run(whole), bytes(_run(whole)).decode()
        logprobs = [dict(zip(_run(whole), real, strict=False)) for _ in range(count)]
        own, failure = next(logits) if has_logits else None, StepError(error) if error else None
        outcomes.append(RowResult(tokens, logprobs, own, bool(is_nan), failure, assignments, dropped))
    return outcomes


def _flat(whole: list[int], real: list[float]) -> list[Tensor]:
    """Each begins with a value of its own, since a buffer can't be empty."""
    return [
        torch.frombuffer(array("q", whole), dtype=torch.int64),
        torch.frombuffer(array("d", real), dtype=torch.float64),
    ]


def _run(numbers: Iterator[int]) -> list[int]:
    return list(islice(numbers, next(numbers)))
