"""A call's way through this rank's embedding and blocks, from the pipeline stage before it to the one after."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.backend import RankLinks
from ..engine.executor import Row
from ..modeling.decoder import AnyStage, Decoder
from ..modeling.layers.positions import Positions
from ..plan.plan import Plan
from .batches import Batch
from .weights import PlacedWeights

Spans = Sequence[tuple[Row, range]]  # rows, with where their last tokens lie in a stage's output

# Sees each stage's output, [tokens, hidden], and may change it in place. The embedding is stage 0.
# The last block gives only the tokens whose logits are wanted.
HiddenStateHook = Callable[[int, Tensor, Spans], None]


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
        hook: HiddenStateHook | None,
        links: RankLinks | None,
    ) -> None:
        def layers(decoder: Decoder) -> list[_Layer]:
            capped, bound = decoder.capped_blocks(plan.config.capacity_factor), []
            for pool, index in enumerate(plan.layers):
                stage, other = decoder.blocks[index], bind(capped[index]) if index in capped else None
                scheme = stage.layer.attention.positions
                bound.append(_Layer(index + 1, bind(stage), other, pool, scheme, stage.layer.by_position))
            return bound

        self._kv = kv
        self._hook, self._links, self._last = hook, links, len(plan.shard.blocks)
        self._host_embedding, self._width = weights.host_embedding, plan.shard.head.layer.hidden
        self._embedding = bind(plan.shard.embedding) if plan.place.is_first and not plan.embeds_on_host else None
        self.receives, self.sends = self._embedding is None, not plan.place.is_last
        self._layers = self._split = layers(plan.shard)
        self._schemes = list(dict.fromkeys(layer.scheme for layer in self._layers))
        self._splitting = plan.shard.blocks[0].layer.ranks if plan.by_position else None
        if plan.by_position:  # these two are an op each, which needs no compiling
            self._split = layers(plan.by_position)
            self._scatter, self._rejoin = (partial(own.layer, weights.of(own)) for own in plan.shard.around_positions)

    def forward(self, rows: Sequence[Row], batch: Batch, caps: tuple[Tensor, ...]) -> Tensor:
        """-> [wanted, hidden], on the last pipeline stage"""
        self.send(hidden := self.run_now(rows, batch, caps, self.tables(batch), self.receive(batch, caps)), caps)
        return hidden

    def own_count(self, rows: Sequence[Row], tokens: int) -> int:
        """How many of the tokens a rank takes if the call is split by position, and otherwise 0."""
        has_prompt = self._splitting and any(len(row.tokens) > 1 + row.drafts for row in rows)
        return self._splitting.share(tokens) if self._splitting and has_prompt else 0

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

    def run_now(
        self, rows: Sequence[Row], batch: Batch, caps: tuple[Tensor, ...], tables: list[Tensor], hidden: Tensor | None
    ) -> Tensor:
        """`run`, with its Python called at once."""
        own_tokens = batch.every_token[:count] if (count := self.own_count(rows, len(batch.tokens))) else None
        return self.run(batch, caps, tables, hidden, own_tokens, partial(self.show, rows, batch), lambda call: call())

    def run(
        self,
        batch: Batch,
        caps: tuple[Tensor, ...],
        tables: list[Tensor],
        hidden: Tensor | None,
        own_tokens: Tensor | None,
        show: Callable[[int, Tensor], None],
        call: Callable[[Callable[[], None]], None],
    ) -> Tensor:
        """What lies between receiving and sending. With `own_tokens`, which counts a rank's, it is split by position.

        It reaches Python only through `show`, for the tap, and `call`, so a back end can trace it.
        """
        if hidden is None:
            assert self._embedding is not None
            hidden = self._embedding(batch.tokens, batch.positions)
        if self._hook and (self._embedding or self._host_embedding):
            show(0, hidden)
        table_of, is_split, links = dict(zip(self._schemes, tables, strict=True)), False, self._links
        for number, plain, capped, pool, scheme, by_position in self._layers if own_tokens is None else self._split:
            if by_position != is_split:
                hidden = self._scatter(hidden, own_tokens) if by_position else self._rejoin(hidden, batch.rows.slots)
                is_split = by_position
            keep = batch.logit_index if number == self._last else own_tokens if is_split else batch.every_token
            inputs = (hidden, self._kv[pool], table_of[scheme], keep, *batch.rows)
            hidden = capped(*inputs, *caps) if caps and capped else plain(*inputs)
            if links:
                call(links.tick)
            if self._hook:
                hidden, is_split = self._rejoin(hidden, batch.rows.slots) if is_split else hidden, False
                show(number, hidden)
        return self._rejoin(hidden, batch.rows.slots) if is_split and self.sends else hidden

    def send(self, hidden: Tensor, caps: tuple[Tensor, ...]) -> None:
        if self._links and self._links.after:
            for tensor in (hidden, *caps[1:]):
                self._links.after.send(tensor)

    def show(self, rows: Sequence[Row], batch: Batch, number: int, hidden: Tensor) -> None:
        if self._hook:
            spans = [range(first, first + len(row.tokens)) for row, first in zip(rows, batch.offsets, strict=True)]
            if number == self._last:
                spans = [range(wanted.start, wanted.stop) for wanted in batch.logit_ranges]
            self._hook(number, hidden, list(zip(rows, spans, strict=True)))
