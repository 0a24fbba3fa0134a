"""Checking a model: its real graphs, teacher-forced through the scheduler, against a reference."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._progress import logger, track
from ..configs.tasks import FEATURE_EXTRACTION
from ..engine.executor import Limits, Want
from ..engine.images import ImageRun
from ..engine.request import Request
from ..engine.sampling_params import SamplingParams
from ..errors import CheckpointError, InputError, ValidationError
from ..runner.loading import LoadedModel
from ..runner.model_runner import Spans, limits_of
from ..runner.readouts import Text, TextRunner
from ..runner.sampling import sample
from .comparison import Comparison, Report
from .reference import Case, Reference, token_types_of
from .sources import CheckpointLocation, find_reference, fit_reference, load_reference
from .transformers_model import NoReferenceError, side_by_side

_WEAK_TOLERANCE = 0.5


def verify(
    loaded: LoadedModel, tokenizer: Any, given: CheckpointLocation, max_length: int, atol: float | None
) -> Report:
    """Run the whole check, on sequences of up to `max_length`. It is an error to have no reference."""
    if isinstance(max_length, bool) or not isinstance(max_length, int) or max_length < 1:
        raise InputError(f"max_length={max_length!r} is not valid: it should be a whole number from 1 up.")
    try:
        return compare(loaded, find_reference(loaded.plan, tokenizer, given, max_length), atol)
    except NoReferenceError as cause:
        raise CheckpointError(f"{loaded.plan.source.label} can't be verified: {cause}.") from cause


def check_programs(loaded: LoadedModel) -> None:
    """Hold an artifact's programs to its reference logits, if the back end has yet to see them pass here."""
    plan = loaded.plan
    if not plan.source.manifest or loaded.backend.has_passed(loaded.weights.digest):
        return
    if reference := fit_reference(plan, load_reference(plan)):
        advice = " Run verify for more; disable_validation=True loads it all the same."
        logger.info("%s", compare(loaded, reference, None, advice))
    else:
        warnings.warn(
            f"{plan.source.label} keeps no reference logits for these settings, so its programs are unchecked on "
            "this device. Run verify.",
            stacklevel=2,
        )


def compare(loaded: LoadedModel, reference: Reference, atol: float | None, advice: str = "") -> Report:
    """Compare a model with a reference, and raise ValidationError, which ends with `advice`, if they differ.

    `atol` bounds every logit's error, in place of the tolerances that follow from the dtype.
    """
    config, backend = loaded.plan.config, loaded.backend
    runs_programs = backend.fixed_shapes and backend.can_run  # which have one KV pool, and show no hidden states
    if runs_programs:
        reference = reference.logits_alone(loaded.plan.decoder)
    capped = loaded.with_settings(is_prefix_caching=False, async_mode=False)  # every token is to be seen
    dropless, comparison = capped.with_settings(capacity_factor=None), Comparison(reference, loaded.plan.decoder)
    cases, dropped_share = [case for case in reference.probe.cases if not case.undropped], None
    longest = max(map(len, reference.probe.sequences))
    limits = _limits_for(dropless, longest)
    at_once = limits.pages // limits.pages_for(longest)
    with loaded.borrowed() if runs_programs else nullcontext():
        for first in track(range(0, len(cases), at_once), "Checking logits"):
            run = _Run(dropless, reference, comparison)
            (run.force if config.generates else run.encode)(cases[first : first + at_once])
        for case in reference.probe.cases[len(cases) :]:
            dropped_share = _Run(capped, reference, comparison).encode_capped(case)
        report = comparison.report(dropped_share)
        if atol is not None:
            report = report.held_to(atol)
        if not report.passed:
            raise ValidationError(f"{report}{advice}", report)
        if config.on_device_sampling:
            _check_sampling_head(dropless, reference.probe.sequences[cases[0].sequence][: cases[0].prompt], advice)
    if report.tolerance > _WEAK_TOLERANCE and atol is None:
        is_int8 = config.kv_cache_dtype or {config.quantization, config.expert_quantization} & {"int8", "int4"}
        warnings.warn(
            f"Rounding to {'int8' if is_int8 else reference.dtype} changes this model's logits so much, in "
            "transformers too, that the check says little. Use torch_dtype='float32' for a sharp one"
            f"{', in verify, with enforce_eager=True and no kv_cache_dtype' if is_int8 else ''}.",
            stacklevel=4,
        )
    backend.record_pass(loaded.weights.digest)
    return report


def _limits_for(loaded: LoadedModel, longest: int) -> Limits:
    """A check's limits, with pages for a batch of the longest sequence or for as many as memory holds."""
    limits = limits_of(loaded.plan)
    pages = limits.batch_size * limits.pages_for(longest)
    if loaded.room is not None:
        pages = min(pages, max(loaded.room, limits.pages_for(longest)))
    return replace(limits, pages=pages, sequence_length=longest + 1, prefill_only=False)  # the last token isn't run


