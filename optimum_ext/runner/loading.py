"""`LoadedModel`: a model whose graphs are compiled and whose weights are in memory."""

import warnings
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from typing_extensions import Self

from ..backends.backend import Backend, RankLinks
from ..engine.core import EngineCore
from ..engine.executor import Executor, Limits, Timeline
from ..modeling.weights import StoredTensor
from ..plan.memory import explain_shortening, fit_length, is_shortened
from ..plan.plan import Plan
from ..plan.tensors import CheckedTensors
from ..quantization.matrix import Matrix
from .cache import fit_pool, pages_with_room
from .model_runner import HiddenStateHook, ModelRunner, limits_of
from .readouts import LoadedReadout
from .tower import Tower
from .weights import PlacedWeights, StoredWeights


@dataclass(frozen=True)
class LoadedModel:
    """All of a model, or one rank's part, in this process. `DistributedModel` extends it to several ranks."""

    plan: Plan
    backend: Backend
    weights: StoredWeights
    links: RankLinks | None = None  # if it is one rank's part
    room: int | None = field(default=None, kw_only=True)  # the KV pages that `fit_to_memory` found room for
    # What runs on rank 0 alone, which `with_host_modules` adds.
    readout: LoadedReadout | None = field(default=None, kw_only=True)
    pooler: LoadedReadout | None = field(default=None, kw_only=True)
    tower: Tower | None = field(default=None, kw_only=True)
    draft: "LoadedModel | None" = field(default=None, kw_only=True)  # its draft head

    @classmethod
    def place(
        cls, plan: Plan, backend: Backend, tensors: CheckedTensors, links: RankLinks | None = None
    ) -> "LoadedModel":
        weights = PlacedWeights(plan, backend, tensors, links)
        weights.load(tensors, links)
        return cls(plan, backend, weights, links)

    def with_host_modules(self, tensors: CheckedTensors) -> Self:
        plan, decoder = self.plan, self.plan.decoder
        readout, pooler = (
            LoadedReadout(each, tensors.read) if each else None for each in (decoder.readout, decoder.pooler)
        )
        dtype = self.backend.tower_dtype(plan.config.torch_dtype)
        tower = Tower(plan.source, dtype, self.backend.device) if decoder.vision else None
        return replace(self, readout=readout, pooler=pooler, tower=tower)

    def with_draft_head(self, backend: Backend, tensors: CheckedTensors) -> Self:
        assert self.plan.draft is not None
        weights = PlacedWeights(self.plan.draft, backend, tensors, beside=self.weights)
        weights.load(tensors, None)
        return replace(self, draft=LoadedModel(self.plan.draft, backend, weights))

    def read(self, part: StoredTensor) -> Matrix:
        """One of the decoder's stored tensors."""
        on_host = (each.tensors[part] for each in (self.readout, self.pooler) if each and part in each.tensors)
        return tensor if (tensor := next(on_host, None)) is not None else self.weights.read(part)

    def borrowed(self) -> AbstractContextManager[None]:
        """Lend the cache to a check, if the device has only one."""
        assert isinstance(self.weights, PlacedWeights)
        return self.backend.borrow_cache(self.weights.loaded)

    def with_settings(self, **settings: Any) -> Self:
        """A view of this model with other settings. It keeps its graphs, so they may only switch something off."""
        return replace(self, plan=replace(self.plan, config=self.plan.config.with_changes(**settings)))

    def pages_with_room(self) -> int | None:
        return pages_with_room(self.plan)

    def fit_to_memory(self, room_beside_draft: int | None = None) -> Self:
        """Find the room for KV that every rank has. An automatic sequence_length is shortened to it, with a warning."""
        if (room := self.pages_with_room()) is not None and room_beside_draft is not None:
            room = min(room, room_beside_draft)
        if is_shortened(plan := fit_length(self.plan, room)):
            warnings.warn(explain_shortening(plan), stacklevel=2)
        return replace(self, plan=plan, room=room)

    def new_core(self, limits: Limits | None = None, hook: HiddenStateHook | None = None) -> EngineCore:
        """Start an engine with a new cache. With fixed shapes, all engines share one cache, and no hook is called."""
        limits, timeline = limits or fit_pool(self.plan, limits_of(self.plan), self.room), Timeline()
        if self.backend.fixed_shapes and self.backend.can_run:
            limits, hook = replace(limits, pages=min(limits.pages, self.plan.config.num_pages)), None
        return EngineCore(self.new_executor(limits, timeline, hook), limits, timeline)

    def new_executor(self, limits: Limits, timeline: Timeline, hook: HiddenStateHook | None) -> Executor:
        assert isinstance(self.weights, PlacedWeights)
        return ModelRunner(self.plan, self.backend, self.weights, limits, timeline, hook, self.links)

    def failure(self) -> Exception | None:
        """The error that has ended the model for good, such as a rank's death."""
        return None

    def close(self) -> None:
        """Stop the other ranks. This process's memory is freed with the last reference to the model."""
