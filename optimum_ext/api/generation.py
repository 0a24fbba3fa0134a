"""transformers' `generate`, on the engine."""

import math
import random
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MaxTimeCriteria,
    RepetitionPenaltyLogitsProcessor,
    StoppingCriteriaList,
    StopStringCriteria,
)

from ..engine.core import EngineCore
from ..engine.executor import Limits, Want
from ..engine.request import Drafter, Request
from ..engine.sampling_params import SamplingParams
from ..errors import InputError
from ..ops.sampling import HostKernel
from ..runner.sampling import Scores, is_greedy
from .generation_options import GenerationOptions
from .inputs import PaddedBatch
from .processors import RequestSampler
from .token_cache import as_output_field, extended


def new_seed() -> int:
    """From torch's generator, so that torch.manual_seed makes a run repeat."""
    return int(torch.randint(2**62, (), device="cpu"))


@dataclass
class Hooks:
    """The caller's code. All of it but `prefix_allowed_tokens_fn` sees the whole batch at every step."""

    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    streamer: Any
    prefix_allowed_tokens_fn: Callable[[int, Tensor], list[int]] | None


@dataclass(eq=False)
class _Row:
    """One sequence that is being generated."""

    index: int  # in the batch
    request: Request
    negative: Request | None  # under guidance, the same new tokens after the negative prompt
    batch: PaddedBatch
    options: GenerationOptions
    hooks: Hooks
    limits: Limits
    kernel: HostKernel | None

    @property
    def requests(self) -> list[Request]:
        return [self.request, self.negative] if self.negative else [self.request]

    @cached_property
    def sampler(self) -> RequestSampler:
        """Made when the row has its first logits, so that rows which wait their turn take no memory for one."""
        return RequestSampler(
            self.options,
            self.request,
            self.limits,
            self.kernel,
            allowed_tokens=self._allowed_tokens if self.hooks.prefix_allowed_tokens_fn else None,
            replaced={type(processor) for processor in self.hooks.processors},
            device=self.batch.device,
        )

    def scores(self) -> Scores:
        """The next token's scores, as the caller's processors are to get them."""
        logits = self.request.logits[0]
        if self.negative:
            unconditional = self.negative.logits[0].log_softmax(-1)
            logits = self.options.guidance_scale * (logits.log_softmax(-1) - unconditional) + unconditional
        return self.sampler.process(logits.numpy())

    def _allowed_tokens(self, tokens: Tensor) -> list[int]:
        """The caller's function gets the prompt's index and the padded row, as it does from transformers."""
        assert self.hooks.prefix_allowed_tokens_fn is not None
        padded = torch.cat((self.batch.ids[self.index], tokens[self.request.prompt_length :])).to(self.batch.device)
        prompt_index = self.index // self.options.num_return_sequences
        allowed = self.hooks.prefix_allowed_tokens_fn(prompt_index, padded)
        if not len(allowed):
            raise InputError(
                f"prefix_allowed_tokens_fn allows no token after the {len(padded)} of prompt {prompt_index}. "
                "Have it return the EOS token to end a row."
            )
        return allowed


def _row_criterion(options: GenerationOptions, tokenizer: Any) -> Callable[[list[int]], bool] | None:
    """The options that stop a row whatever the others do."""
    criteria: Any = StoppingCriteriaList([] if options.max_time is None else [MaxTimeCriteria(options.max_time)])
    if options.stop_strings:
        if tokenizer is None:
            raise InputError("stop_strings needs a tokenizer, and this model has none. Pass tokenizer=.")
        criteria.append(StopStringCriteria(tokenizer, list(options.stop_strings)))
    return (lambda tokens: bool(criteria(torch.tensor([tokens], device="cpu"), None))) if criteria else None


