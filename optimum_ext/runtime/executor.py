"""Running steps in this process: the embedding, a loop over the blocks, and the head."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends.backend import Backend
from ..backends.memory import untouched
from ..engine.executor import Limits, Outcome, Row, Want
from ..errors import DeviceError, OptimumExtError, StepError
from ..export.plan import Plan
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
        plan.decoder.rope.long_beyond,
    )


class LocalExecutor:
    def __init__(self, plan: Plan, backend: Backend, weights: PlacedWeights, limits: Limits) -> None:
        decoder = plan.decoder
        self._device, self._rope, self._page_size = backend.device, decoder.rope, limits.page_size
        self._calls = Buckets.of(plan.config).calls if backend.static_shapes else packed_calls
        self._embedding, *self._blocks, self._head = (
            backend.bind(plan.graph(stage), weights.of(stage)) for stage in decoder.stages
        )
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
                batch = build_batch(called, shape, self._page_size, self._rope.long_beyond, self._device)
                logits = self._forward(batch)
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
        return outcomes

    @torch.inference_mode()
    def _forward(self, batch: Batch) -> Tensor:
        """The wanted logits, [wanted, vocabulary], on the host."""
        rotation = self._rope.rotation(batch.positions, batch.regimes)
        hidden = self._embedding(batch.tokens)
        keeps = [batch.every_token] * (len(self._blocks) - 1) + [batch.logit_index]
        for block, kv, keep in zip(self._blocks, self.kv, keeps, strict=True):
            hidden = block(hidden, kv, rotation, keep, *batch.rows)
        return self._head(hidden).cpu()


def _empty_pool(shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On the host a page takes memory only once it is written, so a pool costs what is in use."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    return untouched(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)
