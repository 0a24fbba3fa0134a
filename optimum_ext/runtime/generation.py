"""transformers' `generate`, on the engine."""

import math
import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, MaxTimeCriteria, StoppingCriteriaList, StopStringCriteria
from transformers.generation.utils import GenerateDecoderOnlyOutput

from ..engine.core import Core
from ..engine.executor import Want
from ..engine.request import Request
from ..errors import InputError
from .generation_options import GenerationOptions
from .inputs import PaddedBatch
from .sampler import penalise, pick, warp


def new_seed() -> int:
    """From torch's generator, so that torch.manual_seed makes a run repeat."""
    return int(torch.randint(2**62, (), device="cpu"))


@dataclass
class Hooks:
    """The caller's code, which sees the whole batch at every step."""

    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    streamer: Any


def _row_criterion(options: GenerationOptions, tokenizer: Any) -> Callable[[list[int]], bool] | None:
    """The options that stop a row whatever the others do."""
    criteria: Any = StoppingCriteriaList([] if options.max_time is None else [MaxTimeCriteria(options.max_time)])
    if options.stop_strings:
        if tokenizer is None:
            raise InputError("stop_strings needs a tokenizer, and this model has none. Pass tokenizer=.")
        criteria.append(StopStringCriteria(tokenizer, list(options.stop_strings)))
    return (lambda tokens: bool(criteria(torch.tensor([tokens], device="cpu"), None))) if criteria else None


def generate(core: Core, batch: PaddedBatch, options: GenerationOptions, hooks: Hooks, tokenizer: Any) -> Any:
    """Rows run freely, joining and leaving the engine's batch, unless something must see them all at each step."""
    batch, width = batch.repeated(options.num_return_sequences), batch.ids.shape[1]
    params = options.sampling_params(width)
    keeps_steps = options.return_dict_in_generate and (options.output_scores or options.output_logits)
    in_step = bool(hooks.processors or hooks.criteria or hooks.streamer is not None or keeps_steps)
    seeds = random.Random(options.seed if options.seed is not None else new_seed() if options.do_sample else 0)
    padding = options.pad_token_id if options.pad_token_id is not None else (*options.eos_token_id, 0)[0]

    stops_at = _row_criterion(options, tokenizer)

    steps: dict[str, Any] = {}
    with core.owned() as requests:
        with core.lock:
            for prompt in batch.prompts():
                want = Want.LAST_LOGITS if in_step else Want.TOKEN
                requests.append(core.add(prompt, params, options.eos_token_id, seeds.getrandbits(63), want))
                requests[-1].stops_at = stops_at
        _warn_if_cut_short(requests, options.new_tokens(width), core.limits.sequence_length)
        if in_step:
            steps = _run_in_step(core, requests, batch, options, hooks, padding)
        else:
            core.run(requests)

    new = [request.new_tokens for request in requests]
    longest = max(map(len, new))
    padded = torch.tensor([tokens + [padding] * (longest - len(tokens)) for tokens in new], device="cpu")
    sequences: Any = torch.cat((batch.ids, padded), dim=1).to(batch.device)
    return GenerateDecoderOnlyOutput(sequences, **steps) if options.return_dict_in_generate else sequences


def _warn_if_cut_short(requests: list[Request], asked: int | None, sequence_length: int) -> None:
    longest = max(request.prompt_length for request in requests)
    if asked is not None and longest + asked > sequence_length:
        warnings.warn(
            f"{asked} new tokens were asked for, but sequence_length={sequence_length} leaves room for "
            f"{sequence_length - longest} after a prompt of {longest}. The output stops there.",
            stacklevel=4,
        )


def _run_in_step(
    core: Core, requests: list[Request], batch: PaddedBatch, options: GenerationOptions, hooks: Hooks, padding: int
) -> dict[str, Any]:
    """Every row gives one token a round. Returns the rounds' scores and logits, where the options ask for them."""
    kept: dict[str, list[Tensor]] = {}
    if options.return_dict_in_generate:
        kept = {name: [] for name in ("scores", "logits") if getattr(options, f"output_{name}")}
    ids: Any = batch.ids
    live = dict(enumerate(requests))
    if hooks.streamer is not None:
        hooks.streamer.put(ids)
    preemptions: float = core.scheduler.preemptions
    while live:
        core.run(live.values())
        if core.scheduler.preemptions > preemptions:
            preemptions = math.inf
            warnings.warn(
                f"These {len(requests)} rows advance together, but the KV pool can't hold them all, so some are "
                "encoded again at every step. Give fewer rows, or raise batch_size or pa_num_blocks.",
                stacklevel=4,
            )
        logits = torch.zeros(len(requests), core.limits.vocabulary, dtype=torch.float32, device="cpu")
        scores: Any = logits.clone()
        tokens = torch.full((len(requests),), padding, device="cpu")
        for row, request in live.items():
            logits[row] = scores[row] = request.logits[-1]
            penalise(scores.numpy()[row], request.draw())
        if hooks.processors:
            processed = hooks.processors(ids.to(batch.device), scores.to(batch.device))
            scores = processed.detach().to("cpu", torch.float32, copy=True)
        for row, request in live.items():
            scores.numpy()[row] = warp(scores.numpy()[row], request.params)
            tokens[row] = token = pick(scores.numpy()[row], request.draw())
            core.append(request, token)
        ids = torch.cat((ids, tokens[:, None]), dim=1)
        for name, rounds in kept.items():
            rounds.append((scores if name == "scores" else logits).to(batch.device))
        if hooks.streamer is not None:
            hooks.streamer.put(tokens)
        seen_scores = tuple(kept["scores"]) if "scores" in kept else None
        stopped = hooks.criteria(ids.to(batch.device), seen_scores).tolist()
        for row in [row for row, request in live.items() if request.finish_reason or stopped[row]]:
            core.remove(live.pop(row))
    return {name: tuple(rounds) for name, rounds in kept.items()}
