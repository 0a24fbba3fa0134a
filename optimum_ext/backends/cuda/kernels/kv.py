"""Writing keys and values to their slots."""

from functools import partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from . import kernel
from .kernel import Kernel, int_tensor, random_tensor


@triton.jit
def power_of_two(exponent):
    return ((exponent.to(tl.int32) + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _store(x, to, SIZE: tl.constexpr, PADDED: tl.constexpr, IS_SCALED: tl.constexpr):
    across = tl.arange(0, PADDED)
    if to.dtype.element_ty == tl.int8:
        is_finite = tl.min((tl.abs(x) <= 3.4028234e38).to(tl.int32)) == 1
        x = tl.where(is_finite, x, 0.0)
        mantissa, exponent = tl.full((), 1.0, tl.float32), tl.full((), 0, tl.int32)
        if not IS_SCALED:
            step = tl.div_rn(tl.max(tl.abs(x)), 127.0)
            exponent = tl.maximum((tl.div_rn(step, 127.0).to(tl.int32, bitcast=True) >> 23) - 126, -64)
            mantissa = tl.clamp(tl.ceil(step * power_of_two(-exponent)), 1.0, 127.0)
        x = tl.clamp(tl.div_rn(x, mantissa * power_of_two(exponent)), -127.0, 127.0)
        rounded = (x + 12582912.0).to(tl.int32, bitcast=True)  # at 1.5 * 2^23 the low bits are the nearest integer
        tl.store(to + across, rounded.to(tl.int8), across < SIZE)
        tl.store(to + SIZE, tl.where(is_finite, mantissa.to(tl.int32), 127).to(tl.int8))
        tl.store(to + SIZE + 1, tl.where(is_finite, exponent, 127).to(tl.int8))
    else:
        tl.store(to + across, x.to(to.dtype.element_ty), across < SIZE)


@triton.jit
def _write(
    cache, vectors, slots,
    HEADS: tl.constexpr, PAGE: tl.constexpr, SIZE: tl.constexpr, STORED: tl.constexpr, PADDED: tl.constexpr,
    IS_SCALED: tl.constexpr,
):  # fmt: skip
    token, head, across = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PADDED)
    slot = tl.load(slots + token).to(tl.int64)
    to = cache + ((slot // PAGE * HEADS + head) * PAGE + slot % PAGE) * STORED
    vector = tl.load(vectors + (token * HEADS + head) * SIZE + across, across < SIZE, 0.0)
    _store(vector, to, SIZE, PADDED, IS_SCALED)


def _run(is_scaled: bool, _: None, cache: Tensor, vectors: Tensor, slots: Tensor) -> None:
    tokens, heads, size = vectors.shape
    sizes = {"HEADS": heads, "PAGE": cache.shape[2], "SIZE": size, "STORED": cache.shape[3]}
    padded = triton.next_power_of_2(size)
    kernel.launch(
        _write, (tokens, heads), cache, vectors, slots, **sizes, PADDED=padded, IS_SCALED=is_scaled, num_warps=1
    )


def _trial(cache: Tensor, vectors: Tensor, *_: Any) -> tuple[Tensor, ...]:
    page = cache.shape[2]
    slots = int_tensor(cache, [4 * page - 1, page, 2 * page])
    return cache.new_zeros((4, *cache.shape[1:])), 40 * random_tensor(vectors, 3, *vectors.shape[1:]), slots


WRITE, WRITE_SCALED = (Kernel(lambda *_: None, partial(_run, is_scaled), _trial) for is_scaled in (False, True))
