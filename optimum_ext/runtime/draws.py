"""The inputs of `ops.draw_tokens` and its result, for the device or for a kernel on the host."""

from array import array
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..engine.executor import Draw, Outcome
from ..errors import StepError
from ..ops.sampling import BEST_SCORE, FEW_BIASES, LOGPROB, RANKED, RULED_OUT, TOKEN, Draws, HostKernel, noise_width
from .batches import Shape
from .sampler import check_best_score, is_greedy, noise, penalised_counts
from .transfer import to_device

_GREEDY = (0.0, 1.0, 1.0, 0.0, 1.0, 0.0, 0.0)


class DrawArrays(NamedTuple):
    """The fields of Draws, each flat."""

    rows: int
    fields: Sequence["array[Any]"]

    @property
    def sizes(self) -> dict[str, int]:
        return {"history": len(self.fields[2]) // self.rows, "biases": len(self.fields[3]) // self.rows}

    def matrices(self) -> list[NDArray[Any]]:
        """They share this memory."""
        return [np.asarray(field).reshape(self.rows, -1) for field in self.fields]

    def to(self, device: torch.device) -> Draws:
        return Draws._make(to_device(torch.from_numpy(matrix), device) for matrix in self.matrices())


def build_draws(draws: Sequence[Draw], shape: Shape | None, vocabulary: int, device: torch.device) -> Draws:
    """A history begins with a blank if the host hasn't read its newest token."""
    return lay_out_draws(draws, shape, vocabulary).to(device)


def fits_static_graph(draws: Sequence[Draw]) -> bool:
    return all(len(draw.params.logit_bias or ()) + len(draw.banned) <= FEW_BIASES for draw in draws)


def sample_together(
    kernel: HostKernel, logits: NDArray[np.float32], rows: Sequence[tuple[int, Draw, Sequence[int]]], vocabulary: int
) -> list[Outcome]:
    """As `sample` of each: where its logits begin, its draw and its drafts."""
    draws: list[Draw] = []
    places: list[int] = []
    for first, draw, drafts in rows:
        places += range(first, first + 1 + len(drafts))
        draws += [draw, *(draw._replace(tokens=[*draw.tokens, *drafts[: n + 1]]) for n in range(len(drafts)))]
    most = max(0, *(_logprobs_wanted(draw, vocabulary) for _, draw, _ in rows))
    results, outcomes, end = kernel(logits, places, lay_out_draws(draws, None, vocabulary).matrices(), most), [], 0
    for _, draw, drafts in rows:
        first, end = end, end + 1 + len(drafts)
        whole = read_draw(results[first], draw, len(draw.tokens), vocabulary)
        for at, draft in enumerate(drafts, first + 1):
            if whole.error or whole.tokens[-1] != draft:
                break
            own = read_draw(results[at], draw, len(draws[at].tokens), vocabulary)
            whole = Outcome([*whole.tokens, *own.tokens], [*whole.logprobs, *own.logprobs], error=own.error)
        outcomes.append(whole)
    return outcomes


def read_draw(result: NDArray[np.float32], draw: Draw, position: int, vocabulary: int) -> Outcome:
    try:
        check_best_score(float(result[BEST_SCORE]), position)
    except StepError as error:
        return Outcome(error=error)
    token = int(result[TOKEN])
    if (count := _logprobs_wanted(draw, vocabulary)) < 0:
        return Outcome([token])
    ranked = {int(id_): value for id_, value in result[RANKED:].reshape(-1, 2)[:count].tolist()}
    return Outcome([token], [{token: float(result[LOGPROB])} | ranked])


def lay_out_draws(draws: Sequence[Draw], shape: Shape | None, vocabulary: int) -> DrawArrays:
    # Without numpy: after a pass over the weights the caches are cold, and each call into a library is slow.
    padding = shape.rows - len(draws) if shape else 0
    counts = [(*penalised_counts(draw), _logprobs_wanted(draw, vocabulary)) for draw in draws]
    biases = [_biases(draw, vocabulary) for draw in draws]
    lengths, width = [max(own[:2]) for own in counts], max(1, *map(len, biases))
    if shape:
        width = min(FEW_BIASES, vocabulary) if width <= FEW_BIASES else vocabulary
    rows, reach = len(draws) + padding, shape.positions if shape else max(1, *lengths)
    history, biased, amounts = _zeros("i", rows * reach), _zeros("i", rows * width), _zeros("f", rows * width)
    for row, (draw, length, bias) in enumerate(zip(draws, lengths, biases, strict=True)):
        if (known := length - draw.unread) > 0:
            newest_first = array("i", draw.tokens[: -known - 1 : -1])
            history[(first := row * reach + draw.unread) : first + len(newest_first)] = newest_first
        if bias:
            own = slice(row * width, row * width + len(bias))
            biased[own], amounts[own] = array("i", bias), array("f", bias.values())
    settings = [_settings(draw, vocabulary) for draw in draws] + [_GREEDY] * padding
    if any(own[0] for own in settings):
        noises = array("f", noise([*draws, *[draws[0]] * padding], vocabulary).tobytes())
    else:
        noises = _zeros("f", rows * noise_width(vocabulary))
    counts += [(0, 0, -1)] * padding
    return DrawArrays(
        rows, (array("f", chain(*settings)), array("i", chain(*counts)), history, biased, amounts, noises)
    )


def _zeros(code: str, count: int) -> "array[Any]":
    return array(code, bytes(4 * count))


def _settings(draw: Draw, vocabulary: int) -> tuple[float, ...]:
    params = draw.params
    temperature = 0 if is_greedy(params) else params.temperature or 0
    filters = (
        min(params.top_k, vocabulary) if params.top_k and params.top_k > 0 else vocabulary,
        params.top_p or 1,
        params.min_p or 0,
    )
    return temperature, *filters, params.repetition_penalty or 1, params.presence_penalty, params.frequency_penalty


def _logprobs_wanted(draw: Draw, vocabulary: int) -> int:
    return -1 if draw.params.logprobs is None else min(draw.params.logprobs, vocabulary)


def _biases(draw: Draw, vocabulary: int) -> dict[int, float]:
    return (draw.params.logit_bias or {}) | {token: RULED_OUT for token in draw.banned if 0 <= token < vocabulary}
