"""A step that has been launched: its results as they lie on the device, and reading them for the engine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..backends.memory import HostCopy, to_device
from ..backends.runner import Microbatch, Results
from ..engine.executor import Row, RowResult, Timeline, Want
from ..ops.sampling import TOKEN, HostKernel
from .batches import RowLayout
from .sampling import read_sample, sample_together

_NOTHING = RowResult()
_TAKES_A_TOKEN = (Want.TOKEN, Want.TOKEN_AND_LOGITS)


class _Pass(NamedTuple):
    microbatch: Microbatch
    layout: RowLayout
    sampled: Tensor | NDArray[Any] | None  # still on the device
    copies: dict[str, HostCopy]


@dataclass
class LaunchedStep:
    """The passes of one step, which may still be running. `read` waits for them."""

    row_count: int
    vocabulary: int
    assignments_per_token: int
    host_sampler: HostKernel | None
    timeline: Timeline
    turn: int  # 0 or 1, and not that of the step whose tokens it may take
    _passes: list[_Pass] = field(default_factory=list)

    def add(self, microbatch: Microbatch, layout: RowLayout, results: Results, is_read: bool) -> None:
        """Record a pass. Its results start for the host only on the rank that reads them."""
        copies = {name: HostCopy(result) for name, result in results.items()} if is_read else {}
        self._passes.append(_Pass(microbatch, layout, results.get("sampled"), copies))

    def sampled_tokens(self, rows: Sequence[int]) -> Tensor:
        """The tokens that the device sampled for these rows, without bringing them to the host."""
        places: dict[int, int] = {}
        columns: list[Tensor] = []
        for microbatch, layout, sampled, _ in self._passes:
            if sampled is not None:
                first, ranges = sum(map(len, columns)), layout.logit_ranges
                places |= {index: first + span.start for index, span in zip(microbatch.members, ranges, strict=True)}
                columns.append(torch.as_tensor(sampled)[:, TOKEN])
        chosen = torch.tensor([places[index] for index in rows], device="cpu")
        return torch.cat(columns).index_select(0, to_device(chosen, columns[0].device)).int()

    def read(self) -> list[RowResult]:
        results = [_NOTHING] * self.row_count
        pieces: dict[int, list[Tensor]] = {}  # of the logits of a row that was run in several passes
        taps: dict[int, list[Tensor]] = {}
        for microbatch, layout, _, copies in self._passes:
            with self.timeline.span("wait"):
                arrays = {name: copy.read() for name, copy in copies.items()}
            with self.timeline.span("sample"):
                pass_results = self._read_pass(microbatch.rows, layout.logit_ranges, arrays)
                for index, result in zip(microbatch.members, pass_results, strict=True):
                    if results[index].logits is not None:
                        pieces.setdefault(index, [results[index].logits]).append(result.logits)
                    results[index] = result
            for index, span in zip(microbatch.members, layout.token_ranges, strict=True) if "taps" in arrays else ():
                taps.setdefault(index, []).append(torch.from_numpy(arrays["taps"][span.start : span.stop]))
        for index, parts in taps.items():
            results[index] = results[index]._replace(taps=torch.cat(parts))
        for index, logits in pieces.items():
            results[index] = results[index]._replace(logits=torch.cat(logits))
        return results

    def _read_pass(self, rows: list[Row], ranges: list[range], arrays: dict[str, NDArray[Any]]) -> list[RowResult]:
        results = [_NOTHING] * len(rows)
        sampled, logits, dropped = arrays.get("sampled"), arrays.get("logits"), arrays.get("dropped")
        taking = [place for place, row in enumerate(rows) if row.want in _TAKES_A_TOKEN]
        if sampled is not None:
            for place in taking:
                row = rows[place]
                results[place] = read_sample(sampled[ranges[place].start], row.sampling, row.end, self.vocabulary)
        elif logits is not None and taking:
            requests = [(ranges[place].start, rows[place].sampling, rows[place].draft_tokens) for place in taking]
            on_host = sample_together(self.host_sampler, logits, requests, self.vocabulary)
            for place, result in zip(taking, on_host, strict=True):
                results[place] = result
        for place, (row, span) in enumerate(zip(rows, ranges, strict=True)):
            if logits is not None and row.want not in (Want.NOTHING, Want.TOKEN):
                is_nan = row.want is Want.LAST_LOGITS and math.isnan(logits[span.start, 0])  # NaN in KV reaches all
                row_logits = torch.from_numpy(logits[span.start : span.stop])
                results[place] = results[place]._replace(logits=row_logits, is_nan=is_nan)
            if dropped is not None:
                assignments = len(row.tokens) * self.assignments_per_token if row.is_prompt else 0
                results[place] = results[place]._replace(assignments=assignments, dropped=int(dropped[place]))
        return results
