"""Running steps in this process: the embedding, a loop over the blocks, and the head."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..backends.backend import Backend
from ..backends.memory import untouched
from ..engine.executor import Limits, Outcome, Row, Want
from ..errors import DeviceError, OptimumExtError, StepError
from ..export.plan import Plan
from ..modeling.decoder import AnyStage
from .batches import Batch, Buckets, build_batch, packed_calls
from .sampler import sample
from .weights import PlacedWeights


def limits_of(plan: Plan) -> Limits:
    config = plan.config
    return Limits(
        config.batch_size,
        config.continuous_batching,
        config.sequence_length,
        config.max_context_length,
        config.pa_num_blocks or config.max_batch_size * -(-config.sequence_length // config.pa_block_size),
        config.pa_block_size,
        plan.decoder.embedding.layer.vocabulary,
        plan.decoder.long_beyond,
        config.capacity_factor is not None,
    )


# Sees each stage's output, [tokens, hidden], with the call's rows and their offsets, and may change it in place.
# The embedding is stage 0. The last block gives only the tokens in the batch's `logit_index`.
Tap = Callable[[int, Tensor, Sequence[Row], Batch], None]


class LocalExecutor:
    def __init__(
        self, plan: Plan, backend: Backend, weights: PlacedWeights, limits: Limits, tap: Tap | None = None
    ) -> None:
        decoder, factor = plan.decoder, plan.config.capacity_factor
        self._device, self._limits, self._tap = backend.device, limits, tap
        self._calls = Buckets.of(plan.config).calls if backend.static_shapes else packed_calls

        def bind(stage: AnyStage) -> Callable[..., Tensor]:
            return backend.bind(plan.graph(stage), weights.of(stage))

        self._embedding, *self._blocks, self._head = map(bind, decoder.stages)
        self._capped = {index: bind(stage) for index, stage in decoder.capped_blocks(factor).items()}
        self._share = decoder.expert_share(factor) if factor else None
        self._assignments_a_token = sum(router.top_k for router in decoder.routers.values())
        self._schemes = [stage.layer.attention.positions for stage in decoder.blocks]
        sizes = {"pages": limits.pages + 1, "page_size": limits.page_size}
        shapes = [
            [sizes[size] if isinstance(size, str) else size for size in stage.layer.attention.state]
            for stage in decoder.blocks
        ]
        try:
            self.kv = [_empty_pool(shape, plan.config.torch_dtype, backend.device) for shape in shapes]
        except (OSError, OverflowError, RuntimeError) as cause:
            needed = sum(map(math.prod, shapes)) * plan.config.torch_dtype.itemsize
            raise DeviceError(
                f"A KV pool of {limits.pages:,} pages takes {needed / 1e9:,.1f} GB, which the {backend.device.type} "
                "doesn't have. Use a smaller batch_size, sequence_length or pa_num_blocks."
            ) from cause

    def step(self, rows: Sequence[Row]) -> list[Outcome]:
        outcomes = [Outcome()] * len(rows)
        for members, shape in self._calls(rows):
            called = [rows[index] for index in members]
            try:
                batch = build_batch(called, shape, self._limits.page_size, self._limits.reencode_beyond, self._device)
                caps = self._caps(called, batch)
                logits = self._forward(called, batch, caps)
            except (RuntimeError, MemoryError) as cause:
                if isinstance(cause, OptimumExtError):
                    raise
                raise StepError(f"A step failed: {str(cause) or 'out of memory'}") from cause
            scores = logits.numpy()
            for index, row, own in zip(members, called, batch.logit_ranges, strict=True):
                if row.want is Want.TOKEN:
                    outcomes[index] = sample(scores[own.start], row.draw)
                elif row.want is not Want.NOTHING:
                    outcomes[index] = Outcome(logits=logits[own])
            for index, row, dropped in zip(members, called, caps[1].tolist(), strict=False) if caps else ():
                assignments = len(row.tokens) * self._assignments_a_token * row.is_prompt
                outcomes[index] = outcomes[index]._replace(assignments=assignments, dropped=dropped)
        return outcomes

    def _caps(self, rows: Sequence[Row], batch: Batch) -> tuple[Tensor, ...]:
        """For a call with a prompt under a capacity factor: each row's capacity, and its count of what is dropped."""
        share = self._share
        if share is None or not any(row.is_prompt for row in rows):
            return ()
        capacities = [math.ceil(len(row.tokens) * (share if row.is_prompt and share < 1 else 1)) for row in rows]
        capacities += [0] * (len(batch.rows.length) - len(rows))
        return batch.rows.length.new_tensor(capacities), torch.zeros_like(batch.rows.length)

    @torch.inference_mode()
    def _forward(self, rows: Sequence[Row], batch: Batch, caps: tuple[Tensor, ...]) -> Tensor:
        """The wanted logits, [wanted, vocabulary], on the host."""
        tables = {scheme: scheme.table(batch.positions, batch.regimes) for scheme in set(self._schemes)}
        keeps = [batch.every_token] * (len(self._blocks) - 1) + [batch.logit_index]
        hidden = self._embedding(batch.tokens, batch.positions)
        if self._tap:
            self._tap(0, hidden, rows, batch)
        for index, (block, kv, scheme, keep) in enumerate(
            zip(self._blocks, self.kv, self._schemes, keeps, strict=True)
        ):
            if caps and index in self._capped:
                hidden = self._capped[index](hidden, kv, tables[scheme], keep, *batch.rows, *caps)
            else:
                hidden = block(hidden, kv, tables[scheme], keep, *batch.rows)
            if self._tap:
                self._tap(index + 1, hidden, rows, batch)
        return self._head(hidden).cpu()


def _empty_pool(shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On the host a page takes memory only once it is written, so a pool costs what is in use."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    return untouched(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)
