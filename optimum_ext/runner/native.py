"""Steps on a back end that runs a whole pass, from the tokens to the sampled ones, in one native call.

The pass is traced once for each kind of call, such as with a sampler or with no head, and then holds for any sizes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.backend import CompiledStep, RankLinks, WholeSteps
from ..engine.executor import Limits, Row, Want
from ..engine.timeline import Timeline
from ..ops import Rows
from ..ops.graph import Operand
from ..ops.sampling import SamplingTensors, sampling_operands
from ..plan.plan import Plan
from .batches import Batch, Layout, Shape, is_capped, lay_out_batch, wants_logits
from .launched import Called, LaunchedStep
from .model_runner import LocalExecutor
from .sampling import SamplingArrays, sampling_arrays
from .stages import HiddenStateHook
from .transfer import HostCopy
from .weights import PlacedWeights


def _integers(*shape: str) -> Operand:
    return Operand(shape, torch.int32)


_TOKENS, _PER_ROW, _OWN = _integers("tokens"), _integers("rows"), _integers("own")
# The columns of a batch's layout.
_BATCH = (*[_TOKENS] * 4, *[_PER_ROW] * 3, _integers("rows", "table_width"), _integers("wanted"), _TOKENS)


class _Kind(NamedTuple):
    """What a pass consists of, beside its blocks."""

    is_split: bool  # by position, between ranks
    is_capped: bool
    gives_draws: bool
    gives_logits: bool


class NativeExecutor(LocalExecutor):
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
        whole: WholeSteps = backend
        self._compiler, self._steps = whole.new_step_compiler(), dict[_Kind, CompiledStep]()
        self._sample_on_device(plan, whole.sampler)
        self._hidden = Operand(("tokens", plan.shard.head.layer.hidden), torch.float32)
        self._is_watched = hook is not None
        self._running: list[Any] = []  # the rows and the batch of the pass, for the tap

    def _grow(self, pages: int) -> None:
        """Steps hold the addresses of the pool as it was, so they are traced again."""
        self._steps.clear()
        super()._grow(pages)

    def _call(
        self, rows: Sequence[Row], members: list[int], shape: Shape | None, samples: bool, after: LaunchedStep | None
    ) -> Called | None:
        limits, stages, span = self._limits, self._stages, self._timeline.span
        with span("inputs"):
            layout = lay_out_batch(rows, None, limits.page_size, limits.reencode_beyond)
            wanting = [row.sampling for row in rows if row.want is not Want.NOTHING] if self._head else []
            has_draws, has_logits = samples and bool(wanting), bool(wanting) and wants_logits(rows, samples)
            own = stages.own_count(rows, layout.sizes["tokens"])
            kind = _Kind(bool(own), is_capped(rows, self._capacity), has_draws, has_logits)
            draws = sampling_arrays(wanting, None, limits.vocabulary) if has_draws else None
            sizes, addresses, others = layout.sizes, layout.addresses, list[Tensor]()
            is_blank = after is not None and any(row.follows is not None for row in rows)
            if is_blank or kind.is_capped or stages.receives or self._is_watched:
                others = self._prepare(rows, layout, draws, after)
            if own:
                sizes["own"] = own
                addresses.append(addresses[-1])  # the first of every_token
            addresses += [tensor.data_ptr() for tensor in others]
            if draws:
                sizes |= draws.sizes
                addresses += [field.buffer_info()[0] for field in draws.fields]
        step = self._steps.get(kind) or self._compile(kind)
        timer = span("model", rows=len(rows), tokens=sizes["tokens"])
        results = step(sizes, addresses, timer)
        caps = tuple(others[:2]) if kind.is_capped else ()
        if stages.sends:
            stages.send(torch.from_numpy(results[0]), caps)
        if self._head is None:
            return None
        call = Called(members, layout.logit_ranges, dropped=HostCopy(caps[1]) if caps else None)
        if has_draws:
            call.draws, call.drawn = results[0], torch.from_numpy(results[0]) if limits.overlap else None
        if has_logits:
            call.logits = HostCopy(torch.from_numpy(results[-1]))
        return call

    @torch.inference_mode()
    def _prepare(
        self, rows: Sequence[Row], layout: Layout, draws: SamplingArrays | None, after: LaunchedStep | None
    ) -> list[Tensor]:
        """The rarer work, which takes tensors. Returns the capacities and counts, and then what was received."""
        batch = layout.to(self._device)
        self._running[:] = rows, batch
        if after is not None:
            self._fill_blanks(rows, batch, after)
        if draws:
            self._fill_history(rows, batch, draws.to(self._device))
        received = self._stages.receive(batch, caps := self._caps(rows, batch))
        return [*caps] if received is None else [*caps, received.contiguous()]

    def _compile(self, kind: _Kind) -> CompiledStep:
        stages, running = self._stages, self._running
        inputs = [*_BATCH, *[_OWN] * kind.is_split, *[_PER_ROW] * 2 * kind.is_capped, *[self._hidden] * stages.receives]
        inputs += sampling_operands("wanted", self._limits.vocabulary) if kind.gives_draws else ()

        def show(number: int, hidden: Tensor) -> None:
            self._compiler.call_back(lambda own: stages.show(running[0], running[1], number, own), hidden)

        self._steps[kind] = self._compiler.compile(partial(self._run, kind, show), inputs)
        return self._steps[kind]

    def _run(self, kind: _Kind, show: Callable[..., None], *inputs: Tensor) -> list[Tensor]:
        """The pass, as it is traced."""
        stages, rest = self._stages, iter(inputs[len(_BATCH) :])
        batch = Batch(inputs[0], inputs[1], inputs[2], Rows(*inputs[3:8]), inputs[8], inputs[9], [], [])
        own_tokens = next(rest) if kind.is_split else None
        caps = (next(rest), next(rest)) if kind.is_capped else ()
        received = next(rest) if stages.receives else None
        hidden = stages.run(batch, caps, stages.tables(batch), received, own_tokens, show, self._compiler.call_back)
        if kind.gives_draws:
            drawn, logits = self._draw(hidden, SamplingTensors(*rest))
            return [drawn, logits] if kind.gives_logits and logits is not None else [drawn]
        return [self._head(hidden)] if kind.gives_logits and self._head else [hidden] * stages.sends
