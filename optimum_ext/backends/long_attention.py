"""The portable attention over a long sequence, a block of keys at a time, so that its memory stays bounded."""

from typing import Any

import torch
from torch import Tensor

from .. import ops

KEYS_AT_ONCE = 4096


def paged_attention(queries: Tensor, key_cache: Tensor, value_cache: Tensor, *rest: Any) -> Tensor:
    """`ops.paged_attention`, a block of keys at a time if the page table is wider than one block."""
    *_, page_table, _, _, window, chunk, _, sinks = rest
    if window or chunk or page_table.shape[1] <= _pages_at_once(key_cache):  # the op reads only the pages within reach
        return ops.paged_attention(queries, key_cache, value_cache, *rest)
    only_rank = torch.zeros(1, dtype=torch.int32, device=queries.device)
    result = partial_attention(queries, key_cache, value_cache, *rest[:-1], only_rank, 1)
    values, log = result.view(*queries.shape[:2], -1).tensor_split([-1], dim=-1)
    return (values if sinks is None else values * (log - sinks[:, None]).sigmoid()).flatten(1)


def partial_attention(
    queries: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    offset: Tensor,
    length: Tensor,
    start: Tensor,
    page_table: Tensor,
    *rest: Any,
) -> Tensor:
    """`ops.partial_attention`, a block of keys at a time. Blocks are merged by their softmax denominators."""
    _, _, window, chunk, _, _, ranks = rest
    if window or chunk:  # a block can't be told where these begin
        return ops.partial_attention(queries, key_cache, value_cache, offset, length, start, page_table, *rest)
    pages, page_positions = _pages_at_once(key_cache), key_cache.shape[2] * ranks

    def attend(first_page: int) -> tuple[Tensor, ...]:
        """The values, [tokens, heads, head size], and the log of the denominator, [tokens, heads, 1]."""
        block = start - first_page * page_positions, page_table[:, first_page : first_page + pages]
        result = ops.partial_attention(queries, key_cache, value_cache, offset, length, *block, *rest)
        return result.view(*queries.shape[:2], -1).tensor_split([-1], dim=-1)

    values, log = attend(0)
    for first_page in range(pages, -(-int((start + length).max()) // page_positions), pages):
        block_values, block_log = attend(first_page)
        values, log = values.lerp(block_values, (block_log - log).sigmoid()), log.logaddexp(block_log)
    is_token = torch.arange(len(queries) // len(length), device=queries.device) < length[:, None]
    return torch.where(is_token.view(-1, 1), torch.cat((values, log), -1).flatten(1), 0.0)


def _pages_at_once(key_cache: Tensor) -> int:
    return -(-KEYS_AT_ONCE // key_cache.shape[2])


FORMS = {ops.paged_attention: paged_attention, ops.partial_attention: partial_attention}
