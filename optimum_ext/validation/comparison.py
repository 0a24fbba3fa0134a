"""Comparing what a model computed with the reference, within tolerances that are measured.

What rounding does to logits depends on the model, by orders of magnitude. So the reference runs a second time,
with its weights and activations rounded to the dtype, and its errors, the noise, set the tolerance.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..modeling.decoder import Decoder
from ..modeling.layers.experts import Router
from ..ops.graph import Weights
from .reference import Case, Reference

LOGIT_FLOOR, HIDDEN_FLOOR = 1e-3, 3e-4  # all that float32 is allowed
# A fault may touch only tokens whose logits aren't compared, as one expert's does. So it fails a module if more than
# this share of all tokens comes out of it beyond this floor.
STRAY_SHARE, STRAY_FLOOR = 0.005, 0.01
_TYPICAL_FACTOR, _WORST_FACTOR, _TIE_FACTOR = 3, 5, 6
_TIE_FLOOR = 1e-4
_GATE_JUMP = 0.1
# A token that went to other experts may have any logits of the same size, and later tokens attend to it.
_TIPPED_TIE, _AFTER_A_TIPPED_TIE = 2.0, 0.3
_PHASES = ("context encoding", "token generation")


def hidden_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """[tokens, width] -> [tokens], each the length of the difference over the length of what was expected."""
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf)


def logit_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """`hidden_errors` of logits about their means, since a shift of all logits changes nothing."""
    return hidden_errors(actual - actual.mean(-1, keepdim=True), expected - expected.mean(-1, keepdim=True))


class Tolerance(NamedTuple):
    typical: float  # for the median of some tokens' errors
    worst: float  # for each of them

    @classmethod
    def of(cls, noise: Tensor, all_noise: Tensor, floor: float) -> "Tolerance":
        """The tolerance for some tokens, from their noise and that of all the tokens that were measured."""
        typical = max(noise.median().item(), all_noise.median().item())
        return cls(floor + _TYPICAL_FACTOR * typical, floor + _WORST_FACTOR * all_noise.max().item())

    def with_tipped_ties(self, all_through: bool, tokens: int) -> "Tolerance":
        """Widen this for routing that can't be followed: one token may be far off, and all after it somewhat."""
        after = _AFTER_A_TIPPED_TIE if tokens > 1 else _TIPPED_TIE  # a lone token may be the one
        typical = max(self.typical, after) if all_through else self.typical
        return Tolerance(typical, max(self.worst, _TIPPED_TIE))

    def is_exceeded_by(self, errors: Tensor) -> bool:
        return errors.median().item() > self.typical or errors.max().item() > self.worst


def routing_ties(router: Router, weights: Weights, logits: Tensor, noisy_logits: Tensor) -> Tensor:
    """[tokens, experts] -> [tokens], true where a nudge of the size of the noise would send a token elsewhere."""
    noise = (noisy_logits - logits).std(-1, keepdim=True, correction=0)
    nudge = _TIE_FLOOR * logits.abs().amax(-1, keepdim=True) + _TIE_FACTOR * noise.maximum(noise.median())
    choice = router.choose(weights, logits)
    ranks = logits.argsort(descending=True).argsort().clamp(max=router.top_k + 1)
    ties = torch.zeros(len(logits), dtype=torch.bool)
    # Against the chosen; and narrowing or widening the best experts' gaps, for a router with a threshold on those.
    for direction in (0.5 - choice.chosen, ranks, -ranks):
        other = router.choose(weights, logits + nudge * direction)
        jumps = (router.weigh(other) - router.weigh(choice)).abs() > _GATE_JUMP + nudge
        ties |= ((other.chosen != choice.chosen) | jumps).any(-1)
    return ties


