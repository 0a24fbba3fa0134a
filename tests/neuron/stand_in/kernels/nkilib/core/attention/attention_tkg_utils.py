import math
from dataclasses import dataclass


@dataclass
class AttnTKGConfig:
    bs: int
    q_head: int
    s_active: int
    curr_sprior: int
    full_sprior: int
    d_head: int
    block_len: int
    tp_k_prior: bool
    strided_mm1: bool
    qk_in_sb: bool


def block_length(positions, block_len):
    assert positions % 128 == 0
    return math.gcd(block_len, positions // 128)


def resize_cache_block_len_for_attention_tkg_kernel(num_blocks_per_batch, block_len, lnc, p_max, bs, q_head, s_active):
    print("The real one prints too.")
    length = block_length(num_blocks_per_batch * block_len, block_len)
    return length, block_len // length
