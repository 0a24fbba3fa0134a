"""A plan's Neuron programs, in the back end's terms."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torch.utils._pytree import tree_leaves

from ..backends.neuron.backend import NeuronBackend
from ..backends.neuron.flags import CompilerFlags
from ..backends.neuron.host import Sdk
from ..backends.neuron.steps import ByPosition, Call, Steps, group_name
from ..modeling.decoder import AnyStage, Decoder
from ..modeling.weights import Group, Weight
from ..ops.graph import Operand
from ..ops.sampling import FEW_BIASES
from .neuron import has_device
from .plan import Plan


def neuron_backend(plan: Plan) -> NeuronBackend:
    """With nothing compiled. Rank 0 gets every pipeline stage's programs, since it is the one that saves them."""
    place = plan.place
    numbers = [place.stage] if plan.rank else range(place.stages)
    stages = {number: steps_of(replace(plan, rank=number * place.width)) for number in numbers}
    return NeuronBackend(stages, place.stage, CompilerFlags.of(plan.config), has_device(plan))


def compile_for_neuron(plan: Plan, defer_compile: bool) -> NeuronBackend:
    config, source, backend = plan.config, plan.source, neuron_backend(plan)
    if defer_compile:
        backend.check_programs()
        return backend
    route, workdir = Sdk.find().route_for(str(config.target), config.neuron_route), source.options.compiler_workdir
    kept = Path(workdir).expanduser().absolute() if workdir else None
    backend.compile_programs(route, source.stores, kept)
    if kept and not backend.built and not plan.rank:
        warnings.warn(f"Nothing had to be compiled, so compiler_workdir, {kept}, gets no files.", stacklevel=2)
    return backend


def steps_of(plan: Plan) -> Steps:
    """Of the rank's pipeline stage."""
    config, own, place, schemes = plan.config, plan.own, plan.place, plan.own.schemes
    operands, places = list[Operand](), dict[Weight | Group, Sequence[int | str]]()
    for weight in plan.weights:
        first = len(operands)
        operands += tree_leaves(plan.operand(weight).portable)
        places[weight] = range(first, len(operands))

    def call(name: str, stage: AnyStage, table: int = 0) -> Call:
        leaves = ([group_name(leaf.size)] if isinstance(leaf, Group) else places[leaf] for leaf in stage.leaves)
        return Call(name, plan.graph(stage), tuple(each for leaf in leaves for each in leaf), table)

    def blocks(decoder: Decoder, layers: Sequence[int]) -> tuple[tuple[Call, ...], dict[int, Call]]:
        def block(index: int, stage: AnyStage) -> Call:
            return call(f"layer {index}", stage, schemes.index(decoder.blocks[index].layer.attention.positions))

        capped = decoder.capped_blocks(config.capacity_factor)
        plain = tuple(block(index, decoder.blocks[index]) for index in layers)
        return plain, {at: block(index, capped[index]) for at, index in enumerate(layers) if index in capped}

    by_position = None
    if (split := plan.by_position) and (layers := [i for i in plan.layers if split.blocks[i].layer.by_position]):
        scatter, rejoin = (call(f"sequence parallelism's {stage.name}", stage) for stage in own.around_positions)
        by_position = ByPosition(scatter, *blocks(split, layers), rejoin)
    return Steps(
        plan.programs,
        tuple(operands),
        call("the embedding", own.embedding) if place.is_first and not plan.embeds_on_host else None,
        *blocks(own, plan.layers),
        by_position,
        call("the head", own.head) if place.is_last else None,
        call("the sampling head", plan.sampling_head) if place.is_last and plan.sampling_head else None,
        config._pages + 1,
        config.pa_block_size,
        min(FEW_BIASES, own.embedding.layer.vocabulary),
        place.width,
        config.num_cores_per_group,
    )
