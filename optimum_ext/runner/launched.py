"""A step that has been launched: its results as they lie on the device, and reading them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..engine.executor import Row, RowResult, Want
from ..engine.timeline import Timeline
from ..ops.sampling import TOKEN, HostKernel
from .sampling import is_greedy, read_sample, sample, sample_together
from .slices import Slices
from .transfer import HostCopy, to_device

_NOTHING = RowResult()


@dataclass
class Called:
    """One pass over the weights."""

    members: list[int]  # among the step's rows
    ranges: list[slice]  # each one's among the results
    drawn: Tensor | None = None  # by the device, and still on it
    draws: HostCopy | NDArray[np.float32] | None = None
    logits: HostCopy | None = None
    dropped: HostCopy | None = None


@dataclass
class LaunchedStep:
    rows: Sequence[Row]
    vocabulary: int
    assignments_per_token: int
    timeline: Timeline
    kernel: HostKernel | None
    slices: Slices | None = None  # if the logits are this rank's slice of the vocabulary
    calls: list[Called] = field(default_factory=list)

    def tokens_of(self, indices: Sequence[int]) -> Tensor:
        """What these rows drew, without bringing it to the host."""
        places: dict[int, int] = {}
        columns: list[Tensor] = []
        for call in self.calls:
            if call.drawn is not None:
                first = sum(map(len, columns))
                places |= {index: first + own.start for index, own in zip(call.members, call.ranges, strict=True)}
                columns.append(call.drawn[:, TOKEN])
        chosen = torch.tensor([places[index] for index in indices], device="cpu")
        return torch.cat(columns).index_select(0, to_device(chosen, columns[0].device)).int()

    def read(self) -> list[RowResult]:
        outcomes = [_NOTHING] * len(self.rows)
        for call in self.calls:
            with self.timeline.span("wait"):
                draws = call.draws.read().numpy() if isinstance(call.draws, HostCopy) else call.draws
                logits, dropped = (own.read() if own else None for own in (call.logits, call.dropped))
            with self.timeline.span("sample"):
                for index, outcome in zip(call.members, self._outcomes(call, draws, logits), strict=True):
                    outcomes[index] = outcome
            for index, count in zip(call.members, () if dropped is None else dropped.tolist(), strict=False):
                row = self.rows[index]
                assignments = len(row.tokens) * self.assignments_per_token * row.is_prompt
                outcomes[index] = outcomes[index]._replace(assignments=assignments, dropped=count)
        return outcomes

    def _outcomes(self, call: Called, draws: NDArray[np.float32] | None, logits: Tensor | None) -> list[RowResult]:
        rows = [self.rows[index] for index in call.members]
        drawing = {at: row for at, row in enumerate(rows) if row.want in (Want.TOKEN, Want.TOKEN_AND_LOGITS)}
        drawn: dict[int, RowResult] = {}
        slices = self.slices
        if slices and logits is not None and any(row.want not in (Want.NOTHING, Want.TOKEN) for row in rows):
            logits, slices = slices.whole(logits), None
        if draws is not None:
            for at, row in drawing.items():
                drawn[at] = read_sample(draws[call.ranges[at].start], row.sampling, row.end, self.vocabulary)
        elif logits is not None:
            drawn = self._sample(logits.numpy(), drawing, call.ranges, slices)
        outcomes = [drawn.get(at, _NOTHING) for at in range(len(rows))]
        for at, row in enumerate(rows):
            if logits is not None and row.want not in (Want.NOTHING, Want.TOKEN):
                own = logits[call.ranges[at]]
                is_nan = row.want is Want.LAST_LOGITS and math.isnan(own[0, 0])  # NaN in KV reaches every logit
                outcomes[at] = outcomes[at]._replace(logits=own, is_nan=is_nan)
        return outcomes

    def _sample(
        self, logits: NDArray[np.float32], rows: dict[int, Row], ranges: list[slice], slices: Slices | None
    ) -> dict[int, RowResult]:
        """A greedy row is done before its inputs for a kernel would be."""
        drawn, together, kernel = {}, {}, slices.draw if slices else self.kernel
        for at, row in rows.items():
            drafts = row.tokens[len(row.tokens) - row.drafts :]
            if slices or (kernel and not is_greedy(row.sampling.params)):
                together[at] = ranges[at].start, row.sampling, drafts
            else:
                drawn[at] = sample(logits[ranges[at]], row.sampling, drafts)
        if kernel and together:
            drawn |= zip(
                together, sample_together(kernel, logits, list(together.values()), self.vocabulary), strict=True
            )
        return drawn
