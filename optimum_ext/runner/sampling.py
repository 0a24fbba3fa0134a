"""Requests' sampling states as the inputs of ops/sampling.py or of a kernel, and its results as tokens."""

import math
from array import array
from collections.abc import Sequence
from hashlib import shake_128
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..backends.buckets import Shape
from ..engine.executor import RowResult, SamplingState
from ..engine.sampling_params import SamplingParams
from ..errors import StepError
from ..ops import sampling
from ..ops.sampling import FEW_BIASES, RULED_OUT, HostKernel, SamplingTensors, noise_width

Scores = NDArray[np.float32]  # [vocabulary]

_COLDEST = 1e-5  # a lower temperature is greedy
_HOTTEST = 1e20  # a higher one changes nothing, but would bring RULED_OUT back in
_GREEDY = (0.0, 1.0, 1.0, 0.0, 1.0, 0.0, 0.0)  # the settings of a row of padding


def sample(
    logits: NDArray[np.float32],
    state: SamplingState,
    drafts: Sequence[int] = (),
    allowed: NDArray[np.bool_] | None = None,
    kernel: HostKernel | None = None,
) -> RowResult:
    """`sample_together` for one row, logits[1 + drafts, vocabulary], among the `allowed` tokens."""
    scores = logits if allowed is None else np.where(allowed, logits, -np.inf)
    (result,) = sample_together(kernel, scores, [(0, state, drafts)], logits.shape[1])
    if allowed is None or (count := state.params.logprobs) is None:
        return result
    unmasked = [logprobs_of(row, token, count) for row, token in zip(logits, result.tokens, strict=False)]
    return result._replace(logprobs=unmasked)


def sample_together(
    kernel: HostKernel | None,
    logits: NDArray[np.float32],
    rows: Sequence[tuple[int, SamplingState, Sequence[int]]],
    vocabulary: int,
) -> list[RowResult]:
    """Sample on the host, in one call of the back end's `host_sampler` or, for None, of the portable one.

    A row is the index of its first logits, its state and its draft tokens. It gets the drafts that are right, which
    are those that equal what is sampled in their place, and one more token.
    """
    places = [first + count for first, _, drafts in rows for count in range(1 + len(drafts))]
    states = [after for _, state, drafts in rows for after in _states_after(state, drafts)]
    if all(map(_is_argmax, states)):  # done before a kernel's inputs would be
        tokens = [int(logits[place].argmax()) for place in places]
        sampled: Any = [(token, logits[place, token]) for place, token in zip(places, tokens, strict=True)]
    else:
        most = max(0, *(_logprobs_wanted(state, vocabulary) for state in states))
        arrays = sampling_arrays(states, None, vocabulary).matrices()
        sampled = (kernel or sampling.sample_rows)(logits, places, arrays, most)
    results = (read_sample(row, at, len(at.tokens), vocabulary) for row, at in zip(sampled, states, strict=True))
    return [_accept_drafts(list(islice(results, 1 + len(drafts))), drafts) for _, _, drafts in rows]


def _states_after(state: SamplingState, drafts: Sequence[int]) -> list[SamplingState]:
    """The state before any draft token, and after each."""
    return [state, *(state._replace(tokens=[*state.tokens, *drafts[: last + 1]]) for last in range(len(drafts)))]


def _accept_drafts(results: list[RowResult], drafts: Sequence[int]) -> RowResult:
    """Join a row's results, up to the first that isn't its draft token."""
    tokens: list[int] = []
    logprobs: list[dict[int, float]] = []
    for result, draft in zip(results, (*drafts, None), strict=True):
        tokens += result.tokens
        logprobs += result.logprobs
        if result.error or tokens[-1] != draft:
            break
    return RowResult(tokens, logprobs, error=result.error)


def read_sample(result: NDArray[np.float32], state: SamplingState, position: int, vocabulary: int) -> RowResult:
    """One row of what `ops.sample_tokens` or a HostKernel gives, as the engine takes it."""
    try:
        check_best_score(float(result[sampling.BEST_SCORE]), position)
    except StepError as error:
        return RowResult(error=error)
    token = int(result[sampling.TOKEN])
    if (count := _logprobs_wanted(state, vocabulary)) < 0:
        return RowResult([token])
    ranked = {int(id_): value for id_, value in result[sampling.RANKED :].reshape(-1, 2)[:count].tolist()}
    return RowResult([token], [{token: float(result[sampling.LOGPROB])} | ranked])


def can_sample(best_score: float) -> bool:
    return best_score > RULED_OUT / 2


def check_best_score(score: float, position: int) -> None:
    if not can_sample(score):
        shown = "nan" if math.isnan(score) else "-inf"
        raise StepError(
            f"No token can be sampled at position {position}: the best score is {shown}. "
            "NaN means bad weights or, in float16, an overflow that bfloat16 avoids; -inf, that all were ruled out."
        )


# Single stages, for a caller that runs transformers' logits processors between them.


def penalise(logits: Scores, state: SamplingState) -> Scores:
    """The scores after the penalties and biases, with -inf for banned tokens. The logits are left as they are."""
    if not _is_penalised(state):
        return logits
    inputs = sampling_tensors([state], None, len(logits))
    inputs.biases.masked_fill_(inputs.biases <= RULED_OUT, -math.inf)
    return sampling.penalised_row(torch.from_numpy(logits)[None], inputs)[0].numpy()


def warp(scores: Scores, state: SamplingState) -> Scores:
    """The scores as transformers reports them: over the temperature, with -inf for tokens that a filter removes."""
    if is_greedy(state.params) or not math.isfinite(scores.max()):
        return scores
    inputs = sampling_tensors([state], None, len(scores))
    return (sampling.filtered_row(torch.from_numpy(scores)[None], inputs)[0] / inputs.settings[0, 0]).numpy()


