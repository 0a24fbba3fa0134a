"""A model whose graphs are ready and whose weights are in memory."""

from dataclasses import dataclass, replace
from typing import Any

from ..backends.backend import Backend
from ..backends.neuron.backend import NeuronBackend
from ..backends.neuron.session import Session
from ..engine.core import Core
from ..engine.executor import Limits
from ..engine.timeline import Timeline
from ..export.neuron import has_device
from ..export.plan import Plan
from ..export.tensors import CheckedTensors
from .executor import LocalExecutor, Tap, limits_of
from .program_executor import ProgramExecutor
from .weights import PlacedWeights


@dataclass(frozen=True)
class Loaded:
    plan: Plan
    backend: Backend
    weights: PlacedWeights
    session: Session | None = None  # if it is on a Neuron device

    @classmethod
    def place(cls, plan: Plan, backend: Backend, tensors: CheckedTensors) -> "Loaded":
        weights = PlacedWeights(plan, backend, tensors)
        if isinstance(backend, NeuronBackend) and backend.is_compiled and has_device(plan):
            return cls(plan, backend, weights, backend.start(weights.hand_over(tensors)))
        return cls(plan, backend, weights)

    def with_settings(self, **settings: Any) -> "Loaded":
        """On the same graphs, so only for settings that switch something off."""
        return replace(self, plan=replace(self.plan, config=self.plan.config.model_copy(update=settings)))

    def new_core(self, limits: Limits | None = None, tap: Tap | None = None) -> Core:
        """With a KV pool of its own. But a Neuron device has one, for one core at a time, and its programs no tap."""
        limits, timeline = limits or limits_of(self.plan), Timeline()
        if self.session is None:
            return Core(LocalExecutor(self.plan, self.backend, self.weights, limits, timeline, tap), limits, timeline)
        limits = replace(limits, pages=min(limits.pages, self.plan.config._pages))
        return Core(ProgramExecutor(self.plan, self.session, limits, timeline), limits, timeline)
