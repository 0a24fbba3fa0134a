"""Sampling a request's tokens on the host, with transformers' logits processors in transformers' order."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from ..chat.constraints import Mask
from ..chat.grammars import GrammarError
from ..engine.admission import check_tokens
from ..engine.executor import Limits, RowResult
from ..engine.request import HostSampler, Request
from ..engine.sampling_params import SamplingParams
from ..errors import OptimumExtError, UnsupportedSettingError
from ..ops.sampling import HostKernel
from ..runner.sampling import Scores, can_sample, check_best_score, is_greedy, logprobs_of, penalise, sample, warp
from .generation_options import ProcessorOptions

Processor = Callable[[Any, Any], Tensor]  # from token ids, [1, length], and scores, [1, vocabulary], to new scores

_HOST = torch.device("cpu")


class RequestSampler:
    """Samples one request's tokens. The processors see that request's tokens alone, with no padding.

    `process` and `sample` are separate because the caller's processors run between them.
    """

    def __init__(
        self,
        options: ProcessorOptions,
        request: Request,
        limits: Limits,
        kernel: HostKernel | None,
        *,
        allowed_tokens: Callable[[Tensor], list[int]] | None = None,
        replaced: Collection[type] = (),
        device: torch.device = _HOST,
    ) -> None:
        """`allowed_tokens` gives the tokens that may follow a sequence. Processors of the `replaced` classes are left
        out, since the caller gives some. A watermark is made on `device`, whose random numbers a detector uses.
        """
        for name, tokens in options.named_tokens().items():
            check_tokens(tokens, name, limits)
        self._request, self._kernel, greedy = request, kernel, is_greedy(request.params)
        self._filters = SamplingParams(**request.params.model_dump(include={"temperature", "top_k", "top_p", "min_p"}))
        self._unfiltered = SamplingParams(temperature=0 if greedy else 1)
        self._biases, self._constraints = (
            [processor for processor in stage if type(processor) not in replaced]
            for stage in (_biases(options, request), _constraints(options, request, allowed_tokens))
        )
        self._top_h = [] if greedy or options.top_h is None else [_top_h(options.top_h)]  # it comes before top-k
        self._last = [] if greedy else list(_last_filters(options))
        if options.watermarking_config is not None:
            watermark = options.watermarking_config.construct_processor(limits.vocabulary, device)
            self._last.append(lambda ids, scores: watermark(ids.to(device), scores.to(device)).cpu())
        if options.renormalize_logits:
            self._last.append(transformers.LogitNormalization())

    def process(self, logits: Scores) -> Scores:
        """Apply the biases, penalties and constraints."""
        scores = penalise(self._apply(self._biases, logits), self._request.sampling_state())
        return self._apply(self._constraints, scores)

    def sample(self, scores: Scores, warps_in_place: bool = False) -> int:
        """Sample a token under the temperature, filters and watermark, which `warps_in_place` applies to `scores`."""
        state, warped = self._request.sampling_state()._replace(params=self._filters), scores
        if self._top_h or self._last:
            check_best_score(float(scores.max()), len(state.tokens))
        if self._top_h:
            warped = self._apply(self._top_h, scores / np.float32(state.params.temperature))
            state = state._replace(params=state.params.model_copy(update={"temperature": 1.0}))
        if self._last:
            warped, state = self._apply(self._last, warp(warped, state)), state._replace(params=self._unfiltered)
        result = sample(warped[None], state, kernel=self._kernel)
        if result.error:
            raise result.error
        if warps_in_place:
            scores[:] = warp(warped, state)
        return result.tokens[0]

    def _apply(self, processors: Sequence[Processor], scores: Scores) -> Scores:
        if not processors:
            return scores
        ids, result = torch.tensor([self._request.tokens], device=_HOST), torch.from_numpy(scores)[None]
        for processor in processors:
            result = processor(ids, result)
        return result[0].numpy()


class CheckpointSampler:
    """Samples one of the engine's requests under the processors that its checkpoint's generation config asks for."""

    def __init__(self, options: ProcessorOptions, min_tokens: int, limits: Limits, kernel: HostKernel | None) -> None:
        self._options, self._min_tokens, self._limits, self._kernel = options, min_tokens, limits, kernel
        self._sampler: RequestSampler | None = None  # made at the first token, once the request's length is settled

    def __call__(self, request: Request, allowed: NDArray[np.bool_] | None = None) -> RowResult:
        """The token after `request.logits[0]`. The processors are skipped if they rule out all that is `allowed`."""
        logits = request.logits[0].numpy()
        try:
            if self._sampler is None:
                self._sampler = RequestSampler(self._options, request, self._limits, self._kernel)
            scores = self._sampler.process(logits)
            if len(request.tokens) - request.prompt_length < self._min_tokens:
                scores = np.where(np.isin(np.arange(len(scores)), request.eos), -np.inf, scores)
            if allowed is not None:
                scores = np.where(allowed, scores, -np.inf)
                if not can_sample(scores.max()):
                    scores = np.where(allowed, penalise(logits, request.sampling_state()), -np.inf)
            token = self._sampler.sample(scores)
        except OptimumExtError as error:
            return RowResult(error=error)
        count = request.params.logprobs
        return RowResult([token], [] if count is None else [logprobs_of(logits, token, count)])


class MaskedSampler:
    """Samples one of the engine's requests among the tokens that all of its masks allow."""

    def __init__(self, masks: Sequence[Mask], inner: CheckpointSampler | None, kernel: HostKernel | None) -> None:
        self._masks, self._inner, self._kernel = masks, inner, kernel

    def __call__(self, request: Request) -> RowResult:
        try:
            allowed = np.logical_and.reduce([mask.allowed(request.tokens) for mask in self._masks])
            if not allowed.any():
                raise GrammarError("it leaves no token to go on with", self._masks[0].field)
        except GrammarError as error:
            return RowResult(error=error)
        if self._inner:
            return self._inner(request, allowed)
        return sample(request.logits[:1].numpy(), request.sampling_state(), allowed=allowed, kernel=self._kernel)


