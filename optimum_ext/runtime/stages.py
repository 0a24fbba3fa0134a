"""A call's way through this rank's embedding and blocks, from the pipeline stage before it to the one after."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..engine.executor import Row
from ..export.plan import Plan
from ..modeling.decoder import AnyStage, Decoder
from ..modeling.layers.positions import Positions
from ..parallel.links import Links
from .batches import Batch
from .weights import PlacedWeights

Spans = Sequence[tuple[Row, range]]  # rows, with where their last tokens lie in a stage's output

# Sees each stage's output, [tokens, hidden], and may change it in place. The embedding is stage 0.
# The last block gives only the tokens whose logits are wanted.
Tap = Callable[[int, Tensor, Spans], None]


class _Layer(NamedTuple):
    number: int  # of its stage
    plain: Callable[..., Tensor]
    capped: Callable[..., Tensor] | None
    pool: int  # its place among this rank's KV tensors, which are replaced when they grow
    scheme: Positions
    by_position: bool


class Stages:
    def __init__(
        self,
        plan: Plan,
        bind: Callable[[AnyStage], Callable[..., Any]],
        weights: PlacedWeights,
        kv: Sequence[Tensor],
        tap: Tap | None,
        links: Links | None,
    ) -> None:
        def layers(decoder: Decoder) -> list[_Layer]:
            capped, bound = decoder.capped_blocks(plan.config.capacity_factor), []
            for pool, index in enumerate(plan.layers):
                stage, other = decoder.blocks[index], bind(capped[index]) if index in capped else None
                scheme = stage.layer.attention.positions
                bound.append(_Layer(index + 1, bind(stage), other, pool, scheme, stage.layer.by_position))
            return bound

        self._kv = kv
        self._tap, self._links, self._last = tap, links, len(plan.own.blocks)
        self._host_embedding, self._width = weights.host_embedding, plan.own.head.layer.hidden
        self._embedding = bind(plan.own.embedding) if plan.place.is_first and not plan.embeds_on_host else None
        self._layers = self._prompt_layers = layers(plan.own)
        self._schemes = {layer.scheme for layer in self._layers}
        if plan.by_position:  # these two are an op each, which needs no compiling
            self._prompt_layers = layers(plan.by_position)
            self._scatter, self._rejoin = (partial(own.layer, weights.of(own)) for own in plan.own.around_positions)

    def forward(self, rows: Sequence[Row], batch: Batch, caps: tuple[Tensor, ...]) -> Tensor:
        """-> [wanted, hidden], on the last pipeline stage"""
        self.send(hidden := self.run(rows, batch, caps, self.tables(batch), self.receive(batch, caps)), caps)
        return hidden

    def tables(self, batch: Batch) -> list[Tensor]:
        return [scheme.table(batch.positions, batch.regimes) for scheme in self._schemes]

    def receive(self, batch: Batch, caps: tuple[Tensor, ...]) -> Tensor | None:
        """From the host's embedding, or the stage before. The counts of what was dropped travel with the latter."""
        if self._host_embedding:
            return self._host_embedding(batch.tokens, batch.positions)
        if (before := self._links.before if self._links else None) is None:
            return None
        hidden = before.receive(batch.tokens.new_empty((len(batch.tokens), self._width), dtype=torch.float32))
        if caps:
            caps[1].copy_(before.receive(caps[1]))
        return hidden

    def run(
        self, rows: Sequence[Row], batch: Batch, caps: tuple[Tensor, ...], tables: list[Tensor], hidden: Tensor | None
    ) -> Tensor:
        """What lies between receiving and sending."""
        if hidden is None:
            assert self._embedding is not None
            hidden = self._embedding(batch.tokens, batch.positions)
        if self._embedding or self._host_embedding:
            self._show(0, hidden, rows, batch)
        table_of, is_split, links = dict(zip(self._schemes, tables, strict=True)), False, self._links
        has_prompt = links is not None and any(len(row.tokens) > 1 + row.drafts for row in rows)
        for number, plain, capped, pool, scheme, by_position in self._prompt_layers if has_prompt else self._layers:
            if by_position != is_split:
                hidden = self._scatter(hidden) if by_position else self._rejoin(hidden, batch.rows.slots)
                is_split = by_position
            kv, keep = self._kv[pool], batch.every_token[: len(hidden)] if is_split else batch.every_token
            inputs = (hidden, kv, table_of[scheme], batch.logit_index if number == self._last else keep, *batch.rows)
            hidden = capped(*inputs, *caps) if caps and capped else plain(*inputs)
            if links:
                links.pulse.tick()
            if self._tap:
                hidden, is_split = self._rejoin(hidden, batch.rows.slots) if is_split else hidden, False
                self._show(number, hidden, rows, batch)
        return self._rejoin(hidden, batch.rows.slots) if is_split and links and links.after else hidden

    def send(self, hidden: Tensor, caps: tuple[Tensor, ...]) -> None:
        if self._links and self._links.after:
            for tensor in (hidden, *caps[1:]):
                self._links.after.send(tensor)

    def _show(self, number: int, hidden: Tensor, rows: Sequence[Row], batch: Batch) -> None:
        if self._tap:
            spans = [range(first, first + len(row.tokens)) for row, first in zip(rows, batch.offsets, strict=True)]
            if number == self._last:
                spans = [range(wanted.start, wanted.stop) for wanted in batch.logit_ranges]
            self._tap(number, hidden, list(zip(rows, spans, strict=True)))
