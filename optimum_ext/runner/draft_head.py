"""`HeadDrafter`: drafting with a head that reads the model's hidden states.

Position i of the head takes the model's taps at i and the token at i + 1, and predicts the one at i + 2. Further draft
tokens come from its own output in place of the taps. Their KV is overwritten once the model has checked them.
"""

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..checkpoint.names import DRAFT_PREFIX
from ..engine.executor import Limits, Row, RowResult, Timeline, Want
from ..engine.request import Request
from ..ops.sampling import RULED_OUT
from .cache import SavedCache
from .loading import LoadedModel
from .model_runner import limits_of
from .sampling import sample_together

_MOST_BEHIND = 32  # tokens. While it doesn't draft, one pass writes the KV of so many


class _Observed(NamedTuple):
    """A request's taps from position `start` on. Those at its last token and beyond may be of rejected drafts."""

    pages: Sequence[Sequence[int]]  # which the request no longer has if it was preempted
    start: int
    taps: list[Tensor]
    end: int


class HeadDrafter:
    def __init__(self, head: LoadedModel, model: Limits) -> None:
        plan, self._model, self._sampler = head.plan, model, head.backend.host_sampler
        self.length, self._observed = plan.config.speculation_length, dict[Request, _Observed]()
        reserved = model.reserved_in(model.windows[0])
        self._limits = replace(limits_of(plan), pages=model.pages, reserved_pages=reserved, reserves_all_groups=True)
        self._executor = head.new_executor(self._limits, Timeline(), None)
        self._hidden, self._has_shapes = plan.decoder.head.layer.hidden, not head.backend.uses_host_memory
        tokens = plan.source.draft_head and plan.source.draft_head.tokens
        self._tokens = torch.tensor(tokens, device="cpu") if tokens else None
        shapes = [spec.saved(layer, model.page_size) for layer, spec in enumerate(plan.caches)]
        self._blank = {
            name: torch.zeros(each.sizes, dtype=each.dtype, device="cpu")
            for one in shapes
            for name, each in one.items()
        }

    def observe(self, request: Request, row: Row, taps: Tensor) -> None:
        if not (request.drafter or request.keeps_all_pages or self._model.prefix_caching):
            return  # nothing will draft from its pages
        known = self._observed.get(request)
        if known and known.pages is row.pages and known.start <= row.start <= known.end:
            earlier = known.taps if known.end == row.start else [torch.cat(known.taps)[: row.start - known.start]]
            self._observed[request] = _Observed(row.pages, known.start, [*earlier, taps], row.end)
        else:
            self._observed[request] = _Observed(row.pages, row.start, [taps], row.end)

    def catch_up(self) -> None:
        if any(each.end - each.start > _MOST_BEHIND + self.length for each in self._observed.values()):
            self._write(
                [request for request, each in self._observed.items() if each.end - each.start > 1 + self.length]
            )

    def propose(self, counts: Mapping[Request, int]) -> dict[Request, list[int]]:
        rows = {request: self._row(request, len(request.tokens) - 1, Want.LAST_LOGITS) for request in counts}
        running = {request: row for request, row in rows.items() if row and row.end == len(request.tokens) - 1}
        drafts: dict[Request, list[int]] = {request: [] for request in running}
        while running and (outputs := self._run(list(running.values()))):
            logits, features = torch.stack(outputs).tensor_split([-self._hidden], dim=1)
            following = {}
            for (request, row), tokens, state in zip(
                running.items(), self._sample(logits, running, drafts), features, strict=True
            ):
                drafts[request] += tokens
                if tokens and len(drafts[request]) < counts[request] and row.end < request.capacity:
                    following[request] = row._replace(tokens=tokens, start=row.end, features=state[None], is_draft=True)
            running = following
        return drafts

    def forget(self, request: Request) -> None:
        known = self._observed.get(request)
        if known and not request.error and known.start < request.published * self._model.page_size:
            self._write([request])  # since its cached pages outlive it
        self._observed.pop(request, None)

    def read_kv(self, request: Request) -> SavedCache:
        self._write([request])
        saved = self._executor.read_kv(self._tables(request.pages), request.prompt_length, 0)
        return {DRAFT_PREFIX + name: tensor for name, tensor in saved.items()}

    def write_kv(self, kv: SavedCache, index: int, pages: Sequence[int]) -> None:
        head_kv = {name.removeprefix(DRAFT_PREFIX): each for name, each in kv.items() if name.startswith(DRAFT_PREFIX)}
        self._executor.write_kv(head_kv or self._blank, index if head_kv else 0, [pages[0]] * len(self._limits.windows))

    def limited_to(self, length: int) -> "HeadDrafter":
        """The same head and cache, for a call that drafts fewer tokens."""
        other = copy.copy(self)
        other.length = min(length, self.length)
        return other

    def close(self) -> None:
        del self._executor
        self._observed.clear()

    def _tables(self, pages: Sequence[Sequence[int]]) -> list[Sequence[int]]:
        """The model's first page group reaches furthest back, or at least as far as the head does."""
        return [pages[0]] * len(self._limits.windows)

    def _row(self, request: Request, end: int, want: Want) -> Row | None:
        """Take a request's taps before `end` as a row. The last that is sure stays, since drafts may start from it."""
        known = self._observed.get(request)
        if known is None or known.pages is not request.pages or (end := min(end, known.end)) <= known.start:
            return None
        taps, kept = torch.cat(known.taps), max(min(end, len(request.tokens) - 1) - 1, known.start)
        self._observed[request] = known._replace(start=kept, taps=[taps[kept - known.start :].clone()])
        following = [*request.tokens[known.start + 1 : end + 1], 0][: end - known.start]  # 0 until it is sampled
        tokens = [token if token < self._model.vocabulary else 0 for token in following]  # an image's may be beyond
        tables, sampling = self._tables(known.pages), request.sampling_state()
        return Row(tokens, known.start, end, tables, want, sampling, features=taps[: len(tokens)])

    def _write(self, requests: list[Request]) -> None:
        rows = (self._row(request, len(request.tokens), Want.NOTHING) for request in requests)
        self._run(list(filter(None, rows)))
        for request in [request for request, each in self._observed.items() if each.pages is not request.pages]:
            del self._observed[request]

    def _run(self, rows: list[Row]) -> list[Tensor]:
        """Run the rows, a chunk of each at a time. Returns their last outputs, or none if the head fails."""
        chunk, outputs = self._limits.chunk, dict[int, RowResult]()
        try:
            for first in range(0, max((len(row.tokens) for row in rows), default=0), chunk):
                pieces = {at: self._piece(row, first, chunk) for at, row in enumerate(rows) if first < len(row.tokens)}
                outputs.update(zip(pieces, self._executor.launch(list(pieces.values()), None).read(), strict=True))
        except Exception as error:  # such as a pool that can't grow
            warnings.warn(f"A step goes on without its draft head: {error}", stacklevel=2)
            return []
        return [outputs[at].logits[-1] for at, row in enumerate(rows) if row.want is not Want.NOTHING]

    def _piece(self, row: Row, first: int, count: int) -> Row:
        piece = row.piece(first, count)._replace(features=row.features[first : first + count])
        if piece.end < row.end:
            return piece._replace(want=Want.NOTHING)
        is_short = row.want is not Want.NOTHING and len(piece.tokens) <= 1 + self.length
        return piece._replace(drafts=len(piece.tokens) - 1) if is_short and self._has_shapes else piece  # to be batched

    def _sample(
        self, logits: Tensor, rows: Mapping[Request, Row], drafts: Mapping[Request, list[int]]
    ) -> list[list[int]]:
        """A token for each row, with its request's parameters and the noise that the model will use. None after NaN."""
        if self._tokens is not None:
            logits = logits.new_full((len(logits), self._model.vocabulary), RULED_OUT).index_copy_(
                1, self._tokens, logits
            )
        states = [row.sampling._replace(tokens=request.tokens + drafts[request]) for request, row in rows.items()]
        asked = [(place, state, ()) for place, state in enumerate(states)]
        results = sample_together(self._sampler, logits.contiguous().numpy(), asked, self._model.vocabulary)
        return [list(result.tokens) for result in results]
