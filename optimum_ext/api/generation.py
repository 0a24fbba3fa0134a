"""transformers' `generate`, on the engine."""

import math
import random
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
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

from ..engine.adapters import LoadedAdapter
from ..engine.core import EngineCore
from ..engine.executor import Want
from ..engine.request import Drafter, Request
from ..engine.sampling_params import SamplingParams
from ..errors import InputError
from ..ops.sampling import HostKernel
from ..runner.sampling import Scores, is_greedy
from .generation_options import GenerationOptions
from .inputs import FindImages, Images, PaddedBatch, as_output_field, extended
from .processors import RequestSampler


def new_seed() -> int:
    """A seed from torch's generator, so that torch.manual_seed makes a run repeat."""
    return int(torch.randint(2**62, (), device="cpu"))


@dataclass
class Hooks:
    """The caller's callbacks. Each but `prefix_allowed_tokens_fn` sees the whole batch at every step."""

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
    sampler: RequestSampler | None = None  # made at its first logits, since its tables are as long as the vocabulary


class Generation:
    """One call of `generate`. Rows join and leave the engine's batch freely, unless something must see every step."""

    def __init__(
        self, core: EngineCore, kernel: HostKernel | None, batch: PaddedBatch, options: GenerationOptions, hooks: Hooks
    ) -> None:
        self._core, self._kernel, self._options, self._hooks = core, kernel, options, hooks
        ids, mask = (each.repeat_interleave(options.num_return_sequences, 0) for each in (batch.ids, batch.mask))
        self._batch = PaddedBatch(ids, mask, batch.device)
        self._padding = options.pad_token_id if options.pad_token_id is not None else (*options.eos_token_id, 0)[0]
        wanted = {"scores": options.output_scores, "logits": options.output_logits}
        self._outputs: dict[str, list[Tensor]] = {  # a tensor a step
            name: [] for name in wanted if wanted[name] and options.return_dict_in_generate
        }

    def run(
        self,
        negative_prompts: list[list[int]],
        tokenizer: Any,
        drafter: Drafter | None,
        cache: Any,
        find_images: FindImages | None,
        adapters: list[LoadedAdapter | None],
    ) -> Any:
        """Make a Request for each row, step the engine until all have ended, and return what `generate` does."""
        batch, hooks, width = self._batch, self._hooks, self._batch.ids.shape[1]
        needs_logits = bool(hooks.processors or self._outputs or negative_prompts)
        in_lockstep = needs_logits or hooks.criteria or hooks.streamer is not None
        images: Images = getattr(cache, "images", ())  # a call that goes on from a cache needn't give those again
        if find_images:
            images = find_images(batch.prompts()[:: self._options.num_return_sequences])
        rows = self._new_rows(negative_prompts, needs_logits, tokenizer, drafter, images)
        for row in rows:
            for request in _requests_of([row]):
                request.adapter = adapters[row.index // self._options.num_return_sequences]
        if in_lockstep:
            self._pause_after(rows, 1)
        with self._core.owning(_requests_of(rows)):
            self._warn_if_cut_short(rows)
            ids = self._run_in_lockstep(rows) if in_lockstep else self._run_independently(rows)
        counts = torch.tensor([[len(row.request.new_tokens)] for row in rows], device="cpu")
        mask = torch.cat((batch.mask, torch.arange(ids.shape[1] - width, device="cpu") < counts), dim=1)
        cache = extended(
            cache, ids[:, :-1], mask[:, :-1], [row.request.images for row in rows]
        )  # the last token hasn't been fed to the model
        sequences: Any = ids.to(batch.device)
        if not self._options.return_dict_in_generate:
            return sequences
        from transformers.generation.utils import GenerateDecoderOnlyOutput  # late, as it imports torch's compiler

        outputs: dict[str, Any] = {name: tuple(steps) for name, steps in self._outputs.items()}
        return GenerateDecoderOnlyOutput(sequences, **outputs, **as_output_field(GenerateDecoderOnlyOutput, cache))

    def _new_rows(
        self,
        negative_prompts: list[list[int]],
        needs_logits: bool,
        tokenizer: Any,
        drafter: Drafter | None,
        images: Images,
    ) -> list[_Row]:
        options, hooks = self._options, self._hooks
        params, stops_at = options.sampling_params(self._batch.ids.shape[1]), _row_criterion(options, tokenizer)
        if RepetitionPenaltyLogitsProcessor in map(type, hooks.processors):  # in transformers it replaces the option
            params = params.model_copy(update={"repetition_penalty": 1.0})
        on_host = needs_logits or hooks.prefix_allowed_tokens_fn or options.changes_tokens(is_greedy(params))
        want = Want.LAST_LOGITS if on_host else Want.TOKEN
        shared = {"eos": options.eos_token_id, "want": want, "stops_at": stops_at, "drafter": drafter}
        seeds = random.Random(options.seed if options.seed is not None else new_seed() if options.do_sample else 0)
        rows = []
        for index, prompt in enumerate(self._batch.prompts()):
            runs = images[index // options.num_return_sequences] if any(images) else ()
            request = self._core.create(prompt, params, seed=seeds.getrandbits(63), images=runs, **shared)
            negative = self._negative_request(negative_prompts[index], request) if negative_prompts else None
            rows.append(_Row(index, request, negative))
        return rows

    def _negative_request(self, prompt: list[int], guided: Request) -> Request:
        count, longest = int(guided.max_length) - guided.prompt_length, self._core.limits.sequence_length
        if not 0 < len(prompt) <= longest - count:
            raise InputError(
                f"negative_prompt_ids has a row of {len(prompt)} tokens, but with {count} new ones "
                f"sequence_length={longest} leaves room for 1 to {longest - count}."
            )
        return self._core.create(prompt, SamplingParams(max_tokens=count), want=Want.LAST_LOGITS)

    def _warn_if_cut_short(self, rows: list[_Row]) -> None:
        asked, limit = self._options.new_tokens(self._batch.ids.shape[1]), self._core.limits.sequence_length
        longest = max(row.request.prompt_length for row in rows)
        if asked is not None and longest + asked > limit:
            warnings.warn(
                f"{asked} new tokens were asked for, but sequence_length={limit} leaves room for "
                f"{limit - longest} after a prompt of {longest}. The output stops there.",
                stacklevel=4,
            )

    def _run_independently(self, rows: list[_Row]) -> Tensor:
        if rows[0].request.want is Want.LAST_LOGITS:
            self._run_sampling_on_host(rows)
        else:
            self._core.run(_requests_of(rows))
        new = [row.request.new_tokens for row in rows]
        longest = max(map(len, new))
        padded = torch.tensor([tokens + [self._padding] * (longest - len(tokens)) for tokens in new], device="cpu")
        return torch.cat((self._batch.ids, padded), dim=1)

    def _run_sampling_on_host(self, rows: list[_Row]) -> None:
        """Each row gets its token as soon as it has logits, so the KV pool needs to hold only the rows in flight."""
        core, row_of = self._core, {row.request: row for row in rows}
        for awaited in row_of:
            while not awaited.finish_reason:
                with core.lock:
                    for request in filter(row_of.__contains__, core.admitted):
                        row = row_of[request]
                        while request.logits is not None and not request.finish_reason:  # more than once after a draft
                            core.append(request, self._sampler(row).sample(self._scores(row)))
                        if request.finish_reason:
                            row.sampler = None
                    core.step()
            if awaited.error:
                raise awaited.error

    def _run_in_lockstep(self, rows: list[_Row]) -> Tensor:
        """Every row gives one token a step, which the caller's hooks see."""
        core, hooks, live, done = self._core, self._hooks, rows, 0
        ids: Any = self._batch.ids
        if hooks.streamer is not None:
            hooks.streamer.put(ids)
        preemptions: float = core.stats.preemptions
        while live:
            requests = _requests_of(live)
            self._pause_after(live, done + 1)
            core.run(requests, length=done + 1)
            if len(requests) > 1 and core.stats.preemptions > preemptions:
                preemptions = math.inf
                warnings.warn(
                    f"These {len(_requests_of(rows))} rows advance together, but the KV pool can't hold them all, so "
                    "some are encoded again at every step. Give fewer rows, or raise batch_size or pa_num_blocks.",
                    stacklevel=4,
                )
            if requests[0].want is Want.LAST_LOGITS:
                self._sample_step(live, ids.to(self._batch.device))
            column = [self._padding] * len(rows)
            for row in live:
                column[row.index] = row.request.tokens[row.request.prompt_length + done]
            tokens, done = torch.tensor(column, device="cpu"), done + 1
            ids = torch.cat((ids, tokens[:, None]), dim=1)
            if hooks.streamer is not None:
                hooks.streamer.put(tokens)
            scores: Any = tuple(self._outputs["scores"]) if "scores" in self._outputs else None
            stopped = hooks.criteria(ids.to(self._batch.device), scores).tolist()
            ended = {row for row in live if stopped[row.index] or _has_ended(row.request, done)}
            for request in _requests_of(ended):
                core.remove(request)
            live = [row for row in live if row not in ended]
        return ids

    def _pause_after(self, rows: list[_Row], count: int) -> None:
        """Let the rows run to `count` new tokens, and one more if a step is launched before the last is read."""
        for request in _requests_of(rows):
            request.pause_at = request.prompt_length + count + self._core.limits.overlap

    def _sample_step(self, live: list[_Row], ids: Any) -> None:
        """Sample a token for each live row on the host, after the caller's processors have seen the whole batch."""
        logits = torch.zeros(len(ids), self._core.limits.vocabulary, dtype=torch.float32, device="cpu")
        scores: Any = logits.clone()
        for row in live:
            logits[row.index] = row.request.logits[0]
            scores.numpy()[row.index] = self._scores(row)
        if processors := self._hooks.processors:
            scores = processors(ids, scores.to(ids.device)).detach().to("cpu", torch.float32, copy=True)
        for row in live:
            token = self._sampler(row).sample(scores.numpy()[row.index], warps_in_place="scores" in self._outputs)
            for request in _requests_of([row]):
                self._core.append(request, token)
                if request.error:
                    raise request.error
        for name, steps in self._outputs.items():
            steps.append((scores if name == "scores" else logits).to(ids.device))

    def _sampler(self, row: _Row) -> RequestSampler:
        if row.sampler is None:
            is_constrained = self._hooks.prefix_allowed_tokens_fn is not None
            row.sampler = RequestSampler(
                self._options,
                row.request,
                self._core.limits,
                self._kernel,
                allowed_tokens=partial(self._allowed_tokens, row) if is_constrained else None,
                replaced={type(processor) for processor in self._hooks.processors},
                device=self._batch.device,
            )
        return row.sampler

    def _scores(self, row: _Row) -> Scores:
        """The next token's scores, as the caller's processors are to get them."""
        logits = row.request.logits[0]
        if row.negative:
            unconditional = row.negative.logits[0].log_softmax(-1)
            logits = self._options.guidance_scale * (logits.log_softmax(-1) - unconditional) + unconditional
        return self._sampler(row).process(logits.numpy())

    def _allowed_tokens(self, row: _Row, tokens: Tensor) -> list[int]:
        """The caller's function gets the prompt's index and the padded row, as it does from transformers."""
        assert self._hooks.prefix_allowed_tokens_fn is not None
        padded = torch.cat((self._batch.ids[row.index], tokens[row.request.prompt_length :])).to(self._batch.device)
        prompt_index = row.index // self._options.num_return_sequences
        allowed = self._hooks.prefix_allowed_tokens_fn(prompt_index, padded)
        if not len(allowed):
            raise InputError(
                f"prefix_allowed_tokens_fn allows no token after the {len(padded)} of prompt {prompt_index}. "
                "Have it return the EOS token to end a row."
            )
        return allowed


def _row_criterion(options: GenerationOptions, tokenizer: Any) -> Callable[[list[int]], bool] | None:
    """A test of a row's tokens for the options that stop it whatever the other rows do."""
    criteria: Any = StoppingCriteriaList([] if options.max_time is None else [MaxTimeCriteria(options.max_time)])
    if options.stop_strings:
        if tokenizer is None:
            raise InputError("stop_strings needs a tokenizer, and this model has none. Pass tokenizer=.")
        criteria.append(StopStringCriteria(tokenizer, list(options.stop_strings)))
    return (lambda tokens: bool(criteria(torch.tensor([tokens], device="cpu"), None))) if criteria else None


def _requests_of(rows: Iterable[_Row]) -> list[Request]:
    return [request for row in rows for request in (row.request, row.negative) if request]


def _has_ended(request: Request, done: int) -> bool:
    """Whether a request's last token is among its first `done`. With drafts it may be ahead of the other rows."""
    return request.finish_reason in ("stop", "length") and len(request.tokens) == request.prompt_length + done
