"""Steps on a device where launching takes longer than running.

All of a call's inputs travel in one copy. A call that only generates is padded to a bucket, whose inputs lie in fixed
buffers. Its first run is recorded, and every later one is a replay.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..backends.backend import RankLinks, Recorder, Recording, Replaying
from ..engine.executor import Limits, Row, Want
from ..engine.timeline import Timeline
from ..errors import CompilationError
from ..ops import Rows
from ..ops.sampling import SamplingTensors
from ..plan.plan import Plan
from .batches import Batch, Buckets, Shape, build_batch, wants_logits
from .launched import Called, LaunchedStep
from .model_runner import LocalExecutor
from .sampling import penalised_counts, sampling_tensors
from .stages import HiddenStateHook
from .transfer import Buffers, HostCopy
from .weights import PlacedWeights

_HOST = torch.device("cpu")


@dataclass
class _Bucket:
    buffers: Buffers
    batch: Batch
    tables: list[Tensor]
    draws: SamplingTensors | None
    received: Tensor | None = None  # from the pipeline stage before
    replay: Recording | None = None


class ReplayExecutor(LocalExecutor):
    def __init__(
        self,
        plan: Plan,
        backend: Any,
        weights: PlacedWeights,
        limits: Limits,
        timeline: Timeline,
        hook: HiddenStateHook | None = None,
        links: RankLinks | None = None,
    ) -> None:
        super().__init__(plan, backend, weights, limits, timeline, hook, links)
        replaying: Replaying = backend
        self._is_strict = plan.source.options.require_compiled
        self._shapes, self._buckets = Buckets.of(plan.config), dict[Hashable, _Bucket]()
        through_the_host = hook is not None or (links is not None and links.groups and not links.has_nccl)
        self._new_recorder = replaying.new_recorder
        self._record: Recorder | None = None if through_the_host else self._new_recorder()
        self._sample_on_device(plan, replaying.sampler)

    def _grow(self, pages: int) -> None:
        """Recordings hold the addresses of the pool as it was, so they are made again."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # one may still be running
        self._record = self._record and self._new_recorder()  # a recorder's memory goes with its last recording
        self._buckets.clear()
        super()._grow(pages)

    def _split(self, rows: Sequence[Row]) -> Iterator[tuple[list[int], Shape | None, bool]]:
        for members, shape, samples in super()._split(rows):
            own = [rows[index] for index in members]
            yield members, self._shapes.for_replay(own, self._limits.batch_size) or shape, samples

    @torch.inference_mode()
    def _call(
        self, rows: Sequence[Row], members: list[int], shape: Shape | None, samples: bool, after: LaunchedStep | None
    ) -> Called | None:
        limits, span = self._limits, self._timeline.span
        is_wanted, keeps_logits = any(row.want is not Want.NOTHING for row in rows), wants_logits(rows, samples)
        is_replayed = self._shapes.for_replay(rows, limits.batch_size) is not None
        with span("inputs"):
            host = build_batch(rows, shape, limits.page_size, limits.reencode_beyond, _HOST)
            draws = self._build_draws(rows, shape) if samples and is_wanted else ()
            inputs = [*host[:3], *host.rows, host.logit_index, host.every_token, *self._stages.tables(host), *draws]
            # No part of it depends on the rank: NCCL wants all of them to record the same calls.
            key = shape, is_wanted, keeps_logits, *(own.shape for own in draws)
            bucket = self._buckets.get(key) if is_replayed else None
            if bucket is None:
                bucket = self._new_bucket(inputs, bool(draws))
                self._buckets |= {key: bucket} if is_replayed else {}
            bucket.buffers.fill(inputs)
            batch = bucket.batch._replace(logit_ranges=host.logit_ranges, offsets=host.offsets)
            if after is not None:
                self._fill_blanks(rows, batch, after)
            if bucket.draws:
                self._fill_history(rows, batch, bucket.draws)
            caps = self._caps(rows, batch)
        if (received := self._stages.receive(batch, caps)) is not None:
            bucket.received = received if bucket.received is None else bucket.received.copy_(received)

        def run() -> tuple[Tensor | None, ...]:
            hidden = self._stages.run_now(rows, batch, caps, bucket.tables, bucket.received)
            if self._head is None or not is_wanted:
                return hidden, None, None
            drawn, logits = self._draw(hidden, bucket.draws) if bucket.draws else (None, self._head(hidden))
            return None, drawn, logits if keeps_logits else None

        with span("blocks", rows=len(rows), tokens=len(batch.tokens)):
            hidden, drawn, logits = self._run(bucket, run, is_replayed)
        if hidden is not None:
            self._stages.send(hidden, caps)
        if self._head is None:
            return None
        copies = (None if own is None else HostCopy(own) for own in (drawn, logits, caps[1] if caps else None))
        return Called(members, host.logit_ranges, drawn, *copies)

    def _build_draws(self, rows: Sequence[Row], shape: Shape | None) -> SamplingTensors:
        wanting = [row.sampling for row in rows if row.want is not Want.NOTHING]
        if shape and not any(any(penalised_counts(draw)) for draw in wanting):
            shape = shape._replace(positions=1)  # which is the width of the histories
        return sampling_tensors(wanting, shape, self._limits.vocabulary, _HOST)

    def _new_bucket(self, inputs: Sequence[Tensor], has_draws: bool) -> _Bucket:
        buffers = Buffers(inputs, self._device)
        own, end = buffers.tensors, len(inputs) - len(SamplingTensors._fields) * has_draws
        batch = Batch(own[0], own[1], own[2], Rows(*own[3:8]), own[8], own[9], [], [])
        return _Bucket(buffers, batch, own[10:end], SamplingTensors(*own[end:]) if has_draws else None)

    def _run(self, bucket: _Bucket, run: Callable[[], Sequence[Any]], is_replayed: bool) -> Sequence[Tensor | None]:
        if bucket.replay:  # the next one overwrites its results, which a step in flight may still want
            return [None if own is None else own.clone() for own in bucket.replay()]
        results = run()  # which also compiles and checks the kernels, as can't be done while recording
        if is_replayed and self._record:
            try:
                bucket.replay = self._record(run)
            except RuntimeError as error:
                reason = str(error).strip().partition("\n")[0]
                if self._is_strict:
                    raise CompilationError(f"A step can't be recorded as a CUDA graph: {reason}") from error
                self._record = None
                warnings.warn(
                    f"A step can't be recorded as a CUDA graph, so generating is slower: {reason}", stacklevel=2
                )
        return results
