"""What is chosen for a model that is to take many requests at once, as a server or a batch job does."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .compilation import choose_backend
from .plan import Plan
from .resolve import make_plan
from .sizing import footprint, memory_per_rank

# Rows beyond which a step only gets longer. The static back ends compute all of them, whether in use or not.
_MOST_ROWS = {"cpu": 16, "cuda": 64, "neuron": 8, "eager": 4}
_SHARE_OF_MEMORY = 0.7  # of a Neuron rank. The rest is for activations and a draft model


def plan_for_serving(model: str | os.PathLike[str], keywords: Mapping[str, Any], replicas: int = 1) -> Plan:
    """As `make_plan`, with a batch that fits, prefix caching and chunked prefill wherever the user hasn't decided."""
    plan = make_plan(model, keywords)
    config, given = plan.config, plan.config.model_fields_set
    keeps_shapes = config.is_neuron and plan.source.manifest is not None  # another shape is another compile
    may_cut = config.capacity_factor is None  # under one, the result depends on where a prompt is cut
    choices: dict[str, Any] = {}
    if may_cut and "is_prefix_caching" not in given:
        choices["is_prefix_caching"] = True
    if may_cut and not keeps_shapes and not given & {"is_chunked_prefill", "prefill_chunk_size"}:
        choices["is_chunked_prefill"] = True
    if not keeps_shapes and "batch_size" not in given:
        choices["batch_size"] = _batch_that_fits(plan)
    return replace(make_plan(model, {**keywords, **choices}) if choices else plan, replicas=replicas)


def _batch_that_fits(plan: Plan) -> int:
    """Only on Neuron does a larger batch take more memory: elsewhere the pool is sized by what there is."""
    config, rows = plan.config, _MOST_ROWS[choose_backend(plan.config, plan.source.stores)[0]]
    if "max_batch_size" in config.model_fields_set:
        return min(rows, config.max_batch_size)
    if not config.is_neuron or config.pa_num_blocks:
        return rows

    def needs(count: int) -> int:
        return footprint(replace(plan, config=config.model_copy(update={"max_batch_size": count}))).total

    while rows > 1 and needs(rows) > memory_per_rank(config) * _SHARE_OF_MEMORY:
        rows //= 2
    return rows