def _check_sampling_head(loaded: LoadedModel, prompt: list[int], advice: str) -> None:
    """Compare a token that the device samples with the one that the host samples from the same logits."""
    core = loaded.new_core(_limits_for(loaded, len(prompt)))
    penalties: dict[str, Any] = {"repetition_penalty": 1.3, "logit_bias": {prompt[0]: 1.0}}
    params = SamplingParams(max_tokens=1, temperature=0.9, top_p=0.95, logprobs=0, **penalties)
    device, host = (core.create(prompt, params, want=want) for want in (Want.TOKEN, Want.LAST_LOGITS))
    for request in (device, host):  # each alone, so that both take the same kernels
        core.add([request])
        core.run([request])
    expected = sample(host.logits.numpy(), host.sampling_state())
    core.close()
    (sampled,), (wanted,) = device.logprobs, expected.logprobs
    if sampled.keys() != wanted.keys() or any(not abs(sampled[token] - wanted[token]) < 1e-3 for token in sampled):
        raise ValidationError(
            f"On-device sampling gives {sampled}, as a token and its log-probability, but the host {wanted}. "
            f"Use on_device_sampling=False.{advice}"
        )


class _Run:
    """Runs some cases in one batch, on the model's graphs and weights but in a new, empty KV pool."""

    def __init__(self, loaded: LoadedModel, reference: Reference, comparison: Comparison) -> None:
        self._sequences, self._comparison = reference.probe.sequences, comparison
        self._loaded, self._images = loaded, reference.probe.images
        self._core = loaded.new_core(_limits_for(loaded, max(map(len, self._sequences))), self._hook)
        self._cases: dict[Request, Case] = {}

    def force(self, cases: Sequence[Case]) -> None:
        """Teacher-force the cases: after each step's logits, feed the sequence's next token."""
        for case in cases:
            self._add(case, Want.LAST_LOGITS)
        while self._cases:
            self._core.run(self._cases)
            for request, case in list(self._cases.items()):
                self._comparison.see_logits(case, request.logits)
                if len(request.tokens) < case.prompt + case.steps:
                    self._core.append(request, self._sequences[case.sequence][len(request.tokens)])
                else:
                    self._core.remove(request)
                    del self._cases[request]
        self._core.close()

    def encode(self, cases: Sequence[Case]) -> None:
        """Run the cases of a task that generates nothing."""
        decoder, readout = self._loaded.plan.decoder, self._loaded.readout
        runner = TextRunner(self._core, decoder)
        texts = [Text(self._sequences[case.sequence], token_types_of(decoder, case.prompt)) for case in cases]
        self._cases = {runner.request(text, False): case for text, case in zip(texts, cases, strict=True)}
        self._core.add(list(self._cases))
        for request, case in self._cases.items():
            self._core.run([request])
            self._core.remove(request)
            states = torch.cat(request.logits)
            if readout and decoder.task != FEATURE_EXTRACTION:
                self._comparison.see_logits(
                    case, side_by_side(states, readout(readout.layer.pool(states)), case.positions)
                )
            else:
                self._comparison.see_logits(case, states[list(case.positions)])
        self._core.close()

    def encode_capped(self, case: Case) -> float:
        """Encode a prompt under the capacity factor, and return the share of its assignments that were dropped."""
        request = self._add(case, Want.ALL_LOGITS)
        self._core.run([request])
        self._comparison.see_logits(case, request.logits[0][: case.undropped])
        self._core.close()
        return self._core.stats.dropped_share

    def _add(self, case: Case, want: Want) -> Request:
        prompt = self._sequences[case.sequence][: case.prompt]
        # What a prompt has no room for is added as if it had been generated, and is encoded in chunks.
        first = min(len(prompt), self._core.limits.max_context_length)
        params = SamplingParams(max_tokens=len(prompt) - first + case.steps + 1)
        images = []
        if image := self._images.get(case.sequence):
            images = [ImageRun(image.span.start, image.span.stop, b"", lambda: image.features, image.tile.columns)]
        request = self._core.create(prompt[:first], params, want=want, images=images)
        self._core.add([request])
        for token in prompt[first:]:
            self._core.append(request, token)
        self._cases[request] = case
        return request

    def _hook(self, module: int, hidden: Tensor, spans: Spans) -> None:
        cases = {id(request.tokens): case for request, case in self._cases.items()}
        for row, span in spans:
            case, end = cases[id(row.sampling.tokens)], row.end
            positions = torch.arange(end - len(span), end)[: case.undropped or None]
            if len(positions):
                part = hidden[span.start : span.start + len(positions)]
                part.copy_(self._comparison.see_hidden(case, row.total, module, positions, part.cpu()))
