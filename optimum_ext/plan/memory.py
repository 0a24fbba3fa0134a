"""The memory that a plan needs on a rank, the KV pages that there is room for, and the sequence_length that follows."""

import warnings
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ..backends.registry import choose_backend
from ..configs.resolved import ResolvedConfig
from ..configs.shapes import USUAL_LENGTH
from ..engine.executor import window_pages
from ..errors import DeviceError
from .plan import Plan
from .resolve import LONGEST_SEQUENCE, with_inputs

_MOST_PAGES = 2**31 - 1  # the room of a model whose layers all slide, once its windows fit
_LENGTH_STEP = 512  # a shortened length is a multiple of this, so that a few megabytes seldom change it

_SHARE_OF_HOST = 0.75  # of what the weights leave. The rest is for the system, the tokenizer and the requests
_SHARE_OF_GPU = 0.85  # of what the weights leave. The rest is for CUDA graphs, workspaces and the pool of a check
_SHARE_FOR_STATES = 0.15  # of the room for KV: what more recurrent states may take, from the rest
_BYTES_PER_PROCESS = 1 << 29  # Python, torch and transformers
_BYTES_PER_ACTIVATION = 16  # a few tensors as wide as a block's widest are alive at once


def pages_on_host(plans: Sequence[Plan]) -> int:
    """The pages that each of these models has room for, when they run together on this machine's CPU.

    This counts all of the machine's memory, and not what is free, so that every run finds the same number.
    """
    plans = _with_draft_heads(plans)
    return _pages_in(_bytes_on_host(plans), plans)


