"""How many KV pages a CPU's or a GPU's memory has room for, and the sequence_length that follows from that."""

from collections.abc import Sequence
from dataclasses import replace

from ..backends.memory import host_memory, memory_of
from ..configs.automatic import choose_lengths
from ..configs.neuron_config import NeuronConfig
from ..configs.shapes import USUAL_LENGTH
from .plan import Plan
from .ranks import HOST_SETTINGS
from .sizing import page_bytes

_LENGTH_STEP = 512  # a shortened length is a multiple of this, so that a few megabytes seldom change it

_SHARE_OF_HOST = 0.75  # of what the weights leave. The rest is for the system, the tokenizer and the requests
_SHARE_OF_GPU = 0.85  # of what the weights leave. The rest is for CUDA graphs, workspaces and the pool of a check
_BYTES_PER_PROCESS = 1 << 29  # Python, torch and transformers
_BYTES_PER_ACTIVATION = 16  # a few tensors as wide as a block's widest are alive at once


def pages_on_host(plans: Sequence[Plan]) -> int:
    """The pages that each of these models has room for, when they run together on this machine's CPU.

    This counts all of the machine's memory, and not what is free, so that every run finds the same number.
    """
    processes = max(plan.config.local_ranks_size * plan.replicas for plan in plans)
    weights = sum(max(stage.shard_bytes for stage in _pipeline_stages(plan)) for plan in plans)
    return _pages_in((host_memory() // processes - _BYTES_PER_PROCESS - weights) * _SHARE_OF_HOST, plans)


def pages_on_gpu(plans: Sequence[Plan], free: int) -> int:
    """The pages that each of these models has room for, on a GPU where their weights leave `free` bytes."""
    first = plans[0]
    sharing = (first.source.options.device_ids or [first.device_id]).count(first.device_id)
    return _pages_in(free * _SHARE_OF_GPU / sharing, plans)


def expected_pages(plan: Plan) -> int | None:
    """The room that loading would find here, if the GPU is idle. None on Neuron, and for a GPU that isn't here."""
    if plan.config.target == "cpu":
        return pages_on_host([plan])
    if plan.config.target != "cuda" or (memory := memory_of("cuda")) is None:
        return None
    return min(pages_on_gpu([stage], memory - stage.shard_bytes) for stage in _pipeline_stages(plan))


def pool_pages(config: NeuronConfig, room: int | None) -> int:
    """The pool's full size: as many as its sequences can use and memory has room for, and one sequence's at least."""
    if room is None or config.pa_num_blocks:
        return config.num_pages
    return min(config.num_pages, max(room, config.pages_per_sequence))


def fit_length(plan: Plan, room: int | None) -> Plan:
    """Shorten a chosen sequence_length to what `room` pages hold, or the user's own pool. One that they set stays."""
    config = plan.config
    if config.is_neuron or not config.is_length_automatic:
        return plan
    if config.pa_num_blocks:  # a small pool bounds each request by itself
        length = max(config.pa_num_blocks * config.pa_block_size, USUAL_LENGTH)
    elif room is None:
        return plan
    else:
        length = max(room * config.pa_block_size // _LENGTH_STEP, 1) * _LENGTH_STEP
    if length >= config.sequence_length:
        return plan
    shorter = config._assemble(config._set_by_user(), config._chosen | {"sequence_length": length})
    shorter.__dict__.update(config.model_dump(include={*HOST_SETTINGS, "num_cores_per_group"}))
    return replace(plan, config=shorter)


def is_shortened(plan: Plan) -> bool:
    """Whether `fit_length` has shortened this plan's sequence_length for lack of memory."""
    config, unfitted = plan.config, choose_lengths(plan.decoder.longest_sequence)["sequence_length"]
    is_chosen = not (config.is_neuron or config.pa_num_blocks) and config.is_length_automatic
    return is_chosen and config.sequence_length < unfitted


def explain_shortening(plan: Plan) -> str:
    """What to tell the user about a plan that `fit_length` has shortened."""
    config = plan.config
    remedies = ["kv_cache_dtype='int8'"] * (not config.kv_cache_dtype) + ["quantization"] * (not config.quantization)
    remedies += ["prefill_chunk_size"] * (not config.is_chunked_prefill and config.capacity_factor is not None)
    alternatives = f"{', '.join(remedies)} or more memory".removeprefix(" or ")
    return (
        f"{plan.source.label} takes up to {plan.decoder.longest_sequence:,} tokens, but "
        f"{'the GPU' if config.target == 'cuda' else 'this machine'} lacks the memory for that many, so "
        f"sequence_length={config.sequence_length}. For a longer one, use {alternatives}. "
        "Setting sequence_length silences this."
    )


def _pipeline_stages(plan: Plan) -> list[Plan]:
    """The plan of a rank of each pipeline stage."""
    config = plan.config
    if config.pp_degree == 1:
        return [plan]
    return [replace(plan, rank=rank) for rank in range(0, config.world_size, config.ranks_per_stage)]


def _pages_in(room: float, plans: Sequence[Plan]) -> int:
    """The pages that fit in `room` bytes, beside the largest step and the scratch page."""
    page_size = plans[0].config.pa_block_size
    page = sum(_kv_bytes_per_token(plan) for plan in plans) * page_size
    activations = max(map(_activation_bytes_per_token, plans))
    chunk = max(plan.config.chunk_size for plan in plans)
    room -= max(plan.config.batch_size * plan.shard.head.layer.vocabulary for plan in plans) * _BYTES_PER_ACTIVATION
    beside_a_whole_chunk = (room - chunk * activations) // page
    in_one_step = room // (page + page_size * activations)  # no step is longer than the pool
    return max(0, int(max(beside_a_whole_chunk, in_one_step)) - 1)


def _kv_bytes_per_token(plan: Plan) -> float:
    page = max(sum(page_bytes(rank, stage) for stage in rank.stages) for rank in _pipeline_stages(plan))
    return page / plan.config.pa_block_size


def _activation_bytes_per_token(plan: Plan) -> int:
    widest = max(max(weight.shape) for block in plan.shard.blocks for weight in block.declared)
    return plan.config.ctx_batch_size * widest * _BYTES_PER_ACTIVATION