@dataclass(frozen=True)
class Report:
    """The result of a check."""

    passed: bool
    reference: str
    """What the logits were compared with."""
    prompts: int
    positions: int
    """How many positions' logits were compared."""
    longest: int
    """The most tokens that a sequence had."""
    worst_error: float
    """The largest difference in a logit."""
    relative_error: float
    """A prompt's median error, relative to the spread of its logits, for the prompt nearest to its tolerance."""
    tolerance: float
    """The bound on `relative_error`."""
    mean_kl: float | None
    """This and the next are None if the model gives hidden states, which then stand for its logits."""
    top1_agreement: float | None
    routing_ties: int
    """Times that a token's experts were too close to call, and the reference's choice was followed."""
    dropped_share: float | None
    """The share of a prompt's assignments to experts that the capacity factor dropped."""
    first_difference: str | None
    """On failure, if the checkpoint was there to tell: "embedding", "layer 3" or "head"."""
    failure: str | None
    quantization_kl: float | None = None
    """The mean KL from the checkpoint as it was before we quantized it."""
    atol: float | None = None
    """The bound on `worst_error` that decided, if one was given."""

    def held_to(self, atol: float) -> "Report":
        if self.worst_error <= atol:
            return replace(self, passed=True, failure=None, first_difference=None, atol=atol)
        failure = self.failure or f"The logits differ from {self.reference}."
        return replace(self, passed=False, failure=failure, atol=atol)

    def __str__(self) -> str:
        ties = f", {self.routing_ties} routing ties" if self.routing_ties else ""
        notes = ""
        if self.dropped_share is not None:
            notes += f" The capacity factor dropped {self.dropped_share:.1%} of a prompt's assignments to experts."
        if self.quantization_kl is not None:
            notes += f" Mean KL from the unquantized checkpoint: {self.quantization_kl:.2g}."
        relative = f" where {self.tolerance:.2g} is allowed" if self.atol is None else ""
        absolute = "" if self.atol is None else f" where atol={self.atol:g}"
        agreement = (
            "" if self.mean_kl is None else f"mean KL {self.mean_kl:.2g}, top-1 agreement {self.top1_agreement:.1%}, "
        )
        match = f"The {'outputs' if self.mean_kl is None else 'logits'} match {self.reference}."
        return (
            f"{self.failure or match} Over {self.positions} positions of "
            f"{self.prompts} sequences of up to {self.longest:,} tokens: worst error {self.worst_error:.2g}{absolute}, "
            f"{agreement}relative error "
            f"{self.relative_error:.2g}{relative}{ties}.{notes}"
        )


def _mean_kl(expected: Tensor, actual: Tensor) -> float:
    log_expected, log_actual = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    return (log_expected.exp() * (log_expected - log_actual)).sum(-1).mean().clamp(min=0).item()


