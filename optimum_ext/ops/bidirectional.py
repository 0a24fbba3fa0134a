"""An encoder's attention, which sees both ways and keeps no cache."""

import torch
from torch import Tensor

from .attention import MASKED
from .library import FLOAT_DTYPES, op

_QUERIES_AT_ONCE = 512  # bounds the scores, which would otherwise grow with the square of the row


@op(lambda qkv, offset, length, bias, heads, size, *_: qkv.new_empty((qkv.shape[0], heads * size)))
def bidirectional_attention(
    qkv: Tensor,
    offset: Tensor,
    length: Tensor,
    bias: Tensor | None,
    heads: int,
    size: int,
    scale: float,
    window: int,
    precision: int,
) -> Tensor:
    """Attention over each row's own tokens. Padding gives zeros.

    qkv[tokens, (heads + 2 * KV heads) * size], the queries, keys and values side by side -> [tokens, heads * size]

    A token sees those that are less than `window` away; 0 is no limit. A key that lies d tokens behind has
    bias[head, reach + d] added to its score, where `bias` is [heads, 2 * reach + 1] and d is clamped to the reach.
    The products may have the precision of FLOAT_DTYPES[precision].

    This portable form needs the rows at a fixed stride; a tuned one also takes them packed.
    """
    rows, dtype = length.shape[0], FLOAT_DTYPES[precision]
    stride, kv_heads = qkv.shape[0] // rows, (qkv.shape[1] // size - heads) // 2
    index = torch.arange(stride, dtype=torch.int32, device=qkv.device)
    is_token = index < length[:, None]
    by_head = torch.where(is_token.view(-1, 1), qkv, 0.0).view(rows, stride, -1, size).transpose(1, 2)
    queries, keys, values = by_head.split([heads, kv_heads, kv_heads], dim=1)
    queries, keys, values = (queries * scale).to(dtype), keys.to(dtype), values.to(dtype)
    pieces = []
    for first in range(0, stride, _QUERIES_AT_ONCE):
        part = slice(first, first + _QUERIES_AT_ONCE)
        near = slice(max(first - window + 1, 0), part.stop + window - 1) if window else slice(None)
        behind = index[part, None] - index[near]
        scores = queries[:, :, part].reshape(rows, kv_heads, -1, size) @ keys[:, :, near].mT
        scores = scores.float().view(rows, heads, *behind.shape)
        if bias is not None:
            reach = bias.shape[1] // 2
            scores = scores + bias.index_select(1, (behind.clamp(-reach, reach) + reach).flatten()).view(
                scores.shape[1:]
            )
        is_seen = is_token[:, None, None, near] | (behind == 0)  # so that no softmax is of nothing
        if window:
            is_seen = is_seen & (behind < window) & (behind > -window)
        weights = torch.where(is_seen, scores, MASKED).softmax(-1).to(dtype).view(rows, kv_heads, -1, behind.shape[1])
        pieces.append((weights @ values[:, :, near]).view(rows, heads, -1, size))
    attended = torch.cat(pieces, dim=2).transpose(1, 2).reshape(rows * stride, -1).float()
    return torch.where(is_token.view(-1, 1), attended, 0.0)
