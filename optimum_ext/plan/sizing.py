"""What a plan needs of a machine. No weights are read."""

import itertools
import math
from dataclasses import dataclass, replace

from ..backends.cpu.library import usual_instruction_set
from ..backends.cpu.packing import packed_bytes
from ..configs.neuron_config import NeuronConfig
from ..configs.parallel import DEGREES
from ..configs.target import CHIPS, GIB, INSTANCES, Instance
from ..errors import DeviceError
from ..modeling.decoder import AnyStage
from ..modeling.layers.block import Block
from ..modeling.weights import Weight
from .compilation import choose_backend
from .plan import Plan

_HOST_OVERHEAD = 2 * GIB  # an allowance for the system, torch and the SDK


@dataclass(frozen=True)
class Footprint:
    """Of the rank that holds most."""

    weights: int
    kv: int

    @property
    def total(self) -> int:
        return self.weights + self.kv


def footprint(plan: Plan, pages: int | None = None) -> Footprint:
    """With a KV pool of so many pages, or by default of those that the config asks for."""
    config = plan.config
    packing = usual_instruction_set() if choose_backend(config, plan.source.stores)[0] == "cpu" else None

    def weight_bytes(weight: Weight) -> int:
        return packed_bytes(plan.operand(weight), packing) if packing else plan.operand(weight).nbytes

    def of(own: Plan) -> Footprint:
        kv = ((pages or config.num_pages) + 1) * sum(page_bytes(own, stage) for stage in own.stages)
        return Footprint(sum(map(weight_bytes, own.weights)), kv)

    firsts = range(0, config.world_size, config.ranks_per_stage)
    return max((of(replace(plan, rank=rank)) for rank in firsts), key=lambda own: own.total)


def page_bytes(plan: Plan, stage: AnyStage) -> int:
    if not isinstance(stage.layer, Block):
        return 0
    state = stage.layer.attention.state(plan.config.torch_dtype)
    return state.sized({"pages": 1, "page_slots": plan.page_slots}).nbytes


def ranks_per_chip(config: NeuronConfig) -> int:
    return CHIPS[str(config.target)].cores // config.compiler_settings["logical_nc_config"]


def memory_per_rank(config: NeuronConfig) -> int:
    return CHIPS[str(config.target)].memory // ranks_per_chip(config)


def check_neuron_fit(plan: Plan) -> None:
    """Before an hour is spent on compiling what no device could load."""
    if plan.config.is_neuron and (needs := footprint(plan)).total > (memory := memory_per_rank(plan.config)):
        raise DeviceError(
            f"The weights take {needs.weights / 1e9:,.1f} GB and the KV pool {needs.kv / 1e9:,.1f} GB, but a rank on "
            f"{plan.config.target} has {memory / 1e9:,.1f} GB. Use a smaller model, batch_size or sequence_length; "
            "`plan` shows what fits."
        )


def ranks_of(instance: Instance, config: NeuronConfig) -> int:
    return instance.chips * ranks_per_chip(config)


def instances_for(config: NeuronConfig) -> list[Instance]:
    """Smallest first."""
    return [instance for instance in INSTANCES.values() if instance.target == config.target]


def smallest_instance(plan: Plan, among: list[Instance]) -> Instance | None:
    config = plan.config
    if footprint(plan).total > memory_per_rank(config):
        return None
    return next((instance for instance in among if not shortage(plan, instance)), None)


def shortage(plan: Plan, instance: Instance) -> str | None:
    """What the instance lacks, apart from memory on a rank."""
    config = plan.config
    if (ranks := ranks_of(instance, config)) < (local := config.local_ranks_size):
        where = " on each host" if local < config.world_size else ""
        return f"These degrees need {local} ranks{where}, but {instance.name} has {ranks}."
    held = plan.weight_bytes * local / config.world_size
    if instance.host_memory and held + _HOST_OVERHEAD > instance.host_memory:
        return (
            f"Loading holds {held / 1e9:,.1f} GB of weights on the host, beside the SDK and the system, "
            f"but {instance.name} has {instance.host_memory / 1e9:,.1f} GB."
        )
    return None


def suggest_degrees(plan: Plan, among: list[Instance]) -> tuple[dict[str, int], Instance] | None:
    """The fewest ranks that fit, with as few pipeline stages as will do."""
    config, most = plan.config, max(ranks_of(instance, plan.config) for instance in among)
    least = math.ceil(plan.weight_bytes / memory_per_rank(config))
    stages = [count for count in (1, 2, 4, 8, 16) if count <= len(plan.decoder.blocks)]
    pairs = itertools.product(CHIPS[str(config.target)].tp_degrees, stages)
    for tp_degree, pp_degree in sorted(pairs, key=lambda pair: (math.prod(pair), pair[1])):
        degrees = dict(zip(DEGREES, (tp_degree, pp_degree, 1), strict=True))
        one_host = {"start_rank_id": 0, "local_ranks_size": tp_degree * pp_degree}
        other = config.model_copy(update=degrees | one_host | {"num_cores_per_group": 1})  # it may not suit them
        if least <= tp_degree * pp_degree <= most and (
            instance := smallest_instance(replace(plan, config=other), among)
        ):
            return degrees, instance
    return None