def host_sampler(
    limits: Limits,
    kernel: HostKernel | None,
    values: Mapping[str, Any],
    prompt: Sequence[int],
    params: SamplingParams,
    masks: Sequence[Mask],
) -> HostSampler | None:
    """A sampler for one request, or None if it has no masks and the checkpoint asks for nothing beyond `params`.

    `values` are what `engine_defaults` gives, and `params` have been completed from them.
    """
    given = {name: values[name] for name in ProcessorOptions.model_fields if values.get(name) is not None}
    options, min_tokens, sampler = ProcessorOptions(**given), 0, None
    if values.get("min_new_tokens") is None and "min_length" in values:
        min_tokens = (values["min_length"] or 0) - len(prompt)
    if options.changes_tokens(is_greedy(params)) or min_tokens > params.min_tokens:
        sampler = CheckpointSampler(options, min_tokens, limits, kernel)
    return MaskedSampler(masks, sampler, kernel) if masks else sampler


def _prompt(request: Request) -> Any:
    return torch.tensor([request.tokens[: request.prompt_length]], device=_HOST)


def _biases(options: ProcessorOptions, request: Request) -> Iterator[Processor]:
    """The processors that come before the repetition penalty."""
    if options.sequence_bias:
        biases: Any = {tuple(tokens): bias for tokens, bias in options.sequence_bias}
        yield transformers.SequenceBiasLogitsProcessor(biases)
    if options.encoder_repetition_penalty != 1:
        yield transformers.EncoderRepetitionPenaltyLogitsProcessor(options.encoder_repetition_penalty, _prompt(request))


def _constraints(
    options: ProcessorOptions, request: Request, allowed_tokens: Callable[[Tensor], list[int]] | None
) -> Iterator[Processor]:
    """The processors that come after the repetition penalty and the minimum length."""
    eos, start = list(request.eos), request.prompt_length
    if options.no_repeat_ngram_size > 0:
        yield transformers.NoRepeatNGramLogitsProcessor(options.no_repeat_ngram_size)
    if options.encoder_no_repeat_ngram_size > 0:
        yield transformers.EncoderNoRepeatNGramLogitsProcessor(options.encoder_no_repeat_ngram_size, _prompt(request))
    # transformers never bans a lone EOS.
    if bad_words := [word for word in options.bad_words_ids if len(word) > 1 or word[0] not in eos]:
        yield transformers.NoBadWordsLogitsProcessor(bad_words)
    if allowed_tokens is not None:
        yield transformers.PrefixConstrainedLogitsProcessor(lambda _, ids: allowed_tokens(ids), num_beams=1)
    if options.forced_bos_token_id is not None:
        yield transformers.ForcedBOSTokenLogitsProcessor(options.forced_bos_token_id)
    if options.forced_eos_token_id:
        yield transformers.ForcedEOSTokenLogitsProcessor(int(request.max_length), list(options.forced_eos_token_id))
    if options.remove_invalid_values:
        yield transformers.InfNanRemoveLogitsProcessor()
    if options.exponential_decay_length_penalty and eos:
        yield transformers.ExponentialDecayLengthPenalty(options.exponential_decay_length_penalty, eos, start)
    if options.suppress_tokens:
        yield transformers.SuppressTokensLogitsProcessor(options.suppress_tokens)
    if options.begin_suppress_tokens:
        begin = 2 if start == 1 and options.forced_bos_token_id is not None else start  # after the forced BOS
        yield transformers.SuppressTokensAtBeginLogitsProcessor(options.begin_suppress_tokens, begin)


def _top_h(top_h: float) -> Processor:
    if not hasattr(transformers, "TopHLogitsWarper"):
        raise UnsupportedSettingError(
            f"top_h={top_h} needs transformers 5, but {transformers.__version__} is installed. "
            "Upgrade it, or use top_h=None."
        )
    return transformers.TopHLogitsWarper(top_h)


def _last_filters(options: ProcessorOptions) -> Iterator[Processor]:
    """The filters that come after min-p."""
    if options.typical_p < 1:
        yield transformers.TypicalLogitsWarper(options.typical_p)
    if 0 < options.epsilon_cutoff < 1:
        yield transformers.EpsilonLogitsWarper(options.epsilon_cutoff)
    if 0 < options.eta_cutoff < 1:
        yield transformers.EtaLogitsWarper(options.eta_cutoff)