def _bytes_on_host(plans: Sequence[Plan]) -> float:
    processes = max(plan.config.local_ranks_size * plan.replicas for plan in plans)
    weights = sum(max(stage.shard_bytes for stage in pipeline_stages(plan)) for plan in plans)
    memory = plans[0].backend_class.total_memory(plans[0].config) or 0
    return (memory // processes - _BYTES_PER_PROCESS - weights) * _SHARE_OF_HOST


def pages_on_device(plans: Sequence[Plan], free: int) -> int:
    """The pages that each of these models has room for, on a GPU where their weights leave `free` bytes."""
    return _pages_in(_bytes_on_device(plans[0], free), _with_draft_heads(plans))


def _with_draft_heads(plans: Sequence[Plan]) -> list[Plan]:
    """The plans, and their draft heads' if those are on the same device."""
    heads = (plan.draft for plan in plans if plan.draft and plan.draft.config.target == plan.config.target)
    return [*plans, *heads]


def _bytes_on_device(plan: Plan, free: int) -> float:
    sharing = (plan.source.options.device_ids or [plan.device_id]).count(plan.device_id)
    return free * _SHARE_OF_GPU / sharing


def expected_pages(plan: Plan) -> int | None:
    """The room that loading would find here, if the device is idle. None with fixed shapes, or for an absent device."""
    backend = plan.backend_class
    if backend.fixed_shapes or (memory := backend.total_memory(plan.config)) is None:
        return None
    if backend.uses_host_memory:
        return pages_on_host([plan])
    return min(pages_on_device([stage], memory - stage.shard_bytes) for stage in pipeline_stages(plan))


def sliding_pages_with_room(plan: Plan, pages: int) -> int:
    """How many of a pool's `pages` a sliding group has room for, beside the loaded weights and the other groups.

    The pool is sized for a window for each sequence in flight, but paused requests hold windows too.
    """
    if not any(plan.windows):
        return pages
    free = plan.backend_class.free_memory(plan)
    room = _bytes_on_host([plan]) if free is None else _bytes_on_device(plan, free)
    return bisect_right(range(1, pages + 1), room, key=partial(_bytes_needed([plan]), pages))


def pool_pages(config: ResolvedConfig, room: int | None) -> int:
    """The pages that its sequences can use and memory has room for, and one sequence's at least."""
    if room is None or config.pa_num_blocks:
        return config.num_pages
    return min(config.num_pages, max(room, config.pages_per_sequence))


def fit_length(plan: Plan, room: int | None) -> Plan:
    """Shorten an automatic sequence_length to what `room` pages hold, or else the pool that pa_num_blocks sets."""
    config = plan.config
    if plan.backend_class.fixed_shapes or not config.is_length_automatic:
        return plan
    if config.pa_num_blocks:  # a small pool bounds each request by itself
        in_window = window_pages(max(plan.windows), config.chunk_size, config.pa_block_size)
        if all(plan.windows) and config.role != "prefill" and config.pa_num_blocks >= in_window:
            return plan  # every layer slides, so the pool holds a sequence of any length
        length = max(config.pa_num_blocks * config.pa_block_size, USUAL_LENGTH)
    elif room is None:
        return plan
    else:
        length = max(room * config.pa_block_size // _LENGTH_STEP, 1) * _LENGTH_STEP
    if length >= config.sequence_length:
        return plan
    inputs = config.neuron_config.config_inputs
    shorter = replace(inputs, automatic=inputs.automatic | {"sequence_length": length})
    return replace(plan, config=with_inputs(config, shorter))


def is_shortened(plan: Plan) -> bool:
    """Whether `fit_length` has shortened this plan's sequence_length for lack of memory."""
    config = plan.config
    if plan.backend_class.fixed_shapes or config.pa_num_blocks or not config.is_length_automatic:
        return False
    return config.sequence_length < min(plan.decoder.longest_sequence, LONGEST_SEQUENCE)


def explain_shortening(plan: Plan) -> str:
    """What to tell the user about a plan that `fit_length` has shortened."""
    config, backend = plan.config, plan.backend_class
    would_help = {
        "kv_cache_dtype='int8'": not config.kv_cache_dtype,
        "quantization": not config.quantization,
        "prefill_chunk_size": not config.is_chunked_prefill and config.capacity_factor is not None,
    }
    remedies = ", ".join(remedy for remedy, helps in would_help.items() if helps)
    device = "this machine" if backend.uses_host_memory else f"the {backend.device_noun}"
    return (
        f"{plan.source.label} takes up to {plan.decoder.longest_sequence:,} tokens, but {device} lacks the memory for "
        f"that many, so sequence_length={config.sequence_length}. For a longer one, use "
        f"{f'{remedies} or ' if remedies else ''}more memory. Setting sequence_length silences this."
    )


def pipeline_stages(plan: Plan) -> list[Plan]:
    """The plan of one rank of each pipeline stage."""
    config = plan.config
    if config.pp_degree == 1:
        return [plan]
    return [replace(plan, rank=rank) for rank in range(0, config.world_size, config.ranks_per_stage)]


def pool_bytes(plan: Plan, sequences: int) -> Callable[..., int]:
    """This rank's bytes of KV as a function of the pool's pages, with so many sequences in flight.

    Each page group has its pages and a scratch page. A sliding layer frees those that leave its window, so its group
    needs only a window for each sequence, unless it reserves them all, or a prefill node hands off every token's KV.
    The function's second argument gives a sliding group more pages than that. Recurrent state and the slots for
    adapters count too.
    """
    config, groups = plan.config, []
    frees_pages = not plan.reserves_all_groups and config.role != "prefill"
    in_flight = config.chunk_size * config.pp_degree  # a sequence may have a chunk in each pipeline stage
    for window in plan.windows:
        page_bytes = sum(cache.page_bytes(plan.page_slots) for cache in plan.caches if cache.window == window)
        in_windows = sequences * window_pages(window, in_flight, config.pa_block_size)
        groups.append((in_windows if window and frees_pages else _MOST_PAGES, page_bytes))
    fixed = (plan.states + 1) * state_bytes(plan) + sum(operand.nbytes for operand in plan.lora_operands.values())
    return lambda pages, sliding=0: fixed + sum((min(pages, max(most, sliding)) + 1) * size for most, size in groups)


def state_bytes(plan: Plan) -> int:
    """This rank's bytes of one sequence's recurrent state."""
    return sum(cache.state_bytes for cache in plan.caches)


def states_with_room(plan: Plan) -> int:
    """The slots for recurrent state that the cache may grow to, as when many paused requests each hold one."""
    if not plan.states:
        return 0
    free = plan.backend_class.free_memory(plan)
    room = _bytes_on_host([plan]) if free is None else _bytes_on_device(plan, free)
    return plan.states + int(max(room, 0) * _SHARE_FOR_STATES // max(map(state_bytes, pipeline_stages(plan))))


def _pages_in(room: float, plans: Sequence[Plan]) -> int:
    """The most pages that each of these models can have in `room` bytes, beside the largest step."""
    return bisect_right(range(1, _MOST_PAGES + 1), room, key=_bytes_needed(plans))


def _bytes_needed(plans: Sequence[Plan]) -> Callable[..., int]:
    """The bytes of these models' KV and of the largest step, as a function with the arguments of `pool_bytes`'s."""
    page_size, sequences = plans[0].config.pa_block_size, max(plan.config.max_batch_size for plan in plans)
    pools = [[pool_bytes(stage, sequences) for stage in pipeline_stages(plan)] for plan in plans]
    chunk, per_token = max(plan.config.chunk_size for plan in plans), max(map(_activation_bytes_per_token, plans))
    logits = max(plan.config.batch_size * plan.decoder.outputs for plan in plans) * _BYTES_PER_ACTIVATION

    def bytes_needed(pages: int, sliding: int = 0) -> int:
        kv = sum(max(pool(pages, sliding) for pool in stages) for stages in pools)
        return kv + logits + min(chunk, (pages + 1) * page_size) * per_token  # no step is longer than the pool

    return bytes_needed


def _activation_bytes_per_token(plan: Plan) -> int:
    widest = max(max(weight.shape) for block in plan.shard.blocks for weight in block.declared if not weight.is_table)
    rows = plan.config.ctx_batch_size if plan.config.generates else 1  # long texts get a pass each
    return rows * widest * _BYTES_PER_ACTIVATION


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
    for head in _with_draft_heads([plan])[1:]:  # on the first rank
        added = footprint(head, pages or config.num_pages)
        footprints[0] = Footprint(footprints[0].weights + added.weights, footprints[0].kv + added.kv)
    return max(footprints, key=lambda footprint: footprint.total)


def memory_per_rank(plan: Plan) -> int:
    """The bytes that a rank has, or 0 if only its device could tell and that isn't here."""
    backend = plan.backend_class
    memory = backend.total_memory(plan.config) or 0
    return memory // plan.config.local_ranks_size if backend.uses_host_memory else memory


def check_fixed_shapes_fit(plan: Plan) -> None:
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
    if needs.total * (1 + (headroom := plan.backend_class.memory_headroom)) > memory:
        warnings.warn(
            f"The weights and the KV pool take {needs.total / 1e9:,.1f} GB of a rank's {memory / 1e9:,.1f} GB. "
            f"Programs and scratch can add {headroom:.0%}, so the model may compile and then fail to load; `plan` "
            "shows what fits.",
            stacklevel=2,
        )
