"""The memory that a plan needs on a rank, and the memory that a rank has."""

from typing import NamedTuple

from ..backends.registry import choose_backend
from ..errors import DeviceError
from .memory import pipeline_stages, pool_bytes
from .plan import Plan


class Footprint(NamedTuple):
    """The bytes of one rank."""

    weights: int
    kv: int

    @property
    def total(self) -> int:
        return self.weights + self.kv


def footprint(plan: Plan, pages: int | None = None) -> Footprint:
    """The footprint of the rank that holds most, with a KV pool of so many pages or by default the config's."""
    config, footprints = plan.config, []
    backend, _ = choose_backend(config.target, config.enforce_eager, plan.source.stores)
    for stage in pipeline_stages(plan):
        weights = sum(backend.weight_bytes(plan.operand(weight)) for weight in stage.weights)
        footprints.append(Footprint(weights, pool_bytes(stage, config.max_batch_size)(pages or config.num_pages)))
    return max(footprints, key=lambda footprint: footprint.total)


def memory_per_rank(plan: Plan) -> int:
    """The bytes that a rank has, or 0 if only its device could tell and that isn't here."""
    backend = plan.backend_class
    memory = backend.total_memory(plan.config) or 0
    return memory // plan.config.local_ranks_size if backend.uses_host_memory else memory


def check_neuron_fit(plan: Plan) -> None:
    """Refuse fixed shapes that no device could load, before an hour is spent on compiling them."""
    if not plan.backend_class.fixed_shapes:
        return
    needs, memory = footprint(plan), memory_per_rank(plan)
    if needs.total > memory:
        raise DeviceError(
            f"The weights take {needs.weights / 1e9:,.1f} GB and the KV pool {needs.kv / 1e9:,.1f} GB, but a rank on "
            f"{plan.config.target} has {memory / 1e9:,.1f} GB. Use a smaller model, batch_size or sequence_length; "
            "`plan` shows what fits."
        )
