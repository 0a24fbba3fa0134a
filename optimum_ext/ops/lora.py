"""The op that applies each token's own LoRA adapter."""

from itertools import pairwise

import torch
from torch import Tensor

from .library import op

MOST_PARTS = 4


@op(lambda product, *_: torch.empty_like(product))
def add_lora(
    product: Tensor, x: Tensor, adapters: Tensor, down: Tensor, up: Tensor, ranks: Tensor,
    second: int, third: int, fourth: int,
) -> Tensor:  # fmt: skip
    """Add the low-rank term of each token's adapter to product[n, columns], which a linear layer made of x[n, depth].

    adapters[n] is a token's slot counted from 1, or 0 for none. The layer may be up to four that are joined, such as
    Q, K and V, and the last three arguments are the columns at which the later ones begin. Each part has its own
    factors: down[slots, parts * rank, depth], and its columns of up[slots, rank, columns]. Only the first
    ranks[slots, parts] rows of each count, but all of `up` must be finite.

    This portable form multiplies every token by every slot, and keeps its own slot's result.
    """
    (slots, parts), rank, dtype = ranks.shape, up.shape[1], down.dtype
    counting = torch.arange(max(slots, rank), dtype=torch.int32, device=x.device)
    is_used = (adapters[:, None] == counting[:slots] + 1)[:, :, None, None] & (counting[:rank] < ranks[:, :, None])
    low = torch.where(is_used, (x.to(dtype) @ down.flatten(0, 1).T).view(-1, slots, parts, rank), 0.0)
    edges, rows = (0, second, third, fourth)[:parts], up.flatten(0, 1)
    spans = enumerate(pairwise((*edges, product.shape[1])))
    return product + torch.cat([low[:, :, part].flatten(1) @ rows[:, first:last] for part, (first, last) in spans], 1)