def logprobs_of(logits: Scores, token: int, count: int) -> dict[int, float]:
    """The log-probabilities of a token and of the `count` likeliest, before any penalty or filter."""
    logprob, best, ids = sampling.row_logprobs(torch.from_numpy(logits)[None], token, min(count, len(logits)))
    return {token: float(logprob)} | dict(zip(ids.tolist(), best.tolist(), strict=True))


# The inputs.


class SamplingArrays(NamedTuple):
    """The fields of SamplingTensors, each as a flat array."""

    rows: int
    fields: Sequence["array[Any]"]

    @property
    def sizes(self) -> dict[str, int]:
        """The values of the named sizes in `sampling_operands`."""
        return {"history": len(self.fields[2]) // self.rows, "biases": len(self.fields[3]) // self.rows}

    def matrices(self) -> list[NDArray[Any]]:
        """Each field as a view of shape [rows, any]."""
        return [np.asarray(field).reshape(self.rows, -1) for field in self.fields]


def sampling_tensors(states: Sequence[SamplingState], shape: Shape | None, vocabulary: int) -> SamplingTensors:
    return SamplingTensors._make(map(torch.from_numpy, sampling_arrays(states, shape, vocabulary).matrices()))


def sampling_arrays(states: Sequence[SamplingState], shape: Shape | None, vocabulary: int) -> SamplingArrays:
    """The inputs, padded to `shape` if given. A history begins with a blank if the host hasn't read its last token."""
    # Without numpy: after a pass over the weights the caches are cold, and each call into a library is slow.
    padding = shape.rows - len(states) if shape else 0
    counts = [(*penalised_counts(state), _logprobs_wanted(state, vocabulary)) for state in states]
    biases = [_biases(state, vocabulary) for state in states]
    lengths, width = [max(count[:2]) for count in counts], max(1, *map(len, biases))
    if shape:
        width = min(FEW_BIASES, vocabulary) if width <= FEW_BIASES else vocabulary
    rows, reach = len(states) + padding, shape.positions if shape else max(1, *lengths)
    history, biased, amounts = _zeros("i", rows * reach), _zeros("i", rows * width), _zeros("f", rows * width)
    for row, (state, length, bias) in enumerate(zip(states, lengths, biases, strict=True)):
        if (known := length - state.unread) > 0:
            newest_first, start = array("i", state.tokens[: -known - 1 : -1]), row * reach + state.unread
            history[start : start + len(newest_first)] = newest_first
        if bias:
            entries = slice(row * width, row * width + len(bias))
            biased[entries], amounts[entries] = array("i", bias), array("f", bias.values())
    settings = [_settings(state.params, vocabulary) for state in states] + [_GREEDY] * padding
    if any(temperature for temperature, *_ in settings):
        noises = array("f", noise([*states, *[states[0]] * padding], vocabulary).tobytes())
    else:
        noises = _zeros("f", rows * noise_width(vocabulary))
    counts += [(0, 0, -1)] * padding
    fields = array("f", chain(*settings)), array("i", chain(*counts)), history, biased, amounts, noises
    return SamplingArrays(rows, fields)


def is_greedy(params: SamplingParams) -> bool:
    return (params.temperature or 0) < _COLDEST or params.top_p == 0


def penalised_counts(state: SamplingState) -> tuple[int, int]:
    """How many of the last tokens the repetition penalty looks at, and how many the presence and frequency ones."""
    params, length = state.params, len(state.tokens) + state.unread
    reach = length if params.repeat_last_n is None or params.repeat_last_n < 0 else min(params.repeat_last_n, length)
    repeated = 0 if params.repetition_penalty in (None, 1) else reach
    return repeated, max(state.generated, 0) if params.presence_penalty or params.frequency_penalty else 0


def noise(states: Sequence[SamplingState], vocabulary: int) -> NDArray[np.float32]:
    """[rows, noise_width]. A row depends on its request's seed and length alone, and not on what shares its batch."""
    size = 4 * noise_width(vocabulary)
    bits = b"".join([shake_128(f"{state.seed} {state.generated}".encode()).digest(size) for state in states])
    return (-1 / np.log((np.frombuffer(bits, "<u4") + 0.5) / 2**32)).astype(np.float32).reshape(len(states), -1)


def _is_penalised(state: SamplingState) -> bool:
    return bool(any(penalised_counts(state)) or state.params.logit_bias or state.banned)


def _is_argmax(state: SamplingState) -> bool:
    """Whether all that is wanted is the token with the largest logit."""
    return is_greedy(state.params) and state.params.logprobs is None and not _is_penalised(state)


def _zeros(code: str, count: int) -> "array[Any]":
    return array(code, bytes(4 * count))


def _settings(params: SamplingParams, vocabulary: int) -> tuple[float, ...]:
    temperature = 0 if is_greedy(params) else min(params.temperature or 0, _HOTTEST)
    top_k = min(params.top_k, vocabulary) if params.top_k and params.top_k > 0 else vocabulary
    penalties = params.repetition_penalty or 1, params.presence_penalty, params.frequency_penalty
    return temperature, top_k, params.top_p or 1, params.min_p or 0, *penalties


def _logprobs_wanted(state: SamplingState, vocabulary: int) -> int:
    return -1 if state.params.logprobs is None else min(state.params.logprobs, vocabulary)


def _biases(state: SamplingState, vocabulary: int) -> dict[int, float]:
    return (state.params.logit_bias or {}) | {token: RULED_OUT for token in state.banned if 0 <= token < vocabulary}
