"""Compile every kernel for a GPU that needn't be here, and print each one's shared memory. Run it with a capability."""

import json
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from optimum_ext import ops
from optimum_ext.backends.cuda.forms import VERIFIED
from tests.backends.kernels import ints
from tests.cuda import cases

POINTERS = {
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.int8: "*i8",
    torch.uint8: "*u8",
}


def calls(is_thorough):
    """At the sizes of real models, in each choice of tiles."""
    half, schemes = torch.bfloat16, cases.SCHEMES
    prompt = cases.attention([(0, 200)], half, heads=(4, 1), size=128, page=32, window=150, softcap=30.0, sinks=True)
    decode = cases.attention([(600, 1)], half, torch.int8, (4, 1), 128, 32, alibi=True)
    yield from ((ops.paged_attention, prompt), (ops.paged_attention, decode))
    keys = torch.zeros(1, 1, 128)
    yield from ((ops.write_kv, (each[1], keys, ints([0]))) for each in (prompt, decode))
    yield cases.linear(schemes["int4"], half, 1, 16, 1024, True)
    yield cases.linear(schemes["int8"], half, 200, 16, 1024, False)
    yield cases.linear(schemes["fp8 in blocks"], half, 8, 16, 1024, False)
    yield cases.experts(None, half, 40, 2, 1, 256, 256)
    yield ops.sample_tokens, VERIFIED[ops.sample_tokens].kernel.trial(torch.zeros(1, 49152), 8)
    if not is_thorough:
        return
    yield ops.lookahead_attention, (*prompt, ints([0] * 200))
    yield ops.bidirectional_attention, cases.both_ways([200], half, size=64, window=65, reach=128)
    yield ops.write_scaled_kv, (decode[1], keys, ints([0]))
    yield ops.partial_attention, (decode[0].float(), *decode[1:-1], ints([0] * 8), 2)
    for dtype in (torch.float32, torch.float16):
        for size in (64, 256):
            yield ops.paged_attention, cases.attention([(0, 200)], dtype, heads=(4, 1), size=size, page=32, chunk=64)
        for rows in (1, 8, 40, 200):
            yield cases.linear(schemes["int4"], dtype, rows, 16, 1024, True)
            yield cases.experts(None, dtype, rows, 2, 2, 256, 256)
            yield cases.experts(schemes["int8"], dtype, rows, 2, 2, 256, 256, 1)


def main(capability, is_thorough):
    def compile_only(kernel, grid, *arguments, num_warps=4, num_stages=3, **constants):
        given = dict(zip(kernel.arg_names, arguments, strict=False))
        constants |= {name: None for name, value in given.items() if value is None}
        signature = {name: "constexpr" if name in constants else type_of(given[name]) for name in kernel.arg_names}
        aligned = {(at,): [["tt.divisibility", 16]] for at, each in enumerate(arguments) if torch.is_tensor(each)}
        options = {"num_warps": num_warps, "num_stages": num_stages}
        source, target = ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", capability, 32)
        compiled = triton.compile(source, target, options)
        print(json.dumps([kernel.__name__, len(compiled.asm["cubin"]), compiled.metadata.shared]))

    with mock.patch("optimum_ext.backends.cuda.kernels.kernel.launch", compile_only):
        for op, arguments in calls(is_thorough):
            kernel = VERIFIED[op].kernel
            kernel.run(kernel.choose(*arguments), *arguments)


def type_of(value):
    return POINTERS[value.dtype] if torch.is_tensor(value) else "fp32" if isinstance(value, float) else "i32"


if __name__ == "__main__":
    main(int(sys.argv[1]), "thorough" in sys.argv)
