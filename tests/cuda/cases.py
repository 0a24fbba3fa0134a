"""Arguments for the ops, on the host."""

from dataclasses import replace
from itertools import accumulate

import torch

from optimum_ext import ops
from optimum_ext.ops import quantized
from optimum_ext.quantization.scheme import Scheme
from tests.backends.kernels import SWIGLU, ints, random, write_both
from tests.backends.test_quantized_kernels import any_codes
from tests.backends.test_quantized_kv import stale_pool

SCHEMES = {
    "int8": Scheme("int8", 64),
    "int4": Scheme("int4", 32, has_zeros=True),
    "fp8": Scheme("fp8", 10**6),
    "mxfp4": Scheme("mxfp4", 32),
    "odd groups": Scheme("int4", 7, wide_scales=True),
    "int8 with zeros": Scheme("int8", 48, has_zeros=True, wide_scales=True),
    "fp8 in blocks": Scheme("fp8", 128, wide_scales=True),
}


def attention(
    rows,
    dtype,
    pool=None,
    heads=(6, 2),
    size=12,
    page=6,
    window=0,
    chunk=0,
    alibi=False,
    stride=0,
    softcap=0.0,
    sinks=False,
):
    """`rows` are each a start and a length. They are packed, unless `stride` pads them. What isn't theirs is NaN."""
    counts = [-(-(start + length) // page) for start, length in rows]
    order = (torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0)) + 1).split(counts)
    kv = stale_pool(1 + sum(counts), heads[1], page, size, pool or dtype)
    for (start, length), pages in zip(rows, order, strict=True):
        at = torch.arange(start + length)
        write_both(ops.write_kv, kv, *random(2, len(at), heads[1], size), (pages[at // page] * page + at % page).int())
    *offsets, tokens = accumulate((stride or length for _, length in rows), initial=0)
    table = torch.nn.utils.rnn.pad_sequence(order, batch_first=True).int()
    starts, lengths = map(ints, zip(*rows, strict=True))
    slopes = 0.5 ** torch.arange(2, 2.0 + heads[0]) if alibi else None
    queries = random(tokens, heads[0], size, dtype=dtype)
    return (
        queries,
        *kv,
        ints(offsets),
        lengths,
        starts,
        table,
        slopes,
        size**-0.5,
        window,
        chunk,
        softcap,
        4 + random(heads[0]) if sinks else None,
    )


def matrices(scheme, dtype, count, *shape):
    """Quantized, or with no scheme plain."""
    if scheme is None:
        return list((random(count, *shape) / shape[-1] ** 0.5).to(dtype))
    all_, values = any_codes(scheme, count, *shape)
    scales = all_.scales * 2.0 ** -round((values.std() * shape[-1] ** 0.5).log2().item())
    return [replace(all_, scales=scales, dtype=dtype).map(lambda part, at=at: part[at].clone()) for at in range(count)]


def linear(scheme, dtype, rows, columns, depth, is_gated):
    weights = matrices(scheme, dtype, 1 + is_gated, columns, depth)
    op = quantized.swiglu_codes if is_gated else quantized.linear_codes
    return op, quantized.flatten(random(rows, depth, dtype=dtype), *weights, columns)


def experts(scheme, dtype, tokens, count, top_k, hidden, width, scales_input=0):
    """Some assignments are dropped, and the first token's all go to the first experts."""
    scores = torch.rand(tokens, count, generator=torch.Generator().manual_seed(tokens))
    scores[0, :top_k] += 1
    gates = torch.where(scores >= scores.topk(top_k).values[:, -1:], scores, 0.0)
    gates[1::3, ::2] = 0
    stacks = *matrices(scheme, dtype, 2, count, width, hidden), *matrices(scheme, dtype, 1, count, hidden, width)
    arguments = random(tokens, hidden, dtype=dtype), gates, *stacks, width, top_k, scales_input, None, 1.0, *SWIGLU
    return quantized.routed_codes if scheme else ops.routed_experts, quantized.flatten(*arguments)


def on(device, arguments):
    return [
        argument.to(device, copy=True) if isinstance(argument, torch.Tensor) else argument for argument in arguments
    ]


def both_ways(lengths, dtype, heads=(4, 4), size=12, window=0, reach=0):
    *offsets, tokens = accumulate(lengths, initial=0)
    qkv = random(tokens, (heads[0] + 2 * heads[1]) * size, dtype=dtype)
    bias = random(heads[0], 2 * reach + 1) if reach else None
    return qkv, ints(offsets), ints(lengths), bias, heads[0], size, size**-0.5, window, 0
