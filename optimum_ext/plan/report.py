"""What `plan` reports: a model's graphs and memory, the Neuron instance that it fits, and a bound on its speed."""

import itertools
import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..backends.registry import choose_backend
from ..configs.neuron_config import COMPILER_SETTINGS
from ..configs.resolved import ResolvedConfig
from ..configs.shapes import USUAL_LENGTH
from ..configs.target import CHIPS, GIB, INSTANCES, Instance
from ..configs.validated import require
from ..modeling.layers.block import Block
from ..modeling.layers.experts import Mixture
from ..modeling.layers.step import SharedCache
from .compilation import check_settings
from .memory import (
    Footprint,
    expected_pages,
    explain_shortening,
    fit_length,
    footprint,
    is_shortened,
    memory_per_rank,
    pool_pages,
)
from .plan import Plan
from .resolve import with_inputs

_TYPICAL_PROMPT = 1024
_HOST_OVERHEAD = 2 * GIB  # an allowance for the system, torch and the SDK


def plan_report(plan: Plan, named: Instance | None, prompt_tokens: int | None, traces: bool = False) -> dict[str, Any]:
    """If the target is no Neuron chip, `fits` is about this machine, and the instance may have any chip."""
    check_settings(plan)
    room, unfitted = expected_pages(plan), plan
    plan = fit_length(plan, room)
    config, is_chip = plan.config, plan.config.target in CHIPS
    longest = min(config.max_context_length, max(config.sequence_length - config.generates, 1))
    tokens = prompt_tokens or min(longest, _TYPICAL_PROMPT)
    require(tokens <= longest, f"prompt_tokens={tokens} is beyond the {longest} that these settings admit. Use fewer.")

    chips = [config.target] if is_chip else list(CHIPS)
    on_chips: dict[str, Plan] = {chip: plan if is_chip else _on_chip(unfitted, chip, tokens) for chip in chips}
    every = [each for each in sorted(INSTANCES.values(), key=_size) if each.target in on_chips]
    candidates = [named] if named else every
    instance = next((each for each in candidates if _fits(on_chips[each.target], each)), None)

    needs = footprint(plan, pool_pages(config, room))
    least = needs if is_chip else footprint(plan, pool_pages(config, 0))
    problem = _memory_shortage(plan, least)
    if is_chip and not problem and not instance:
        problem = _instance_shortage(plan, candidates[-1])
    if not problem and is_shortened(plan):
        warnings.warn(explain_shortening(plan), stacklevel=2)
    backend, _ = choose_backend(config.target, config.enforce_eager, plan.source.stores)
    graphs = backend.describe_graphs(plan)
    if traces:
        graphs = [graph | counts for graph, counts in zip(graphs, backend.trace_graphs(plan), strict=True)]
    return {
        "model": plan.source.label,
        "parameters": plan.parameters,
        "target": config.target,
        "world_size": config.world_size,
        "graphs": graphs,
        "weight_bytes_per_rank": needs.weights,
        "kv_bytes_per_rank": needs.kv,
        "memory_bytes_per_rank": memory_per_rank(plan) or None,
        "fits": problem is None,
        "instance": instance and instance.name,
        "bound": instance and _roofline(on_chips[instance.target], tokens),
        "traced_bound": _traced_bound(config, graphs, tokens) if traces else None,
        "problem": problem,
        "suggestion": None if instance else _suggestion(on_chips, candidates) or _suggestion(on_chips, every),
        "neuron_config": config.neuron_config.model_dump(mode="json"),
    }


