"""The ops that stand in a traced graph until a route puts the SDK's in their place: attention and collectives."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ... import ops
from ...ops.attention import gather_pages
from ...ops.library import declare

LARGEST_HEAD, MOST_HEADS, LONGEST_PROMPT = 128, 512, 131_072  # the limits of the SDK's attention kernel

# queries[rows * heads, tokens, head size], already scaled, and keys and values [rows * KV heads, tokens, head size]
# -> the shape of the queries
causal_attention = declare(
    "causal_attention(Tensor queries, Tensor keys, Tensor values, int window) -> Tensor",
    lambda queries, *_: queries.new_empty(queries.shape),
)


def through_kernel(
    queries: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    offset: Tensor,
    length: Tensor,
    start: Tensor,
    page_table: Tensor,
    slopes: Tensor | None,
    scale: float,
    window: int,
    *unsupported: Any,
) -> Tensor:
    """`paged_attention` for rows that start at 0, with only a window. Padding comes last, so no token sees it."""
    rows, stride = offset.shape[0], queries.shape[0] // offset.shape[0]
    keys, values, _ = gather_pages(key_cache, value_cache, page_table, start, length, None)
    by_head = (queries * scale).unflatten(0, (rows, stride)).transpose(1, 2)
    dtype = torch.bfloat16 if key_cache.dtype == torch.int8 else key_cache.dtype
    operands = (x[:, :, :stride].flatten(0, 1).to(dtype).contiguous() for x in (by_head, keys, values))
    attended = causal_attention(*operands, window if window < stride else 0)
    return attended.float().unflatten(0, (rows, -1)).transpose(1, 2).flatten(2).flatten(0, 1)


def calling(kernel: Any) -> Any:
    """Implement `causal_attention` with the SDK's attention_cte kernel, whose grid is already chosen."""

    def attend(queries: Tensor, keys: Tensor, values: Tensor, window: int) -> Tensor:
        transposes = {"tp_q": True, "tp_k": True, "tp_out": False}
        return kernel(queries, keys, values, scale=1.0, causal_mask=True, sliding_window=window, **transposes)

    return attend


# Each collective takes x[n, width] and the size of its group, and keeps the dtype. Any padding is done outside it.
summed = declare("summed(Tensor x, int ranks) -> Tensor", lambda x, ranks: x.new_empty(x.shape))
gathered = declare(
    "gathered(Tensor x, int ranks) -> Tensor", lambda x, ranks: x.new_empty((x.shape[0] * ranks, x.shape[1]))
)
scattered = declare(
    "scattered(Tensor x, int ranks) -> Tensor", lambda x, ranks: x.new_empty((x.shape[0] // ranks, x.shape[1]))
)
COLLECTIVES = (summed, gathered, scattered)


def replica_groups(world: int, ranks: int) -> list[list[int]]:
    """List every group of `ranks` consecutive ranks. A program names them all, since all ranks run it."""
    return [list(range(first, first + ranks)) for first in range(0, world, ranks)]


def _all_reduce(x: Tensor, group: Tensor, ranks: int) -> Tensor:
    return summed(x.contiguous(), ranks).float()


def _all_gather(x: Tensor, group: Tensor, ranks: int, rows: int) -> Tensor:
    return gathered(x.contiguous(), ranks)[:rows].float()


def _reduce_scatter(x: Tensor, group: Tensor, ranks: int, rows: int) -> Tensor:
    padding = ranks * rows - x.shape[0]
    return scattered(functional.pad(x, (0, 0, 0, padding)) if padding else x.contiguous(), ranks).float()


BODIES: dict[Any, Callable[..., Tensor]] = {
    ops.all_reduce: _all_reduce,
    ops.all_gather: _all_gather,
    ops.reduce_scatter: _reduce_scatter,
}
