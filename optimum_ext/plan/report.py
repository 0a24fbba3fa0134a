"""What `plan` reports: a model's graphs and memory, where it fits, and a bound on its speed there."""

import warnings
from dataclasses import asdict, replace
from typing import Any

from ..backends.memory import memory_of
from ..configs.shapes import USUAL_LENGTH
from ..configs.target import CHIPS, Instance
from ..configs.validated import require
from . import sizing
from .compilation import check_neuron_settings, choose_backend
from .memory import expected_pages, explain_shortening, fit_length, is_shortened, pool_pages
from .plan import Plan
from .roofline import roofline

_TYPICAL_PROMPT = 1024


def plan_report(plan: Plan, named: Instance | None, prompt_tokens: int | None) -> dict[str, Any]:
    """For a target that isn't Neuron, `fits` is about this machine, and the instance is the smallest of any kind."""
    _check(plan)
    room, unfitted = expected_pages(plan), plan
    plan = fit_length(plan, room)
    config = plan.config
    longest = min(config.max_context_length, max(config.sequence_length - 1, 1))
    tokens = prompt_tokens or min(longest, _TYPICAL_PROMPT)
    require(tokens <= longest, f"prompt_tokens={tokens} is beyond the {longest} that these settings admit. Use fewer.")
    needs, memory = sizing.footprint(plan, pool_pages(config, room)), _memory_a_rank(plan)
    least = needs if config.is_neuron else sizing.footprint(plan, pool_pages(config, 0))
    plans = [plan] if config.is_neuron else [_on(unfitted, target, tokens) for target in CHIPS]
    choices = [(own, [named] if named else sizing.instances_for(own.config)) for own in plans]
    fitting = [(found, own) for own, among in choices if (found := sizing.smallest_instance(own, among))]
    instance, there = min(fitting, key=lambda pair: _size(pair[0])) if fitting else (None, plan)
    report = {
        "model": plan.source.label,
        "parameters": plan.parameters,
        "target": config.target,
        "world_size": config.world_size,
        "graphs": _graphs(plan),
        "weight_bytes_per_rank": needs.weights,
        "kv_bytes_per_rank": needs.kv,
        "memory_bytes_per_rank": memory,
        "fits": instance is not None if config.is_neuron else memory is not None and least.total <= memory,
        "instance": instance and instance.name,
        "bound": instance and asdict(roofline(there, tokens)),
        "problem": None,
        "suggestion": None,
        "neuron_config": config.model_dump(mode="json"),
    }
    if not report["fits"]:
        report["problem"] = _problem(plan, least, memory, choices[0][1][-1])
    elif is_shortened(plan):
        warnings.warn(explain_shortening(plan), stacklevel=2)
    if instance is None:
        wider = [(own, sizing.instances_for(own.config)) for own in plans]
        report["suggestion"] = _suggestion(choices) or _suggestion(wider)
    return report


def on_hosts(plan: Plan, hosts: int) -> Plan:
    """With its ranks shared out among so many."""
    world = plan.config.world_size
    require(
        world % hosts == 0,
        f"nnodes={hosts} doesn't divide the {world} ranks that tp_degree, pp_degree and ep_degree make. Use nnodes="
        f"{next(count for count in range(min(hosts, world), 0, -1) if world % count == 0)}, or other degrees.",
    )
    return replace(plan, config=plan.config.model_copy(update={"start_rank_id": 0, "local_ranks_size": world // hosts}))


def _check(plan: Plan) -> None:
    config = plan.config
    check_neuron_settings(plan, defer_compile=False)
    if config.is_neuron and config.tp_degree not in (known := CHIPS[str(config.target)].tp_degrees):
        warnings.warn(
            f"tp_degree={config.tp_degree} is not among those that AWS runs on {config.target}: "
            f"{', '.join(map(str, known))}.",
            stacklevel=2,
        )


def _on(plan: Plan, target: str, prompt_tokens: int) -> Plan:
    """The same settings on a Neuron chip. A chosen length is Neuron's own, unless the prompt needs more."""
    settings = plan.config._set_by_user()
    if prompt_tokens >= USUAL_LENGTH and "sequence_length" not in settings:
        settings.setdefault("max_context_length", prompt_tokens + 1)
    kept = {name: value for name, value in settings.items() if name not in plan.config.compiler_settings}
    kept |= {"target": target, **plan.config.model_dump(include={"num_cores_per_group", "local_ranks_size"})}
    return replace(plan, config=plan.config._assemble(kept, plan.config._chosen))


def _size(instance: Instance) -> int:
    return instance.chips * CHIPS[instance.target].memory


def _memory_a_rank(plan: Plan) -> int | None:
    """None for a GPU that this machine lacks. A CPU's ranks share its memory."""
    config = plan.config
    if config.is_neuron:
        return sizing.memory_per_rank(config)
    memory = memory_of(str(config.target))
    return memory and memory // (config.local_ranks_size if config.target == "cpu" else 1)


def _graphs(plan: Plan) -> list[dict[str, Any]]:
    if plan.config.is_neuron:
        return [
            {"name": own.kind, "rows": own.rows, "tokens": own.stride, "positions": own.positions}
            for own in plan.programs
        ]
    is_eager = choose_backend(plan.config, plan.source.stores)[0] == "eager"
    return [] if is_eager else [{"name": graph.name} for graph in plan.graphs()]


def _problem(plan: Plan, needs: sizing.Footprint, memory: int | None, largest: Instance) -> str | None:
    config = plan.config
    if memory is None:
        return "This machine has no GPU."
    if needs.total > memory:
        return f"A rank needs {needs.total / 1e9:,.2f} GB, but on {config.target} it has {memory / 1e9:,.2f} GB."
    return sizing.shortage(plan, largest)


def _suggestion(choices: list[tuple[Plan, list[Instance]]]) -> dict[str, Any] | None:
    found = [own for plan, among in choices if (own := sizing.suggest_degrees(plan, among))]
    if not found:
        return None
    degrees, instance = min(found, key=lambda own: _size(own[1]))
    return {**degrees, "instance": instance.name}