def on_hosts(plan: Plan, hosts: int) -> Plan:
    """The plan with its ranks divided among so many hosts."""
    world = plan.config.world_size
    require(
        world % hosts == 0,
        f"nnodes={hosts} doesn't divide the {world} ranks that tp_degree, pp_degree and ep_degree make. Use nnodes="
        f"{next(count for count in range(min(hosts, world), 0, -1) if world % count == 0)}, or other degrees.",
    )
    return replace(plan, config=plan.config.with_changes(start_rank_id=0, local_ranks_size=world // hosts))


def _on_chip(plan: Plan, chip: str, prompt_tokens: int) -> Plan:
    """The same settings on a Neuron chip. An automatic length is Neuron's default, unless the prompt needs more."""
    inputs = plan.config.neuron_config.config_inputs
    given = {name: value for name, value in inputs.given.items() if name not in COMPILER_SETTINGS} | {"target": chip}
    if prompt_tokens >= USUAL_LENGTH and "sequence_length" not in given:
        given.setdefault("max_context_length", prompt_tokens + 1)
    return replace(plan, config=with_inputs(plan.config, replace(inputs, given=given)))


def _size(instance: Instance) -> int:
    return instance.chips * CHIPS[instance.target].memory


def _ranks_per_chip(config: ResolvedConfig) -> int:
    return CHIPS[config.target].cores // config.logical_nc_config


def _fits(plan: Plan, instance: Instance) -> bool:
    return not _instance_shortage(plan, instance) and not _memory_shortage(plan, footprint(plan))


def _memory_shortage(plan: Plan, needs: Footprint) -> str | None:
    if not (memory := memory_per_rank(plan)):
        return f"This machine has no {plan.backend_class.device_noun}."
    if (total := needs.total * (1 + plan.backend_class.memory_headroom)) > memory:
        return f"A rank needs {total / 1e9:,.2f} GB, but on {plan.config.target} it has {memory / 1e9:,.2f} GB."
    return None


def _instance_shortage(plan: Plan, instance: Instance) -> str | None:
    """What the instance lacks, apart from memory on a rank."""
    config = plan.config
    ranks, local = instance.chips * _ranks_per_chip(config), config.local_ranks_size
    if ranks < local:
        where = " on each host" if local < config.world_size else ""
        return f"These degrees need {local} ranks{where}, but {instance.name} has {ranks}."
    held = plan.weight_bytes * local / config.world_size
    if instance.host_memory and held + _HOST_OVERHEAD > instance.host_memory:
        return (
            f"Loading holds {held / 1e9:,.1f} GB of weights on the host, beside the SDK and the system, "
            f"but {instance.name} has {instance.host_memory / 1e9:,.1f} GB."
        )
    return None


def _suggestion(on_chips: Mapping[str, Plan], instances: list[Instance]) -> dict[str, Any] | None:
    """Other degrees, with the smallest of the instances that they fit."""
    fits = (_fewest_ranks(plan, [each for each in instances if each.target == chip]) for chip, plan in on_chips.items())
    return min(filter(None, fits), key=lambda fit: _size(INSTANCES[fit["instance"]]), default=None)


def _fewest_ranks(plan: Plan, instances: list[Instance]) -> dict[str, Any] | None:
    """The degrees with the fewest ranks that fit one of a chip's instances, in as few pipeline stages as will do."""
    config, least = plan.config, math.ceil(plan.weight_bytes / memory_per_rank(plan))
    most = max((instance.chips * _ranks_per_chip(config) for instance in instances), default=0)
    stages = [count for count in (1, 2, 4, 8, 16) if count <= len(plan.decoder.blocks)]
    pairs = itertools.product(CHIPS[config.target].tp_degrees, stages)
    for tp_degree, pp_degree in sorted(pairs, key=lambda pair: (math.prod(pair), pair[1])):
        if least <= (ranks := tp_degree * pp_degree) <= most:
            degrees = {"tp_degree": tp_degree, "pp_degree": pp_degree, "ep_degree": 1}
            on_one_host = config.with_changes(**degrees, start_rank_id=0, local_ranks_size=ranks, num_cores_per_group=1)
            for instance in instances:
                if _fits(replace(plan, config=on_one_host), instance):
                    return {**degrees, "instance": instance.name}
    return None


def _roofline(plan: Plan, prompt_tokens: int) -> dict[str, Any]:
    """The most speed that the chip's published figures allow. Collectives, padding and the host's time are left out."""
    config, rows = plan.config, plan.config.batch_size
    if not config.generates:
        return _encoding_bound(
            config, prompt_tokens, *(_pass_seconds(plan, count, prompt_tokens, 0) for count in (1, rows))
        )
    chunks = math.ceil(prompt_tokens / config.chunk_size)  # of which each pipeline stage can work on one
    first = _pass_seconds(plan, 1, prompt_tokens, 0) / min(chunks, config.pp_degree)
    alone, together = (_pass_seconds(plan, count, 1, prompt_tokens) for count in (1, rows))
    # Pipeline stages can each work on a part of the batch.
    part, idle = max(rows / config.pp_degree, 1), max(1, config.pp_degree / rows)
    overlapped = _pass_seconds(plan, part, 1, prompt_tokens) * idle
    return {
        "prompt_tokens": prompt_tokens,
        "first_token_seconds": first,
        "seconds_between_tokens": alone,  # of one sequence alone
        "tokens_per_second": rows / min(together, overlapped),  # with batch_size sequences
    }


def _encoding_bound(config: ResolvedConfig, tokens: int, alone: float, together: float) -> dict[str, Any]:
    """A bound for a task that generates nothing, from the seconds of one text and of a whole batch."""
    return {"prompt_tokens": tokens, "text_seconds": alone, "tokens_per_second": config.batch_size * tokens / together}


def _traced_bound(config: ResolvedConfig, graphs: list[dict[str, Any]], prompt_tokens: int) -> dict[str, Any]:
    """`_roofline` by the programs' own arithmetic and bytes. Each call takes the quickest program that has room."""

    def seconds(names: str, rows: int, tokens: int, end: int) -> float | None:
        needs = {"rows": rows, "tokens": tokens, "positions": end}
        fitting = (graph for graph in graphs if all(graph[size] >= least for size, least in needs.items()))
        return min((graph["seconds"] for graph in fitting if graph["name"] in names.split()), default=None)

    starts, chunk, stages = range(0, prompt_tokens, config.chunk_size), config.chunk_size, config.pp_degree
    if not config.generates:
        pieces = [(min(chunk, prompt_tokens - start), min(start + chunk, prompt_tokens)) for start in starts]
        totals = (
            sum(seconds("encoding chunk", rows, *piece) or 0 for piece in pieces) for rows in (1, config.batch_size)
        )
        return _encoding_bound(config, prompt_tokens, *totals)
    first = sum(
        seconds("chunk" if start else "context_encoding chunk", 1, min(chunk, left), start + min(chunk, left)) or 0
        for start in starts
        if (left := prompt_tokens - start)
    )
    part = -(-config.batch_size // stages)
    alone, together = (seconds("token_generation", rows, 1, prompt_tokens + 1) for rows in (1, part))
    return {
        "prompt_tokens": prompt_tokens,
        "first_token_seconds": first / min(len(starts), stages),
        "seconds_between_tokens": alone,  # None for a prefill node
        "tokens_per_second": together and config.batch_size / together,
    }


def _pass_seconds(plan: Plan, rows: float, tokens: int, earlier: int) -> float:
    """The time of one pass that reads each needed weight and the KV once, and overlaps that with its arithmetic."""
    config, chip = plan.config, CHIPS[plan.config.target]
    flops, read = map(sum, zip(*_costs(plan, rows, tokens, earlier), strict=True))
    return max(flops / chip.flops, read / chip.bandwidth) * _ranks_per_chip(config)


def _costs(plan: Plan, rows: float, tokens: int, earlier: int) -> Iterator[tuple[float, float]]:
    """The FLOPs and the bytes read for each weight and each layer's mixer on a rank, in all pipeline stages."""
    decoder, last = plan.shard, plan.shard.blocks[-1]
    for module in decoder.modules[1:]:
        layer = module.layer
        # Only the last tokens reach the head, or the last block's MLP.
        late = module.declared if module is decoder.head and plan.config.generates else []
        if module is last and plan.config.generates:
            late = replace(last, weights=last.weights.get("mlp", {})).declared
        for weight in module.declared:
            if weight.is_table and isinstance(layer, Block):
                continue
            used = float(math.prod(weight.shape))
            if weight.stacked and isinstance(layer, Block) and isinstance(layer.mlp, Mixture):
                used *= layer.mlp.router.top_k / layer.mlp.router.experts  # at best, all tokens choose alike
            count = rows * (1 if weight in late else tokens) * weight.is_matrix
            yield 2 * used * count, used / math.prod(weight.shape) * plan.operand(weight).nbytes
        if isinstance(layer, Block) and layer.mixer:
            (flops, positions), cache = layer.mixer.operations(tokens, earlier), layer.cache(plan.config.torch_dtype)
            page = (cache.spec if isinstance(cache, SharedCache) else cache).page_bytes(plan.page_slots)
            yield rows * flops, rows * (positions * page / plan.config.pa_block_size + 2 * cache.state_bytes)
