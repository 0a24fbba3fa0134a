"""Running steps on a Neuron device, each call as the smallest compiled program that can take it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..backends.backend import RankLinks
from ..backends.neuron.programs import Program
from ..backends.neuron.session import Session
from ..backends.neuron.steps import group_name
from ..engine.executor import Limits, Row, SamplingState, Want
from ..engine.sampling_params import SamplingParams
from ..engine.timeline import Timeline
from ..plan.plan import Plan
from .batches import Buckets, Shape, build_batch, build_capacities, is_capped, wants_logits
from .cache import page_of, read_sequence
from .launched import Called, LaunchedStep
from .sampling import fits_static_graph, sampling_tensors
from .slices import Slices
from .transfer import HostCopy
from .weights import HostEmbedding

_HOST = torch.device("cpu")
_NO_DRAW = SamplingState(SamplingParams(temperature=0), (), 0, 0)


class ProgramExecutor:
    """For the whole model or one rank's part. Inputs are made on the host, and launching waits for the results."""

    def __init__(
        self,
        plan: Plan,
        session: Session,
        limits: Limits,
        timeline: Timeline,
        links: RankLinks | None,
        host_embedding: HostEmbedding | None,
    ) -> None:
        decoder, config, self._host_embedding = plan.decoder, plan.config, host_embedding
        self._session, self._limits, self._timeline, self._links = session, limits, timeline, links
        *programs, self._scoring = session.steps.programs
        self._programs = sorted(programs, key=lambda own: (own.tokens, own.positions, not own.kernel))
        self._buckets, self._schemes, self._samples = Buckets.of(config), plan.shard.schemes, config.on_device_sampling
        self._capacity = decoder.expert_capacity(config.capacity_factor) if config.capacity_factor else None
        self._assignments_per_token, self._page_slots = decoder.assignments_per_token, plan.page_slots
        self._groups = {group_name(size): group for size, group in (links.groups if links else {}).items()}
        self._slices, self._width = Slices.of(plan, links, _HOST), decoder.head.layer.hidden
        self._reads = plan.place.is_last and (plan.place.index == 0 or self._slices is not None)

    def launch(self, rows: Sequence[Row], after: LaunchedStep | None) -> LaunchedStep:
        vocabulary = self._limits.vocabulary
        step = LaunchedStep(rows, vocabulary, self._assignments_per_token, self._timeline, None, self._slices)
        scored = [index for index, row in enumerate(rows) if row.want is Want.ALL_LOGITS]
        others = [index for index in range(len(rows)) if index not in scored]
        step.calls += [self._score(index, rows[index]) for index in scored]
        for members, _ in self._buckets.calls([rows[index] for index in others]):
            indices = [others[member] for member in members]
            step.calls.append(self._call(indices, [rows[index] for index in indices]))
        return step

    def read_kv(self, pages: Sequence[Sequence[int]], length: int) -> list[Tensor]:
        return [read_sequence(pool, pages[0], length) for pool in self._session.pools()]

    def write_kv(self, kv: Sequence[Tensor], index: int, pages: Sequence[int]) -> None:
        self._session.write_page(pages[0], [page_of(sequence, index, self._page_slots) for sequence in kv])

    def _call(self, members: list[int], rows: list[Row]) -> Called:
        program = next(program for program in self._programs if self._takes(program, rows))
        draws = [row.sampling for row in rows if row.want is not Want.NOTHING]
        # Otherwise the host draws from the logits, and as the device would have.
        samples = self._samples and program.samples and bool(draws) and fits_static_graph(draws)
        results, ranges = self._run(program, rows, draws if samples else [_NO_DRAW])
        call = Called(members, ranges)
        if not self._reads:
            return call
        with self._timeline.span("wait"):
            if samples:
                call.draws = HostCopy(results["drawn"].cpu())
            if wants_logits(rows, samples):
                call.logits = HostCopy(results["logits"].cpu())
            if is_capped(rows, self._capacity):
                call.dropped = HostCopy(results["dropped"].cpu())
        return call

    def _score(self, member: int, row: Row) -> Called:
        """Every token's logits, a piece of the row at a time."""
        call, stride, pieces = Called([member], [slice(0, len(row.tokens))]), self._scoring.stride, []
        for first in range(0, len(row.tokens), stride):
            piece = row._replace(tokens=row.tokens[first : first + stride], start=row.start + first)
            results, (own,) = self._run(self._scoring, [piece], [])
            if self._reads:
                pieces.append(results["logits"].cpu()[own])
        if not self._reads:
            return call
        call.logits = HostCopy(torch.cat(pieces))
        if is_capped([row], self._capacity):  # then it is one piece
            call.dropped = HostCopy(results["dropped"].cpu())
        return call

    def _takes(self, program: Program, rows: Sequence[Row]) -> bool:
        if (has_cap := is_capped(rows, self._capacity)) and program.share is None:
            return False
        return len(rows) <= program.rows and all(
            len(row.tokens) <= (program.stride if has_cap else program.undropped)
            and row.end <= program.positions
            and (program.all_logits or not row.drafts)
            and not (program.kernel and row.start)
            for row in rows
        )

    def _run(
        self, program: Program, rows: list[Row], draws: list[SamplingState]
    ) -> tuple[dict[str, Tensor], list[slice]]:
        limits, shape = self._limits, Shape(program.rows, program.stride, program.positions)
        with self._timeline.span("inputs"):
            batch = build_batch(rows, shape, limits.page_size, limits.reencode_beyond, _HOST)
            tensors = {"tokens": batch.tokens, "positions": batch.positions, **batch.rows._asdict(), **self._groups}
            tensors["logit_index"] = functional.pad(batch.logit_index, (0, program.wanted - len(batch.logit_index)))
            if self._host_embedding:
                tensors["hidden"] = self._host_embedding(batch.tokens, batch.positions)
            for index, scheme in enumerate(self._schemes):
                tensors[f"table{index}"] = scheme.table(batch.positions, batch.regimes)
            if program.share is not None:
                tensors["capacity"] = build_capacities(rows, program.rows, self._capacity)
            if program.samples:
                tensors |= sampling_tensors(draws, shape, limits.vocabulary, _HOST)._asdict()
        with self._timeline.span("blocks", rows=len(rows), tokens=program.tokens, program=program.name):
            return self._pass_through(program, tensors, is_capped(rows, self._capacity)), batch.logit_ranges

    def _pass_through(self, program: Program, tensors: dict[str, Tensor], has_cap: bool) -> dict[str, Tensor]:
        """Between pipeline stages, hidden states and the counts of what was dropped travel through the host."""
        if (links := self._links) is None:
            return self._session.run(program, tensors)
        dropped = torch.zeros(program.rows, dtype=torch.int32, device=_HOST)
        if links.before:
            hidden = torch.empty(program.tokens, self._width, dtype=torch.float32, device=_HOST)
            tensors["hidden"] = links.before.receive(hidden)
            dropped = links.before.receive(dropped) if has_cap else dropped
        results = self._session.run(program, tensors)
        if has_cap:
            results["dropped"] = dropped + results["dropped"].cpu() if "dropped" in results else dropped
        if links.after:
            for name in ("hidden", *["dropped"] * has_cap):
                links.after.send(results[name].cpu())
        links.tick()
        return results