def generate(
    core: EngineCore,
    batch: PaddedBatch,
    negative_prompts: list[list[int]],
    options: GenerationOptions,
    hooks: Hooks,
    tokenizer: Any,
    drafter: Drafter | None,
    cache: Any,
    kernel: HostKernel | None,
) -> Any:
    """Rows run freely, joining and leaving the engine's batch, unless something must see them all at each step."""
    batch, width = batch.repeated(options.num_return_sequences), batch.ids.shape[1]
    kept = [
        name for name in ("scores", "logits") if getattr(options, f"output_{name}")
    ] * options.return_dict_in_generate
    params, stops_at = options.sampling_params(width), _row_criterion(options, tokenizer)
    if RepetitionPenaltyLogitsProcessor in map(type, hooks.processors):  # it replaces the option, as in transformers
        params = params.model_copy(update={"repetition_penalty": 1.0})
    shares_logits = bool(hooks.processors or kept or negative_prompts)
    on_host = shares_logits or hooks.prefix_allowed_tokens_fn or options.changes_tokens(is_greedy(params))
    in_step = shares_logits or bool(hooks.criteria) or hooks.streamer is not None
    seeds = random.Random(options.seed if options.seed is not None else new_seed() if options.do_sample else 0)
    padding = options.pad_token_id if options.pad_token_id is not None else (*options.eos_token_id, 0)[0]
    want = Want.LAST_LOGITS if on_host else Want.TOKEN
    shared = {"eos": options.eos_token_id, "want": want, "stops_at": stops_at, "drafter": drafter}
    rows = []
    for index, prompt in enumerate(batch.prompts()):
        request = core.create(prompt, params, seed=seeds.getrandbits(63), **shared)
        negative = _negative_request(core, negative_prompts[index], request) if negative_prompts else None
        rows.append(_Row(index, request, negative, batch, options, hooks, core.limits, kernel))

    steps: dict[str, list[Tensor]] = {name: [] for name in kept}
    requests = _requests_of(rows)
    if in_step:
        _let_run(core, requests, 1)
    with core.owning(requests):
        _warn_if_cut_short([row.request for row in rows], options.new_tokens(width), core.limits.sequence_length)
        ids = _run_in_step(core, rows, batch, hooks, padding, steps) if in_step else _run(core, rows, batch, padding)
    counts = torch.tensor([[len(row.request.new_tokens)] for row in rows], device="cpu")
    mask = torch.cat((batch.mask, torch.arange(ids.shape[1] - width, device="cpu") < counts), dim=1)
    cache = extended(cache, ids[:, :-1], mask[:, :-1])  # the last token hasn't been fed to the model
    sequences: Any = ids.to(batch.device)
    if not options.return_dict_in_generate:
        return sequences
    from transformers.generation.utils import GenerateDecoderOnlyOutput  # late, as it imports torch's compiler

    rounds: dict[str, Any] = {name: tuple(tensors) for name, tensors in steps.items()}
    return GenerateDecoderOnlyOutput(sequences, **rounds, **as_output_field(GenerateDecoderOnlyOutput, cache))


def _requests_of(rows: Iterable[_Row]) -> list[Request]:
    return [request for row in rows for request in row.requests]


def _negative_request(core: EngineCore, prompt: list[int], guided: Request) -> Request:
    count, longest = int(guided.max_length) - guided.prompt_length, core.limits.sequence_length
    if not 0 < len(prompt) <= longest - count:
        raise InputError(
            f"negative_prompt_ids has a row of {len(prompt)} tokens, but with {count} new ones "
            f"sequence_length={longest} leaves room for 1 to {longest - count}."
        )
    return core.create(prompt, SamplingParams(max_tokens=count), want=Want.LAST_LOGITS)


def _run(core: EngineCore, rows: list[_Row], batch: PaddedBatch, padding: int) -> Tensor:
    requests = _requests_of(rows)
    if requests[0].want is Want.LAST_LOGITS:
        _run_sampling_on_host(core, rows)
    else:
        core.run(requests)
    new = [request.new_tokens for request in requests]
    longest = max(map(len, new))
    padded = torch.tensor([tokens + [padding] * (longest - len(tokens)) for tokens in new], device="cpu")
    return torch.cat((batch.ids, padded), dim=1)


