"""transformers' `generate`, on the engine."""

import math
import random
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, MaxTimeCriteria, StoppingCriteriaList, StopStringCriteria
from transformers.generation.utils import GenerateDecoderOnlyOutput

from ..engine.core import Core
from ..engine.executor import Want
from ..engine.request import Drafter, Request
from ..errors import IncompatibleConfigError, InputError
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


def generate(
    core: Core,
    batch: PaddedBatch,
    options: GenerationOptions,
    hooks: Hooks,
    tokenizer: Any,
    drafter: Drafter | None,
    has_logits: bool,
) -> Any:
    """Rows run freely, joining and leaving the engine's batch, unless something must see them all at each step."""
    batch, width = batch.repeated(options.num_return_sequences), batch.ids.shape[1]
    kept = [
        name for name in ("scores", "logits") if getattr(options, f"output_{name}")
    ] * options.return_dict_in_generate
    if (hooks.processors or kept) and not has_logits:
        raise IncompatibleConfigError(
            f"{f'output_{kept[0]}' if kept else 'logits_processor'} needs the logits, which on_device_sampling=True "
            "leaves on the device. Load the model with output_logits=True."
        )
    want = Want.LAST_LOGITS if hooks.processors or kept else Want.TOKEN
    in_step = bool(want is Want.LAST_LOGITS or hooks.criteria or hooks.streamer is not None)
    seeds = random.Random(options.seed if options.seed is not None else new_seed() if options.do_sample else 0)
    padding = options.pad_token_id if options.pad_token_id is not None else (*options.eos_token_id, 0)[0]
    params, stops_at = options.sampling_params(width), _row_criterion(options, tokenizer)
    shared = {"eos": options.eos_token_id, "want": want, "stops_at": stops_at, "drafter": drafter}
    requests = [core.create(prompt, params, seed=seeds.getrandbits(63), **shared) for prompt in batch.prompts()]

    steps: dict[str, list[Tensor]] = {name: [] for name in kept}
    if in_step:
        _let_run(core, requests, 1)
    with core.owning(requests):
        _warn_if_cut_short(requests, options.new_tokens(width), core.limits.sequence_length)
        ids = (
            _run_in_step(core, requests, batch, hooks, padding, steps)
            if in_step
            else _run(core, requests, batch, padding)
        )
    sequences: Any = ids.to(batch.device)
    if not options.return_dict_in_generate:
        return sequences
    rounds: dict[str, Any] = {name: tuple(tensors) for name, tensors in steps.items()}
    return GenerateDecoderOnlyOutput(sequences, **rounds)


def _run(core: Core, requests: list[Request], batch: PaddedBatch, padding: int) -> Tensor:
    core.run(requests)
    new = [request.new_tokens for request in requests]
    longest = max(map(len, new))
    padded = torch.tensor([tokens + [padding] * (longest - len(tokens)) for tokens in new], device="cpu")
    return torch.cat((batch.ids, padded), dim=1)


def _warn_if_cut_short(requests: list[Request], asked: int | None, sequence_length: int) -> None:
    longest = max(request.prompt_length for request in requests)
    if asked is not None and longest + asked > sequence_length:
        warnings.warn(
            f"{asked} new tokens were asked for, but sequence_length={sequence_length} leaves room for "
            f"{sequence_length - longest} after a prompt of {longest}. The output stops there.",
            stacklevel=4,
        )


def _let_run(core: Core, requests: Iterable[Request], count: int) -> None:
    """Up to so many new tokens, and one more for a step that is launched before they are read."""
    for request in requests:
        request.pause_at = request.prompt_length + count + core.limits.overlap


def _run_in_step(
    core: Core, requests: list[Request], batch: PaddedBatch, hooks: Hooks, padding: int, kept: dict[str, list[Tensor]]
) -> Tensor:
    """Every row gives one token a round. `kept` gets the rounds' scores and logits, where it has those keys."""
    ids: Any = batch.ids
    live, done = dict(enumerate(requests)), 0
    if hooks.streamer is not None:
        hooks.streamer.put(ids)
    preemptions: float = core.stats.preemptions
    while live:
        _let_run(core, live.values(), done + 1)
        core.run(live.values(), length=done + 1)
        if len(live) > 1 and core.stats.preemptions > preemptions:
            preemptions = math.inf
            warnings.warn(
                f"These {len(requests)} rows advance together, but the KV pool can't hold them all, so some are "
                "encoded again at every step. Give fewer rows, or raise batch_size or pa_num_blocks.",
                stacklevel=4,
            )
        if requests[0].want is Want.LAST_LOGITS:
            _draw_on_host(core, live, ids.to(batch.device), hooks, kept)
        column = [
            live[row].tokens[live[row].prompt_length + done] if row in live else padding for row in range(len(ids))
        ]
        tokens, done = torch.tensor(column, device="cpu"), done + 1
        ids = torch.cat((ids, tokens[:, None]), dim=1)
        if hooks.streamer is not None:
            hooks.streamer.put(tokens)
        seen_scores: Any = tuple(kept["scores"]) if "scores" in kept else None
        stopped = hooks.criteria(ids.to(batch.device), seen_scores).tolist()
        for row, request in list(live.items()):
            has_ended = request.finish_reason in ("stop", "length")
            if stopped[row] or (has_ended and len(request.tokens) == request.prompt_length + done):
                core.remove(live.pop(row))
    return ids


def _draw_on_host(core: Core, live: dict[int, Request], ids: Any, hooks: Hooks, kept: dict[str, list[Tensor]]) -> None:
    logits = torch.zeros(len(ids), core.limits.vocabulary, dtype=torch.float32, device="cpu")
    scores: Any = logits.clone()
    for row, request in live.items():
        logits[row] = request.logits[0]
        scores.numpy()[row] = penalise(logits.numpy()[row], request.draw())
    if hooks.processors:
        scores = hooks.processors(ids, scores.to(ids.device)).detach().to("cpu", torch.float32, copy=True)
    for row, request in live.items():
        core.append(request, pick(scores.numpy()[row], request.draw()))
        if request.error:
            raise request.error
        if "scores" in kept:
            scores.numpy()[row] = warp(scores.numpy()[row], request.params)
    for name, rounds in kept.items():
        rounds.append((scores if name == "scores" else logits).to(ids.device))
