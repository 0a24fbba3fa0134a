"""A model whose graphs are ready and whose weights are in memory."""

from dataclasses import dataclass, replace
from typing import Any

from ..backends.backend import Backend
from ..engine.core import Core
from ..engine.executor import Limits
from ..engine.timeline import Timeline
from ..export.plan import Plan
from .executor import LocalExecutor, Tap, limits_of
from .weights import PlacedWeights


@dataclass(frozen=True)
class Loaded:
    plan: Plan
    backend: Backend
    weights: PlacedWeights

    def with_settings(self, **settings: Any) -> "Loaded":
        """On the same graphs, so only for settings that switch something off."""
        return replace(self, plan=replace(self.plan, config=self.plan.config.model_copy(update=settings)))

    def new_core(self, limits: Limits | None = None, tap: Tap | None = None) -> Core:
        """With a KV pool of its own."""
        limits, timeline = limits or limits_of(self.plan), Timeline()
        return Core(LocalExecutor(self.plan, self.backend, self.weights, limits, timeline, tap), limits, timeline)
