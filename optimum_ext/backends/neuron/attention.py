"""A prompt's attention in the form that the SDK's kernel takes, and that kernel's limits."""

from typing import Any

import torch
from torch import Tensor

from ...ops.attention import gather_pages
from ...ops.library import declare

LARGEST_HEAD, MOST_HEADS, LONGEST_PROMPT = 128, 512, 131_072

# queries[rows * heads, tokens, head size], already scaled, and keys and values [rows * KV heads, tokens, head size]
# -> as the queries. It stands in a traced graph until a route puts the kernel in its place.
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
    chunk: int,
) -> Tensor:
    """`paged_attention` for rows that start at 0, with no slopes or chunk. Padding comes last, so no token sees it."""
    rows, stride = offset.shape[0], queries.shape[0] // offset.shape[0]
    keys, values, _ = gather_pages(key_cache, value_cache, page_table, start, length, None)
    by_head = (queries * scale).unflatten(0, (rows, stride)).transpose(1, 2)
    dtype = torch.bfloat16 if key_cache.dtype == torch.int8 else key_cache.dtype
    operands = (x[:, :, :stride].flatten(0, 1).to(dtype).contiguous() for x in (by_head, keys, values))
    attended = causal_attention(*operands, window if window < stride else 0)
    return attended.float().unflatten(0, (rows, -1)).transpose(1, 2).flatten(2).flatten(0, 1)


def calling(kernel: Any) -> Any:
    """`causal_attention` by attention_cte, with its grid already chosen."""

    def attend(queries: Tensor, keys: Tensor, values: Tensor, window: int) -> Tensor:
        return kernel(
            queries,
            keys,
            values,
            scale=1.0,
            causal_mask=True,
            sliding_window=window,
            tp_q=True,
            tp_k=True,
            tp_out=False,
        )

    return attend
