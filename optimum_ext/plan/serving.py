"""What is chosen for a model that is to take many requests at once, as a server or a batch job does."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..backends.registry import choose_backend
from ..configs.validated import require
from .memory import footprint, memory_per_rank
from .plan import Plan
from .resolve import make_plan

_USUAL_LORAS = 8
_SHARE_OF_MEMORY = 0.7  # of a rank with fixed shapes. The rest is for activations and a draft model


def plan_for_serving(
    model: str | os.PathLike[str], keywords: Mapping[str, Any], replicas: int = 1, adapters: int = 0
) -> Plan:
    """As `make_plan`, with a batch that fits, prefix caching and chunked prefill wherever the user hasn't decided.

    With `adapters` to be loaded, it has slots for them too.
    """
    plan = make_plan(model, keywords)
    if not plan.config.generates:
        require(not adapters, f"--lora_modules is for a model that generates, but the task is {plan.config.task}.")
        return replace(plan, replicas=replicas)
    config, given = plan.config, plan.config.neuron_config.model_fields_set
    keeps_shapes = plan.backend_class.fixed_shapes and plan.source.manifest  # another shape is another compile
    may_cut = config.capacity_factor is None  # under one, the result depends on where a prompt is cut
    choices: dict[str, Any] = {}
    if may_cut and "is_prefix_caching" not in given:
        choices["is_prefix_caching"] = True
    if may_cut and not keeps_shapes and not given & {"is_chunked_prefill", "prefill_chunk_size"}:
        choices["is_chunked_prefill"] = True
    if not keeps_shapes and "batch_size" not in given:
        choices["batch_size"] = _batch_that_fits(plan)
    if adapters and not config.max_loras:
        require("max_loras" not in keywords, "--lora_modules needs slots, but max_loras=0. Leave that out.")
        choices["max_loras"] = min(adapters, _USUAL_LORAS)
    return replace(make_plan(model, {**keywords, **choices}) if choices else plan, replicas=replicas)


def _batch_that_fits(plan: Plan) -> int:
    """The back end's batch for serving. With fixed shapes the pool grows with it, so it is halved until that fits."""
    config = plan.config
    backend, _ = choose_backend(config.target, config.enforce_eager, plan.source.stores)
    rows = backend.serving_batch_size
    if "max_batch_size" in config.neuron_config.model_fields_set:
        return min(rows, config.max_batch_size)
    if not backend.fixed_shapes or config.pa_num_blocks:
        return rows
    budget = memory_per_rank(plan) * _SHARE_OF_MEMORY
    while rows > 1 and footprint(plan, rows * config.pages_per_sequence).total > budget:
        rows //= 2
    return rows
