"""Ops that carry a state from token to token: a causal convolution, and linear attention.

A layer's states are one float32 tensor, [slots, lines, width]. Both ops end with the same five arguments:

    offset, length [rows]      where the row's tokens lie among the step's
    source [rows]              the slot that holds its state before them. With 0 it starts from zeros
    save_after [rows, saves]   counts of its tokens, in ascending order and ending with `length`
    save_to [rows, saves]      the slot for its state after so many. Slot 0 is scratch

A row's source is read before any slot is written, so it may save to its source. If it doesn't, running it again does no
harm. Padding gives zeros, and changes no state.
These portable forms need the rows at a fixed stride; a tuned one also takes them packed.
"""

import torch
from torch import Tensor
from torch.nn import functional

from .library import op, quotient

_CHUNK = 64  # tokens whose effects on each other are worked out by matrix products


@op(lambda x, first, weight, *_: x.new_empty((x.shape[0], weight.shape[0])), mutates=("tails",))
def causal_convolution(
    x: Tensor, first: int, weight: Tensor, bias: Tensor | None, tails: Tensor,
    offset: Tensor, length: Tensor, source: Tensor, save_after: Tensor, save_to: Tensor,
) -> Tensor:  # fmt: skip
    """A depthwise convolution of x's columns from `first` on. The state is the last taps - 1 inputs.

    x[tokens, width], weight[channels, taps], bias[channels], tails[slots, taps - 1, channels] -> [tokens, channels]
    """
    rows, (channels, taps) = length.shape[0], weight.shape
    stride = x.shape[0] // rows
    inputs = torch.cat((_read(tails, source), x[:, first : first + channels].unflatten(0, (rows, stride))), dim=1)
    result = inputs[:, :stride] * weight[:, 0]
    for tap in range(1, taps):
        result = result + inputs[:, tap : tap + stride] * weight[:, tap]
    starts = _indices(rows, x)[:, None] * inputs.shape[1] + save_after
    _write(tails, save_to, inputs.flatten(0, 1).index_select(0, (starts[:, :, None] + _indices(taps - 1, x)).flatten()))
    is_token = _indices(stride, x) < length[:, None]
    return torch.where(is_token[:, :, None], result if bias is None else result + bias, 0.0).flatten(0, 1)


@op(
    lambda queries, keys, values, *_: values.new_empty((values.shape[0], values.shape[1] * values.shape[2])),
    ("states",),
)
def linear_attention(
    queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, rates: Tensor, delta_rule: int, states: Tensor,
    offset: Tensor, length: Tensor, source: Tensor, save_after: Tensor, save_to: Tensor,
) -> Tensor:  # fmt: skip
    """The recurrence of Mamba-2, or with `delta_rule` of Gated DeltaNet. For each token, a head's matrix S does this:

        S = exp(log_decay) * S
        S = S + outer(key, rate * (value - key @ S if delta_rule else value))
        result = query @ S

    queries and keys [tokens, key heads, key size], values[tokens, heads, size], log_decays and rates [tokens, heads],
    states[slots, 1, heads * key size * size] -> [tokens, heads * size]

    Consecutive heads share a key head.
    """
    rows, (tokens, heads, size) = length.shape[0], values.shape
    stride = tokens // rows
    chunk = min(_CHUNK, stride)
    is_token = (_indices(stride, values) < length[:, None])[:, :, None, None]

    def in_chunks(x: Tensor) -> Tensor:
        """[tokens, heads or key heads, width] -> [chunks, rows, heads, chunk, width]"""
        x = functional.pad(torch.where(is_token, x.unflatten(0, (rows, stride)), 0.0), (0, 0, 0, 0, 0, -stride % chunk))
        x = x[:, :, :, None].expand(-1, -1, -1, heads // x.shape[2], -1).flatten(2, 3)
        return x.unflatten(1, (-1, chunk)).permute(1, 0, 3, 2, 4)

    q, k, v, logs, rate = map(in_chunks, (queries, keys, values, log_decays[:, :, None], rates[:, :, None]))
    up_to, before = values.new_ones(chunk, chunk).tril(), values.new_ones(chunk, chunk).tril(-1)
    # Each span's logs are summed apart: a difference of running sums would lose the digits of a slow decay.
    since_start, between = (up_to @ logs).exp(), (up_to @ (logs * before)).exp()
    reads = (q @ k.mT) * between * up_to
    solver = _unit_lower_inverse(rate * (k @ k.mT) * between * before) if delta_rule else None

    # One state for each save, which stands still once it has had its tokens. The last has them all.
    saved = _read(states, source).view(rows, 1, heads, -1, size)
    results = []
    for at in range(q.shape[0]):
        state, written = saved[:, -1], rate[at] * v[at]
        if solver is not None:
            written = solver[at] @ (written - rate[at] * since_start[at] * (k[at] @ state))
        results.append(since_start[at] * (q[at] @ state) + reads[at] @ written)
        is_taken = (at * chunk + _indices(chunk, values) < save_after[:, :, None])[:, :, None, :, None]
        taken = torch.where(is_taken, logs[at][:, None], 0.0)
        faded_keys = torch.where(is_taken, k[at][:, None] * (before.T @ taken).exp(), 0.0)
        saved = saved * taken.sum(3, keepdim=True).exp() + faded_keys.mT @ written[:, None]
    _write(states, save_to, saved)
    return torch.where(is_token, torch.cat(results, dim=2).transpose(1, 2)[:, :stride], 0.0).reshape(tokens, -1)


def _unit_lower_inverse(lower: Tensor) -> Tensor:
    """Invert I + `lower`, which is strictly lower triangular, by joining the inverses of diagonal blocks in pairs."""
    index = _indices(lower.shape[-1], lower)
    inverse, block = (index[:, None] == index).float().expand_as(lower), 1
    while block < lower.shape[-1]:
        half, pair = quotient(index, block), quotient(index, 2 * block)
        inverse = inverse - inverse @ (lower * ((pair[:, None] == pair) & (half[:, None] != half))) @ inverse
        block *= 2
    return inverse


def _indices(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device)


def _read(states: Tensor, source: Tensor) -> Tensor:
    return torch.where((source > 0)[:, None, None], states.index_select(0, source), 0.0)


def _write(states: Tensor, save_to: Tensor, saved: Tensor) -> None:
    states[save_to.flatten()] = saved.reshape(-1, *states.shape[1:])
