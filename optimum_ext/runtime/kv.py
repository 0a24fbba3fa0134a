"""The KV pool's memory: a tensor a layer, [pages, 2, KV heads, page size, head size]."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..backends.memory import untouched
from ..engine.executor import Limits
from ..errors import DeviceError
from ..export.plan import Plan


def allocate_pools(plan: Plan, limits: Limits, device: torch.device) -> list[Tensor]:
    sizes = {"pages": limits.pages + 1, "page_slots": limits.page_size // plan.config.num_cores_per_group}
    pools = [plan.own.blocks[i].layer.attention.state(plan.config.torch_dtype).sized(sizes) for i in plan.layers]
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


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On the host a page takes memory only once it is written, so a pool costs what is in use."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    return untouched(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)
