"""Measures any model that has transformers' `generate`."""

import time
from typing import Any

import torch
from transformers import LogitsProcessorList

from benchmarks.job import Job
from benchmarks.method import (
    SCORED_TOKENS,
    LongSeconds,
    Rows,
    check_new_tokens,
    time_decode,
    time_long_context,
    time_workloads,
)


def greedy(model: Any, prompts: torch.Tensor, **options: Any) -> torch.Tensor:
    output: torch.Tensor = model.generate(
        input_ids=prompts, attention_mask=torch.ones_like(prompts), do_sample=False, **options
    )
    return output


def forced_logits(model: Any, pieces: torch.Tensor) -> torch.Tensor:
    """Feeds `pieces`, `[pieces, tokens]`, a token at a time. Returns `[pieces, scored tokens, vocab]`."""
    steps: list[torch.Tensor] = []

    def force(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        steps.append(scores.to(torch.float32, copy=True))
        return torch.full_like(scores, -torch.inf).scatter_(1, pieces[:, input_ids.shape[1], None], 0.0)

    # No min_new_tokens here: it would blank the score of EOS before `force` records it.
    output = greedy(
        model, pieces[:, :1], max_new_tokens=pieces.shape[1] - 1, logits_processor=LogitsProcessorList([force])
    )
    if not torch.equal(output, pieces):
        raise RuntimeError("generate did not follow the tokens that its logits_processor forced.")
    return torch.stack(steps[-SCORED_TOKENS:], dim=1)


class Stopwatch:
    """A streamer, which is given the prompt and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def measure_model(model: Any, job: Job) -> tuple[float, ...]:
    def generate(prompts: Rows, new_tokens: int, **options: Any) -> None:
        output = greedy(model, torch.tensor(prompts), max_new_tokens=new_tokens, min_new_tokens=new_tokens, **options)
        check_new_tokens([output.shape[1] - len(prompts[0])], new_tokens)

    def generate_timed(prompts: Rows, new_tokens: int) -> LongSeconds:
        stopwatch, start = Stopwatch(), time.perf_counter()
        generate(prompts, new_tokens, streamer=stopwatch)
        _, first, *_, last = stopwatch.times
        return LongSeconds(first - start, last - first)

    seconds: tuple[float, ...] = ()
    if job.workloads == "short":
        seconds = time_workloads(generate, job.ordinary_tokens)
    elif job.workloads == "decode":
        seconds = time_decode(generate, job.ordinary_tokens)
    elif job.workloads == "long":
        seconds = time_long_context(generate_timed, job.ordinary_tokens)
    if job.pieces:
        forced_logits(model, torch.tensor(job.pieces)).numpy().tofile(job.logits_file)
    return seconds
