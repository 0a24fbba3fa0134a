"""Inputs for the kernels' tests, and the ops by their definitions."""

from contextlib import nullcontext

import torch
from transformers.activations import ACT2FN

from optimum_ext.backends.cpu.steps import StepCompiler
from optimum_ext.backends.cpu.toolchain import runnable_instruction_sets
from optimum_ext.ops.experts import CLIPPED_SWIGLU, GELU_TANH, SILU, SQUARED_RELU, Activation

_AVX512 = ("AVX2", "AVX512F", "AVX512BF16", "AVX512VNNI")
# The builds that run on a stand-in for their instructions, each with the features that it claims.
EMULATED = {"emulated_avx512_bf16": _AVX512, "emulated_amx": (*_AVX512, "AMX_TILE", "AMX_BF16", "AMX_INT8")}
NATIVE = runnable_instruction_sets()
ALL_BUILDS = [*NATIVE, *EMULATED]
SWIGLU = Activation()


def random(*shape, dtype=torch.float32):
    """Values that bfloat16 holds exactly, so that a kernel loses nothing by rounding them."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16().to(dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def first_seen(position, window, chunk):
    return max(0, position + 1 - window if window else 0, position // chunk * chunk if chunk else 0)


def attention_by_definition(queries, keys, values, slopes, window, chunk, softcap=0, sinks=None):
    """The last len(queries) tokens of a sequence."""
    group, results = queries.shape[1] // keys.shape[1], []
    for position, query in enumerate(queries.double(), len(keys) - len(queries)):
        seen = torch.arange(first_seen(position, window, chunk), position + 1)
        k, v = (half[seen].double().repeat_interleave(group, 1) for half in (keys, values))
        scores = torch.einsum("hd,khd->kh", query, k) * 0.3
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if slopes is not None:
            scores -= (position - seen)[:, None] * slopes
        weights = scores.softmax(0) if sinks is None else scores.exp() / (scores.exp().sum(0) + sinks.exp())
        results.append(torch.einsum("kh,khd->hd", weights, v).flatten())
    return torch.stack(results).float()


def write_both(write, caches, keys, values, slots):
    for cache, vectors in zip(caches, (keys, values), strict=True):
        write(cache, vectors.contiguous(), slots)


def activate(gate, up, expert, activation):
    kind, slope, limit, gate_bias, up_bias = activation
    if gate_bias is not None:
        gate, up = gate + gate_bias[expert], up + up_bias[expert]
    if kind == CLIPPED_SWIGLU:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return gate / (1 + torch.exp(-slope * gate)) * (up + 1)
    return ACT2FN[{SILU: "silu", GELU_TANH: "gelu_pytorch_tanh", SQUARED_RELU: "relu2"}[kind]](gate) * up


def experts_by_definition(x, gates, gate, up, down, scales_input, activation=SWIGLU):
    result = torch.zeros_like(x)
    for token, expert in gates.nonzero().tolist():
        inside, outside = (gates[token, expert], 1) if scales_input else (1, gates[token, expert])
        ups = 1 if up is None else up[expert] @ x[token] * inside
        inner = activate(gate[expert] @ x[token] * inside, ups, expert, activation)
        result[token] += outside * down[expert] @ inner
    return result


def compiled(kernels, function, *operands):
    """The function as a step, which takes tensors and gives a list of float32 ones."""
    step = StepCompiler(kernels).compile(function, operands)

    def run(*tensors):
        named = (zip(operand.shape, each.shape, strict=True) for operand, each in zip(operands, tensors, strict=True))
        sizes = {name: size for pairs in named for name, size in pairs if isinstance(name, str)}
        return [
            torch.from_numpy(result) for result in step(sizes, [tensor.data_ptr() for tensor in tensors], nullcontext())
        ]

    return run


def both_ways_by_definition(qkv, heads, size, window, bias):
    """One row of an encoder."""
    queries, others = qkv.double().view(len(qkv), -1, size).split([heads, qkv.shape[1] // size - heads], 1)
    keys, values = (half.repeat_interleave(heads // half.shape[1], 1) for half in others.chunk(2, 1))
    behind = torch.arange(len(qkv))[:, None] - torch.arange(len(qkv))
    scores = torch.einsum("qhd,khd->hqk", queries, keys) * 0.3
    if bias is not None:
        scores += bias[:, (behind + bias.shape[1] // 2).clamp(0, bias.shape[1] - 1)]
    scores[:, behind.abs() >= (window or len(qkv))] = -torch.inf
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).flatten(1).float()
