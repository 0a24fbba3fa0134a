"""The tiled product that quantized layers and experts share: rows times a matrix that is dequantized as it is read."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ....ops.quantized import unflatten
from ....quantization.matrix import Matrix, Quantized
from . import kernel


class Tiles(NamedTuple):
    rows: int  # 1 is multiplied without the tensor cores
    columns: int
    depth: int
    warps: int


def tiles_for(rows: int, dtype: torch.dtype) -> Tiles:
    """Choose tiles. Few rows are bound by memory, so they take narrow tiles, enough to fill every multiprocessor."""
    if rows <= 1:
        return Tiles(1, 8, 512, 4)
    if dtype == torch.float32:
        return Tiles(32, 32, 32, 4)
    return Tiles(16, 32, 128, 4) if rows <= 16 else Tiles(64, 32, 128, 4) if rows <= 128 else Tiles(128, 64, 64, 8)


class Routing(NamedTuple):
    """Assignment a is choice a % top_k of token a // top_k. Without `members`, each assignment is one tile."""

    chosen: Tensor  # [tokens, top_k] the expert
    gains: Tensor  # [tokens, top_k] 0 if the token has no such choice
    members: Tensor | None  # [experts, tokens] each expert's assignments
    counts: Tensor | None  # [experts] how many assignments each has


