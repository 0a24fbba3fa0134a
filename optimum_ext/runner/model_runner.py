"""Running steps in this process, which has the whole model or one rank's part."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.backend import Backend, RankLinks
from ..configs.resolved import ResolvedConfig
from ..configs.shapes import USUAL_LENGTH
from ..engine.executor import Limits, Row, Want
from ..engine.timeline import Timeline
from ..modeling.decoder import AnyStage
from ..ops.sampling import SamplingTensors
from ..plan.memory import is_shortened
from ..plan.plan import Plan
from .batches import Batch, Buckets, Call, Shape, build_batch, build_capacities, is_capped, packed_calls, wants_logits
from .cache import allocate_pools, grow_pools, page_of, read_sequence
from .launched import Called, LaunchedStep
from .sampling import sampling_tensors
from .slices import Slices
from .stages import HiddenStateHook, Stages
from .transfer import HostCopy, to_device
from .weights import PlacedWeights

_MOST_LOGPROBS = 32  # that the device gives unasked. A call that wants more is sampled on the host


def limits_of(plan: Plan) -> Limits:
    config = plan.config
    return Limits(
        batch_size=config.batch_size,
        max_batch_size=config.max_batch_size,
        continuous_batching=config.continuous_batching,
        sequence_length=config.sequence_length,
        max_context_length=config.max_context_length,
        chunk=config.chunk_size,
        budget=config.chunk_size * config.ctx_batch_size,
        pages=config.num_pages,
        reserved_pages=_reserved_pages(config),
        page_size=config.pa_block_size,
        vocabulary=plan.decoder.embedding.layer.vocabulary,
        model_limit=plan.decoder.longest_sequence,
        is_bound_by_memory=is_shortened(plan),
        prefix_caching=config.is_prefix_caching,
        max_topk=config.max_topk if config.on_device_sampling else None,
        overlap=config.async_mode and config.pp_degree == 1,
        stages=config.pp_degree,
        reencode_beyond=plan.decoder.long_beyond,
        prompts_apart=config.capacity_factor is not None,
        prefill_only=config.role == "prefill",
    )


def _reserved_pages(config: ResolvedConfig) -> int:
    """The whole pool if the user has sized it. Under a chosen length, only what requests of a usual length need."""
    if config.is_neuron or config.pa_num_blocks or not config.is_length_automatic:
        return config.num_pages
    return config.max_batch_size * min(config.pages_per_sequence, -(-USUAL_LENGTH // config.pa_block_size))


class LocalExecutor:
    """Launching never waits for the device."""

    def __init__(
        self,
        plan: Plan,
        backend: Backend,
        weights: PlacedWeights,
        limits: Limits,
        timeline: Timeline,
        hook: HiddenStateHook | None = None,
        links: RankLinks | None = None,
    ) -> None:
        decoder, config = plan.decoder, plan.config
        self._device, self._limits, self._timeline = backend.device, limits, timeline
        self._host_sampler, self._slices = backend.host_sampler, Slices.of(plan, links, backend.device)
        self._calls = Buckets.of(config).calls if backend.static_shapes else packed_calls

        def bind(stage: AnyStage) -> Callable[..., Any]:
            return backend.bind(plan.graph(stage), weights.of(stage))

        self.kv = allocate_pools(plan, limits, backend.device)
        self._stages, place = Stages(plan, bind, weights, self.kv, hook, links), plan.place
        # A stage's other ranks would only get the same logits again, unless they need the tokens before the host does.
        has_head = place.is_last and (place.index == 0 or self._slices is not None or limits.overlap)
        self._head = bind(plan.shard.head) if has_head else None
        self._sampling_head = bind(plan.sampling_head) if has_head and plan.sampling_head else None
        # What the sampling head gives. The rest takes the plain one.
        sampled = {Want.NOTHING, Want.TOKEN, Want.TOKEN_AND_LOGITS, *[Want.LAST_LOGITS] * config.output_logits}
        self._sampled = sampled if config.on_device_sampling else set()
        self._sampler_logprobs: int | None = None  # the most that the back end's sampler gives, if it is used
        self._capacity = decoder.expert_capacity(config.capacity_factor) if config.capacity_factor else None
        self._assignments_per_token = decoder.assignments_per_token

    def launch(self, rows: Sequence[Row], after: LaunchedStep | None) -> LaunchedStep:
        if len(self.kv[-1]) <= self._limits.pages:  # the pool may still grow
            self._make_room(max(max(row.pages[0]) for row in rows))
        step = LaunchedStep(
            rows, self._limits.vocabulary, self._assignments_per_token, self._timeline, self._host_sampler, self._slices
        )
        for members, shape, samples in self._split(rows):
            if call := self._call([rows[index] for index in members], members, shape, samples, after):
                step.calls.append(call)
        return step

    def read_kv(self, pages: Sequence[Sequence[int]], length: int) -> list[Tensor]:
        return [read_sequence(pool, pages[0], length) for pool in self.kv]

    @torch.inference_mode()
    def write_kv(self, kv: Sequence[Tensor], index: int, pages: Sequence[int]) -> None:
        self._make_room(page := pages[0])
        for pool, sequence in zip(self.kv, kv, strict=True):
            pool[page] = page_of(sequence, index, pool.shape[3])

    def _make_room(self, page: int) -> None:
        """Grow the pool, if need be, to hold this page. It at least doubles, so copying costs a constant a page."""
        if page > (held := len(self.kv[-1]) - 1):
            self._grow(min(max(page, 2 * held), self._limits.pages))

    @torch.inference_mode()
    def _grow(self, pages: int) -> None:
        grow_pools(self.kv, pages)

    def _split(self, rows: Sequence[Row]) -> Iterator[tuple[list[int], Shape | None, bool]]:
        """The calls, and whether each ends in the sampling head."""
        groups: dict[bool, list[int]] = {}
        for index, row in enumerate(rows):
            groups.setdefault(row.want in self._sampled, []).append(index)
        for samples, group in groups.items():
            calls: Iterator[Call] = self._calls([rows[index] for index in group])
            for members, shape in calls:
                own = [group[member] for member in members]
                yield own, shape, samples or all(self._suits_the_sampler(rows[index]) for index in own)

    def _sample_on_device(self, plan: Plan, sampler_for: Callable[[int, int], Callable[..., Tensor] | None]) -> None:
        """Without on_device_sampling too, use the back end's sampler wherever it picks what the host would."""
        most = min(_MOST_LOGPROBS, self._limits.vocabulary)
        if plan.config.on_device_sampling or self._slices is not None:
            return
        if sampler := sampler_for(self._limits.vocabulary, most):
            self._sampler_logprobs = most
            if head := self._head:
                self._sampling_head = lambda hidden, *draws: sampler(head(hidden), *draws)

    def _suits_the_sampler(self, row: Row) -> bool:
        if (most := self._sampler_logprobs) is None or row.want is Want.NOTHING:
            return most is not None
        return row.want is Want.TOKEN and not row.drafts and (row.sampling.params.logprobs or 0) <= most

    @torch.inference_mode()
    def _call(
        self, rows: Sequence[Row], members: list[int], shape: Shape | None, samples: bool, after: LaunchedStep | None
    ) -> Called | None:
        limits, span = self._limits, self._timeline.span
        with span("inputs"):
            batch = build_batch(rows, shape, limits.page_size, limits.reencode_beyond, self._device)
            if after is not None:
                self._fill_blanks(rows, batch, after)
            caps = self._caps(rows, batch)
        with span("blocks", rows=len(rows), tokens=len(batch.tokens)):
            hidden = self._stages.forward(rows, batch, caps)
        if self._head is None:
            return None
        call = Called(members, batch.logit_ranges, dropped=HostCopy(caps[1]) if caps else None)
        if any(row.want is not Want.NOTHING for row in rows):
            logits = self._sample(rows, shape, batch, hidden, call) if samples else self._score(hidden)
            if logits is not None and wants_logits(rows, samples):
                call.logits = HostCopy(logits)
        return call

    def _fill_blanks(self, rows: Sequence[Row], batch: Batch, after: LaunchedStep) -> None:
        blanks = {at: row.follows for at, row in zip(batch.offsets, rows, strict=True) if row.follows is not None}
        if blanks:
            places = to_device(torch.tensor(list(blanks), device="cpu"), self._device)
            batch.tokens.index_copy_(0, places, after.tokens_of(list(blanks.values())))

    def _caps(self, rows: Sequence[Row], batch: Batch) -> tuple[Tensor, ...]:
        """For a call with a prompt under a capacity factor: each row's capacity, and its count of what is dropped."""
        if not is_capped(rows, self._capacity):
            return ()
        capacities = build_capacities(rows, len(batch.rows.length), self._capacity)
        return to_device(capacities, self._device), torch.zeros_like(batch.rows.length)

    def _score(self, hidden: Tensor) -> Tensor:
        assert self._head is not None
        with self._timeline.span("head"):
            return self._head(hidden)

    def _sample(self, rows: Sequence[Row], shape: Shape | None, batch: Batch, hidden: Tensor, call: Called) -> Any:
        """Returns the logits too, if the head gives them."""
        with self._timeline.span("inputs"):
            wanting = [row.sampling for row in rows if row.want is not Want.NOTHING]
            draws = sampling_tensors(wanting, shape, self._limits.vocabulary, self._device)
            self._fill_history(rows, batch, draws)
        with self._timeline.span("head"):
            call.drawn, logits = self._draw(hidden, draws)
        call.draws = HostCopy(call.drawn)
        return logits

    def _fill_history(self, rows: Sequence[Row], batch: Batch, draws: SamplingTensors) -> None:
        if any(row.sampling.unread for row in rows if row.want is not Want.NOTHING):
            draws.history[:, 0] = batch.tokens.index_select(0, batch.logit_index)

    def _draw(self, hidden: Tensor, draws: SamplingTensors) -> tuple[Tensor, Tensor | None]:
        assert self._sampling_head is not None
        result = self._sampling_head(hidden, *draws)
        return (result, None) if isinstance(result, Tensor) else (result[0], result[1])
