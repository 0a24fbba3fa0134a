"""Measures any model that has transformers' `generate`."""

from typing import Any

import torch
from transformers import LogitsProcessorList

from benchmarks.job import Job
from benchmarks.method import SCORED_TOKENS, Rows, Seconds, check_new_tokens, time_workloads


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


def measure_model(model: Any, job: Job) -> Seconds:
    def generate(prompts: Rows, new_tokens: int) -> None:
        output = greedy(model, torch.tensor(prompts), max_new_tokens=new_tokens, min_new_tokens=new_tokens)
        check_new_tokens([output.shape[1] - len(prompts[0])], new_tokens)

    seconds = time_workloads(generate, job.ordinary_tokens)
    if job.pieces:
        forced_logits(model, torch.tensor(job.pieces)).numpy().tofile(job.logits_file)
    return seconds