class Comparison:
    """Collects a model's logits and hidden states as the cases run, and then reports on them."""

    def __init__(self, reference: Reference, decoder: Decoder) -> None:
        self._reference, self._has_loose_ties = reference, reference.has_loose_ties(decoder)
        self._has_logits = decoder.has_logits
        self._modules = ["embedding", *(f"layer {index}" for index in range(len(decoder.blocks)))]
        self._logits: dict[Case, list[Tensor]] = {case: [] for case in reference.probe.cases}
        # For each case, module and phase: each call's errors and noise, [2, tokens].
        self._hidden: dict[Case, dict[tuple[int, int], list[Tensor]]] = {case: {} for case in self._logits}
        self._was_right: dict[Case, Tensor] = {}  # by position: whether a token was within tolerance a module before
        self._ties = 0

    def see_logits(self, case: Case, logits: Tensor) -> None:
        """Take a case's next logits, [positions, vocabulary]."""
        columns = self._reference.columns
        self._logits[case].append(logits.clone() if columns is None else logits[:, columns])

    def see_hidden(self, case: Case, length: int, module: int, positions: Tensor, hidden: Tensor) -> Tensor:
        """Take a module's output for some tokens of a sequence of this length, and return the next module's input.

        Rounding may tip a tie between experts the other way, and neither way is wrong. So a token that was right so
        far, and differs after a layer in which the reference's router was at a tie, goes on as the reference has it.
        """
        track = self._reference.track(case.sequence, length)
        if not track.hidden:
            return hidden
        expected, all_noise = track.hidden[module][positions], track.hidden_noise[module]
        errors, noise = hidden_errors(hidden, expected), all_noise[positions]
        was_right = self._was_right.setdefault(case, torch.ones(case.prompt + case.steps, dtype=torch.bool))
        allowed = Tolerance.of(all_noise, all_noise, HIDDEN_FLOOR)
        if module - 1 in track.ties:
            followed = track.ties[module - 1][positions] & was_right[positions]
            followed &= (errors > allowed.typical) & errors.isfinite()
            hidden, errors = torch.where(followed[:, None], expected, hidden), errors.masked_fill(followed, 0)
            self._ties += int(followed.sum())
        was_right[positions] = errors <= allowed.worst
        phase = int(length > case.prompt)
        self._hidden[case].setdefault((module, phase), []).append(torch.stack((errors, noise)))
        return hidden

    def report(self, dropped_share: float | None) -> Report:
        reference = self._reference
        actual = {case: torch.cat(logits) for case, logits in self._logits.items()}
        expected = {case: reference.expected(case) for case in actual}
        all_noise = torch.cat([noise for _, noise in expected.values()])
        errors = {case: logit_errors(actual[case], expected[case][0]) for case in actual}
        allowed = {case: Tolerance.of(expected[case][1], all_noise, LOGIT_FLOOR) for case in actual}

        def excess(case: Case) -> float:
            return errors[case].median().item() / allowed[case].typical

        if self._has_loose_ties:  # a tipped tie moves the rest of its sequence, so one of them has to be close
            best = min({case.sequence: case for case in sorted(actual, key=excess)}.values(), key=excess).sequence
            allowed = {
                case: allowed[case].with_tipped_ties(case.sequence != best, len(errors[case])) for case in allowed
            }
        failed = [case for case in actual if allowed[case].is_exceeded_by(errors[case])]
        nearest = max(failed or actual, key=excess)
        module, failure = self._explain(failed, errors[failed[0]], allowed[failed[0]]) if failed else self._strays()

        ours, theirs = torch.cat(list(actual.values())), torch.cat([logits for logits, _ in expected.values()])
        unquantized = [logits for case in actual for logits in reference.unquantized(case)]
        return Report(
            passed=failure is None,
            reference=reference.description,
            prompts=len(actual),
            positions=len(ours),
            longest=max(case.prompt + case.steps for case in actual),
            worst_error=(ours - theirs).abs().max().item(),
            relative_error=errors[nearest].median().item(),
            tolerance=allowed[nearest].typical,
            mean_kl=_mean_kl(theirs, ours) if self._has_logits else None,
            top1_agreement=(ours.argmax(-1) == theirs.argmax(-1)).float().mean().item() if self._has_logits else None,
            routing_ties=self._ties,
            dropped_share=dropped_share,
            first_difference=module,
            failure=failure,
            quantization_kl=_mean_kl(torch.stack(unquantized), ours) if unquantized else None,
        )

    def _explain(self, failed: list[Case], errors: Tensor, allowed: Tolerance) -> tuple[str | None, str]:
        """The first module that differs in any failed case, and a sentence. The figures are the first such case's."""
        opening = f"The {'logits' if self._has_logits else 'outputs'} differ from {self._reference.description}"
        differing = [(*key, case) for case in failed for key in self._hidden[case] if self._differs(case, *key)]
        if differing:
            module, phase, case = min(differing, key=lambda found: found[:2])
            name = self._modules[module]
            where = f"in {_PHASES[phase]} with a prompt of {case.prompt:,} tokens"
            return name, f"{opening}. The first to differ is {'' if module else 'the '}{name}, {where}."
        if self._hidden[failed[0]]:
            return "head", f"{opening}. The first to differ is the head: every layer before it agrees."
        at = failed[0].positions[int((errors > allowed.typical).int().argmax())]
        return None, f"{opening}, first at position {at:,}. Finding the layer takes the checkpoint and a CPU or GPU."

    def _differs(self, case: Case, module: int, phase: int) -> bool:
        errors, noise = torch.cat(self._hidden[case][module, phase], dim=1)
        return Tolerance.of(noise, self._noise_of(module), HIDDEN_FLOOR).is_exceeded_by(errors)

    def _strays(self) -> tuple[str | None, str | None]:
        """The first module that many tokens come out of wrong, and a sentence."""
        for module, name in enumerate(self._modules):
            calls = [call for seen in self._hidden.values() for key in seen if key[0] == module for call in seen[key]]
            if calls:
                errors, noise = torch.cat(calls, dim=1)
                strays = int((errors > Tolerance.of(noise, self._noise_of(module), STRAY_FLOOR).worst).sum())
                if strays > STRAY_SHARE * len(errors):
                    return name, (
                        f"The hidden states differ from {self._reference.description}. The first to differ is "
                        f"{'' if module else 'the '}{name}, for {strays:,} of {len(errors):,} tokens."
                    )
        return None, None

    def _noise_of(self, module: int) -> Tensor:
        return torch.cat([track.hidden_noise[module] for track in self._reference.tracks.values()])
