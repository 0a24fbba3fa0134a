"""The KV pool's memory: a tensor a layer, [pages, 2, KV heads, page size, head size].

A pool starts with its reserved pages, and grows towards what memory has room for only when requests need more.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .._progress import logger
from ..backends.memory import free_on_gpu, untouched
from ..engine.executor import Limits
from ..errors import DeviceError
from ..plan.memory import pages_on_gpu, pages_on_host, pool_pages
from ..plan.plan import Plan

_ROOM_FOR_PREFIXES = 4  # on a GPU, times what is reserved for the sequences in flight


def pages_with_room(plan: Plan, coming: Plan | None = None) -> int | None:
    """The pages that this rank has memory for, beside the weights and the largest step. None on Neuron.

    `coming` is a model that is yet to be loaded, with as many pages. It counts if it has the same target.
    """
    plans = [plan, coming] if coming and coming.config.target == plan.config.target else [plan]
    if plan.config.target == "cuda":
        return pages_on_gpu(plans, free_on_gpu(plan.device) - sum(other.shard_bytes for other in plans[1:]))
    return None if plan.config.is_neuron else pages_on_host(plans)


def pages_beside_draft(target: Plan, draft: Plan) -> int | None:
    """The pages that a model will have room for, given its loaded draft model. None if they don't share memory."""
    if draft.config.target != target.config.target:
        return None
    same_pages = draft.config.with_changes(**{"pa_block_size": target.config.pa_block_size})
    return pages_with_room(replace(draft, config=same_pages), coming=target)


def fit_pool(plan: Plan, limits: Limits, room: int | None) -> Limits:
    """With as many pages as are of use and have room, unless the user has named a number."""
    config = plan.config
    if room is None or config.pa_num_blocks:
        return limits
    if room < config.pages_per_sequence:
        _report_no_room(plan, room * limits.page_size)
    elif room < limits.pages:
        logger.info("There is room for the KV of %s tokens. Requests beyond that wait.", f"{room * limits.page_size:,}")
    if config.target == "cuda":
        reserved = min(limits.reserved_pages * (_ROOM_FOR_PREFIXES if limits.prefix_caching else 1), room)
    else:  # cached prefixes come to fill what is reserved, and other programs share the host's memory
        reserved = min(limits.reserved_pages, room // 2)
    return replace(limits, pages=max(pool_pages(config, room), reserved), reserved_pages=reserved)


def _report_no_room(plan: Plan, tokens: int) -> None:
    """Memory doesn't hold one full sequence. On a CPU that is only a warning, since there the room is an estimate."""
    config, shorter = plan.config, f"sequence_length={tokens}, " * (tokens > 0)
    problem = f"has room for the KV of {tokens:,} tokens, but sequence_length={config.sequence_length}."
    if config.target == "cuda":
        raise DeviceError(
            f"Beside the weights and a step, the GPU {problem} Use {shorter}is_chunked_prefill=True, "
            "kv_cache_dtype='int8', quantization or a higher tp_degree."
        )
    warnings.warn(
        f"Beside the weights and a step, this machine {problem} A longer request may run out of memory. "
        f"Use {shorter}kv_cache_dtype='int8' or quantization.",
        stacklevel=2,
    )


def allocate_pools(plan: Plan, limits: Limits, device: torch.device) -> list[Tensor]:
    """With the reserved pages and the scratch page. `grow_pools` adds the others when they are needed."""
    pages = min(limits.pages, limits.reserved_pages)
    sizes = {"pages": pages + 1, "page_slots": limits.page_size // plan.config.num_cores_per_group}
    pools = [plan.shard.blocks[i].layer.attention.state(plan.config.torch_dtype).sized(sizes) for i in plan.layers]
    try:
        return [_empty(pool.sizes, pool.dtype, device) for pool in pools]
    except (OSError, OverflowError, RuntimeError) as cause:
        needed = sum(pool.nbytes for pool in pools)
        raise DeviceError(
            f"A KV pool of {pages:,} pages takes {needed / 1e9:,.1f} GB, which the {device.type} "
            "doesn't have. Use a smaller batch_size, sequence_length or pa_num_blocks."
        ) from cause


def grow_pools(pools: list[Tensor], pages: int) -> None:
    """Replace each layer's tensor with a copy that has so many pages, and the scratch page.

    Only one layer is held twice at a time. If this is interrupted, the last layer is still small and nothing is lost.
    """
    device = pools[0].device
    added = sum(max(pages + 1 - len(pool), 0) * pool[0].nbytes for pool in pools)
    no_memory = DeviceError(
        f"The KV pool needs {added / 1e9:,.1f} GB more for the requests in flight, which the {device.type} no longer "
        "has. Free some memory, or set pa_num_blocks, whose pages are reserved when the model is loaded."
    )
    if device.type == "cuda" and free_on_gpu(str(device)) < added + max(pool.nbytes for pool in pools):
        raise no_memory
    try:
        for layer, pool in enumerate(pools):
            if len(pool) <= pages:
                larger = _empty((pages + 1, *pool.shape[1:]), pool.dtype, device)
                larger[: len(pool)] = pool
                pools[layer] = larger
    except (OSError, torch.OutOfMemoryError) as cause:
        raise no_memory from cause


def read_sequence(pool: Tensor, pages: Sequence[int], length: int) -> Tensor:
    """-> [2, KV heads, length, head size], on the host"""
    return pool[list(pages)].permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, :length].contiguous().cpu()


def page_of(sequence: Tensor, index: int, page_size: int) -> Tensor:
    return sequence[:, :, index * page_size : (index + 1) * page_size]


def in_whole_pages(sequence: Tensor, page_size: int) -> Tensor:
    return torch.nn.functional.pad(sequence, (0, 0, 0, -sequence.shape[2] % page_size))


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On the host a page takes memory only once it is written, so a pool costs what is in use."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    return untouched(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)
