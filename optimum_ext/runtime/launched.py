"""A step that has been launched: its results as they lie on the device, and reading them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..engine.executor import Outcome, Row, Want
from ..engine.timeline import Timeline
from ..ops.sampling import TOKEN
from .draws import read_draw
from .sampler import sample
from .transfer import HostCopy, to_device


@dataclass
class Called:
    """One pass over the weights."""

    members: list[int]  # among the step's rows
    ranges: list[slice]  # each one's among the results
    drawn: Tensor | None = None  # by the device, and still on it
    draws: HostCopy | None = None
    logits: HostCopy | None = None
    dropped: HostCopy | None = None


@dataclass
class LaunchedStep:
    rows: Sequence[Row]
    vocabulary: int
    assignments_a_token: int
    timeline: Timeline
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

    def read(self) -> list[Outcome]:
        outcomes = [Outcome()] * len(self.rows)
        for call in self.calls:
            with self.timeline.span("wait"):
                draws, logits, dropped = (
                    own.read() if own else None for own in (call.draws, call.logits, call.dropped)
                )
            with self.timeline.span("sample"):
                for index, outcome in zip(call.members, self._outcomes(call, draws, logits), strict=True):
                    outcomes[index] = outcome
            for index, count in zip(call.members, () if dropped is None else dropped.tolist(), strict=False):
                row = self.rows[index]
                assignments = len(row.tokens) * self.assignments_a_token * row.is_prompt
                outcomes[index] = outcomes[index]._replace(assignments=assignments, dropped=count)
        return outcomes

    def _outcomes(self, call: Called, draws: Tensor | None, logits: Tensor | None) -> list[Outcome]:
        results = draws.numpy() if draws is not None else logits.numpy() if logits is not None else None
        outcomes = []
        for index, own in zip(call.members, call.ranges, strict=True):
            row, outcome = self.rows[index], Outcome()
            if results is not None and row.want in (Want.TOKEN, Want.TOKEN_AND_LOGITS):
                if draws is None:
                    outcome = sample(results[own], row.draw, row.tokens[len(row.tokens) - row.drafts :])
                else:
                    outcome = read_draw(results[own.start], row.draw, row.end, self.vocabulary)
            if logits is not None and row.want not in (Want.NOTHING, Want.TOKEN):
                outcome = outcome._replace(logits=logits[own])
            outcomes.append(outcome)
        return outcomes