def _run_sampling_on_host(core: EngineCore, rows: list[_Row]) -> None:
    """Each row gets its token as soon as it has logits, so the KV pool needs to hold only the rows in flight."""
    row_of = {row.request: row for row in rows}
    for awaited in row_of:
        while not awaited.finish_reason:
            with core.lock:
                for request in filter(row_of.__contains__, core.admitted):
                    row = row_of[request]
                    while request.logits is not None and not request.finish_reason:  # more than once after a draft
                        core.append(request, row.sampler.sample(row.scores()))
                    if request.finish_reason:
                        vars(row).pop("sampler", None)  # its tables are as long as the vocabulary
                core.step()
        if awaited.error:
            raise awaited.error


def _warn_if_cut_short(requests: list[Request], asked: int | None, sequence_length: int) -> None:
    longest = max(request.prompt_length for request in requests)
    if asked is not None and longest + asked > sequence_length:
        warnings.warn(
            f"{asked} new tokens were asked for, but sequence_length={sequence_length} leaves room for "
            f"{sequence_length - longest} after a prompt of {longest}. The output stops there.",
            stacklevel=4,
        )


def _let_run(core: EngineCore, requests: Iterable[Request], count: int) -> None:
    """Up to so many new tokens, and one more for a step that is launched before they are read."""
    for request in requests:
        request.pause_at = request.prompt_length + count + core.limits.overlap


def _run_in_step(
    core: EngineCore, rows: list[_Row], batch: PaddedBatch, hooks: Hooks, padding: int, kept: dict[str, list[Tensor]]
) -> Tensor:
    """Every row gives one token a round. `kept` gets the rounds' scores and logits, where it has those keys."""
    ids: Any = batch.ids
    live, done = rows, 0
    if hooks.streamer is not None:
        hooks.streamer.put(ids)
    preemptions: float = core.stats.preemptions
    while live:
        requests = _requests_of(live)
        _let_run(core, requests, done + 1)
        core.run(requests, length=done + 1)
        if len(requests) > 1 and core.stats.preemptions > preemptions:
            preemptions = math.inf
            warnings.warn(
                f"These {len(_requests_of(rows))} rows advance together, but the KV pool can't hold them all, so some "
                "are encoded again at every step. Give fewer rows, or raise batch_size or pa_num_blocks.",
                stacklevel=4,
            )
        if requests[0].want is Want.LAST_LOGITS:
            _sample_round(core, live, ids.to(batch.device), hooks, kept)
        column = [padding] * len(rows)
        for row in live:
            column[row.index] = row.request.tokens[row.request.prompt_length + done]
        tokens, done = torch.tensor(column, device="cpu"), done + 1
        ids = torch.cat((ids, tokens[:, None]), dim=1)
        if hooks.streamer is not None:
            hooks.streamer.put(tokens)
        seen_scores: Any = tuple(kept["scores"]) if "scores" in kept else None
        stopped = hooks.criteria(ids.to(batch.device), seen_scores).tolist()
        ended = {row for row in live if stopped[row.index] or _has_ended(row.request, done)}
        for request in _requests_of(ended):
            core.remove(request)
        live = [row for row in live if row not in ended]
    return ids


def _has_ended(request: Request, done: int) -> bool:
    """Whether its last token is among the first `done`. With drafts it may be ahead of the other rows."""
    return request.finish_reason in ("stop", "length") and len(request.tokens) == request.prompt_length + done


def _sample_round(core: EngineCore, live: list[_Row], ids: Any, hooks: Hooks, kept: dict[str, list[Tensor]]) -> None:
    """Sample a token for each live row on the host, after the caller's processors have seen the whole batch."""
    logits = torch.zeros(len(ids), core.limits.vocabulary, dtype=torch.float32, device="cpu")
    scores: Any = logits.clone()
    for row in live:
        logits[row.index] = row.request.logits[0]
        scores.numpy()[row.index] = row.scores()
    if hooks.processors:
        scores = hooks.processors(ids, scores.to(ids.device)).detach().to("cpu", torch.float32, copy=True)
    for row in live:
        token = row.sampler.sample(scores.numpy()[row.index], warps_in_place="scores" in kept)
        for request in row.requests:
            core.append(request, token)
            if request.error:
                raise request.error
    for name, rounds in kept.items():
        rounds.append((scores if name == "scores" else logits).to(ids.device))