@triton.jit
def _load_weights(
    codes, scales, zeros, lines, first,
    DEPTH: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """Load and dequantize a tile, [N, K], which is finite past the depth. Each RUN of weights is in one group."""
    if KIND == "int4" or KIND == "mxfp4":
        at = first // 2 + tl.arange(0, K // 2)
        pairs = tl.load(codes + lines[:, None] * ((DEPTH + 1) // 2) + at[None, :], (at < (DEPTH + 1) // 2)[None, :], 0)
        values = tl.interleave(pairs & 15, pairs >> 4)
    else:
        at = first + tl.arange(0, K)
        values = tl.load(codes + lines[:, None] * DEPTH + at[None, :], (at < DEPTH)[None, :], 0)
    if KIND != "plain":
        GROUPS: tl.constexpr = (DEPTH + GROUP - 1) // GROUP
        groups = (
            lines[:, None] * GROUPS + tl.minimum((first + tl.arange(0, K // RUN) * RUN) // GROUP, GROUPS - 1)[None, :]
        )
        scale = tl.load(scales + groups).to(tl.float32)[:, :, None]
        values = tl.reshape(values, (N, K // RUN, RUN)).to(tl.int32)
        if KIND == "fp8":  # as the bits of a float16, which is 256 times too small
            halves = ((values & 0x7F) << 7 | (values & 0x80) << 8).to(tl.int16).to(tl.float16, bitcast=True)
            values = halves.to(tl.float32) * (256 * scale)
        elif KIND == "mxfp4":
            size = values & 7
            size += tl.maximum(size - 4, 0) + 2 * tl.maximum(size - 6, 0)
            values = tl.where(values < 8, size, -size).to(tl.float32) * scale
        else:  # as the low bits of 2^23, which is quicker than converting
            zero = 2.0**23 + (8 if KIND == "int4" else 128)
            if zeros is not None:
                zero = 2.0**23 + tl.load(zeros + groups).to(tl.float32)[:, :, None]
            values = ((values | 0x4B000000).to(tl.float32, bitcast=True) - zero) * scale
        values = tl.reshape(values, (N, K))
    return values


@triton.jit
def _add(sums, x, weights, M: tl.constexpr):
    if M == 1:
        sums += weights.to(tl.float32) * x.to(tl.float32)
    else:
        sums = tl.dot(x, tl.trans(weights.to(x.dtype)), sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["rows", "columns", "passes"])
def _multiply(
    x, out, codes, scales, zeros, up_codes, up_scales, up_zeros, chosen, gains, members, counts, rows, columns, passes,
    DEPTH: tl.constexpr, KIND: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    SHARING: tl.constexpr, IS_WEIGHED: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    turn, unit = tl.program_id(0) % passes, tl.program_id(1)
    column = tl.program_id(0) // passes * N + tl.arange(0, N)
    if members is not None:
        expert, count = unit, tl.load(counts + unit)
    elif chosen is not None:
        expert, count = tl.load(chosen + unit), (tl.load(gains + unit) != 0).to(tl.int32)
    else:
        expert, count = unit, rows
    lines = expert.to(tl.int64) * columns + tl.minimum(column, columns - 1)

    for first_row in range(turn * M, count, passes * M):
        row = first_row + tl.arange(0, M)
        is_valid = row < count
        if members is not None:
            row = tl.load(members + unit * rows + row, is_valid, 0)
        elif chosen is not None:
            row += unit
        source = x + (row // SHARING).to(tl.int64)[:, None] * DEPTH
        sums = tl.zeros((N, K) if M == 1 else (M, N), tl.float32)
        up_sums = sums
        for first in range(0, DEPTH, K):
            at = (first + tl.arange(0, K))[None, :]
            x_tile = tl.load(source + at, is_valid[:, None] & (at < DEPTH), 0.0)
            sums = _add(
                sums, x_tile, _load_weights(codes, scales, zeros, lines, first, DEPTH, KIND, GROUP, RUN, N, K), M
            )
            if up_codes is not None:
                up = _load_weights(up_codes, up_scales, up_zeros, lines, first, DEPTH, KIND, GROUP, RUN, N, K)
                up_sums = _add(up_sums, x_tile, up, M)
        result, other = (tl.sum(sums, 1)[None, :], tl.sum(up_sums, 1)[None, :]) if M == 1 else (sums, up_sums)
        if IS_WEIGHED:
            gain = tl.load(gains + row, is_valid, 0.0)[:, None]
            result, other = result * gain, other * gain
        if up_codes is not None:
            result = result * tl.sigmoid(result) * other
        to = out + row.to(tl.int64)[:, None] * columns + column[None, :]
        tl.store(to, result.to(out.dtype.element_ty), is_valid[:, None] & (column < columns)[None, :])


def multiply(
    tiles: Tiles,
    x: Tensor,
    out: Tensor,
    weight: Matrix,
    up: Matrix | None = None,
    routing: Routing | None = None,
    is_weighed: bool = False,
) -> Tensor:
    """Fill `out` with x times the weight, or with silu of that, times x times `up`.

    With routing the weights are stacks, and `out` has a row for each assignment, as x may have. `is_weighed` scales
    each product by its assignment's gain.
    """
    depth, columns = x.shape[1], out.shape[1]
    rows, units, passes = len(x), 1, triton.cdiv(len(x), tiles.rows)
    if routing and routing.members is not None:
        units, rows = routing.members.shape
        passes = triton.cdiv(len(out), units * tiles.rows)
    elif routing:
        units, passes = len(out), 1
    step = min(tiles.depth, max(32, triton.next_power_of_2(depth)))
    kind, group = (weight.scheme.kind, weight.scheme.group) if isinstance(weight, Quantized) else ("plain", depth)
    kernel.launch(
        _multiply, (passes * triton.cdiv(columns, tiles.columns), units),
        x, out, *_parts(weight), *_parts(up), *(routing or [None] * 4), rows, columns, passes,
        DEPTH=depth, KIND=kind, GROUP=group, RUN=step if group >= depth else math.gcd(group, step),
        SHARING=len(out) // len(x), IS_WEIGHED=is_weighed, M=tiles.rows, N=tiles.columns, K=step,
        num_warps=tiles.warps, num_stages=3,
    )  # fmt: skip
    return out


def matrix_at(flat: tuple[Any, ...], index: int, depth: int) -> Quantized[Tensor]:
    """The quantized matrix at `index` among an op's arguments, which give each matrix as four."""
    codes, scales, zeros, form = flat[4 * index : 4 * index + 4]
    return unflatten(codes, scales, zeros, form, depth)


def _parts(weight: Matrix | None) -> tuple[Any, ...]:
    return (weight.codes, weight.scales, weight.zeros) if isinstance(weight, Quantized) else (weight, None, None)
