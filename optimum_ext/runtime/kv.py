"""The KV pool's memory: a tensor a layer, [pages, 2, KV heads, page size, head size]."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .._progress import logger
from ..backends.memory import free_on_gpu, untouched
from ..engine.executor import Limits
from ..errors import DeviceError
from ..export.plan import Plan
from ..ops.graph import Operand

_SHARE_OF_FREE = 0.85  # the rest is for CUDA graphs, libraries' workspaces and the pool of a check
_ROOM_FOR_PREFIXES = 4  # times what the sequences in flight can hold
_BYTES_AN_ACTIVATION = 16  # a few tensors as wide as a block's widest are alive at once


def pages_with_room(plan: Plan, coming: Plan | None = None) -> int | None:
    """On this rank's GPU, beside the weights that it holds by now and the largest step. None off a GPU.

    `coming` is a model that is yet to be loaded there, with as many pages.
    """
    if plan.config.target != "cuda":
        return None
    plans = [plan, *([coming] if coming and coming.config.target == "cuda" else [])]
    sharing = (plan.source.options.device_ids or [plan.device_id]).count(plan.device_id)
    free = free_on_gpu(plan.device) - sum(own.own_bytes for own in plans[1:])
    room = free * _SHARE_OF_FREE / sharing - max(map(_step_bytes, plans))
    page = sum(pool.nbytes for own in plans for pool in _pools(own, 1, plan.config.pa_block_size))
    return max(0, int(room // page) - 1)


def _step_bytes(plan: Plan) -> int:
    config, widest = plan.config, max(max(weight.shape) for i in plan.layers for weight in plan.own.blocks[i].declared)
    values = config._chunk * config.ctx_batch_size * widest + config.batch_size * plan.own.head.layer.vocabulary
    return values * _BYTES_AN_ACTIVATION


def fit_pool(plan: Plan, limits: Limits, room: int | None) -> Limits:
    """With as many pages as are of use and have room, unless the user has named a number."""
    if room is None or plan.config.pa_num_blocks:
        return limits
    if (tokens := room * limits.page_size) < limits.sequence_length:
        shorter = f"sequence_length={tokens}, " * (tokens > 0)
        raise DeviceError(
            f"Beside the weights and a step, the GPU has room for the KV of {tokens:,} tokens, but sequence_length="
            f"{limits.sequence_length}. Use {shorter}is_chunked_prefill=True, kv_cache_dtype='int8', quantization or "
            "a higher tp_degree."
        )
    if room < limits.pages:
        logger.info("The GPU has room for the KV of %s tokens. Requests beyond that wait.", f"{tokens:,}")
    return replace(limits, pages=min(room, limits.pages * (_ROOM_FOR_PREFIXES if limits.prefix_caching else 1)))


def _pools(plan: Plan, pages: int, page_size: int) -> list[Operand]:
    sizes = {"pages": pages, "page_slots": page_size // plan.config.num_cores_per_group}
    return [plan.own.blocks[i].layer.attention.state(plan.config.torch_dtype).sized(sizes) for i in plan.layers]


def allocate_pools(plan: Plan, limits: Limits, device: torch.device) -> list[Tensor]:
    pools = _pools(plan, limits.pages + 1, limits.page_size)
    try:
        return [_empty(pool.sizes, pool.dtype, device) for pool in pools]
    except (OSError, OverflowError, RuntimeError) as cause:
        needed = sum(pool.nbytes for pool in pools)
        raise DeviceError(
            f"A KV pool of {limits.pages:,} pages takes {needed / 1e9:,.1f} GB, which the {device.type} "
            "doesn't have. Use a smaller batch_size, sequence_length or pa_num_blocks."
        ) from cause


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
