"""An entry point for the SDK's attention_tkg, which can be called only from within another kernel."""

from typing import Any

import nki
import nki.isa as nisa
import nki.language as nl
import torch
from nkilib.core.attention.attention_tkg import attention_tkg
from nkilib.core.attention.attention_tkg_utils import AttnTKGConfig, resize_cache_block_len_for_attention_tkg_kernel
from nkilib.core.utils.allocator import SbufManager
from nkilib.core.utils.logging import Logger

from .kernels import PARTITIONS

_RESERVED_BYTES = 16 * 1024  # of each partition, for the compiler


# Dynamo can't trace it, since it prints.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def block_length(pages: int, page_size: int, cores: int, count: int, group: int) -> int:
    """The length of the blocks that the kernel cuts a page into."""
    return resize_cache_block_len_for_attention_tkg_kernel(pages, page_size, cores, PARTITIONS, count, group, 1)[0]


@nki.jit  # type: ignore[untyped-decorator]
def paged_decode(
    queries: Any, keys: Any, values: Any, key_blocks: Any, value_blocks: Any, mask: Any, table: Any
) -> Any:
    """queries[head size, n * group], keys[head size, n], mask[positions, n, group, 1] -> [n, group, head size, 1]"""
    positions, count, group, _ = mask.shape
    size = queries.shape[0]
    config = AttnTKGConfig(
        bs=count,
        q_head=group,
        s_active=1,
        curr_sprior=positions,
        full_sprior=positions,
        d_head=size,
        block_len=key_blocks.shape[1],
        tp_k_prior=True,
        strided_mm1=False,
        qk_in_sb=True,
    )
    memory = SbufManager(0, nl.tile_size.total_available_sbuf_size - _RESERVED_BYTES, Logger("paged_decode"))
    memory.open_scope()
    result = nl.ndarray((count, group, size, 1), dtype=queries.dtype, buffer=nl.shared_hbm)
    held_queries = memory.alloc_stack(queries.shape, dtype=queries.dtype, buffer=nl.sbuf)
    held_keys = memory.alloc_stack(keys.shape, dtype=keys.dtype, buffer=nl.sbuf)
    nisa.dma_copy(held_queries, queries)
    nisa.dma_copy(held_keys, keys)
    attention_tkg(
        held_queries, held_keys, values, key_blocks, value_blocks, mask, result, config, memory,
        active_blocks_table=table,
    )  # fmt: skip
    memory.close_scope()
    return result
