"""Linear layers with quantized weights, plain or as silu(gate) * up."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ....ops.quantized import flatten
from ....quantization.matrix import Quantized
from .kernel import Kernel, is_near, random_tensor
from .tile import Tiles, matrix_at, multiply, tiles_for

_THROUGH_TORCH = "torch's fp8 product"
_LEAST_FP8_ROWS = 65  # fewer wait for memory, and would gain nothing from being quantized
_TRIAL_COLUMNS = 80


def _matrices(x: Tensor, flat: tuple[Any, ...]) -> list[Quantized[Tensor]]:
    return [matrix_at(flat, index, x.shape[1]) for index in range(len(flat) // 4)]


def _choose(x: Tensor, *flat: Any) -> Tiles | str:
    (rows, depth), scheme = x.shape, _matrices(x, flat)[0].scheme
    suits_torch = scheme.kind == "fp8" and scheme.group == depth and depth % 16 == flat[-1] % 16 == 0
    if suits_torch and rows >= _LEAST_FP8_ROWS and x.dtype == torch.bfloat16 and _has_fp8(x.device):
        return _THROUGH_TORCH
    return tiles_for(rows, x.dtype)


def _has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def _run(tiles: Tiles | str, x: Tensor, *flat: Any) -> Tensor:
    weight, *up = _matrices(x, flat)
    if isinstance(tiles, Tiles):
        return multiply(tiles, x, x.new_empty((len(x), flat[-1])), weight, *up[:1])  # type: ignore[arg-type]
    fp8 = torch.float8_e4m3fn
    steps = torch.linalg.vector_norm(x, torch.inf, 1, True, dtype=torch.float32).clamp(min=1e-20) / torch.finfo(fp8).max
    quantized = (x / steps).to(fp8)

    def times(matrix: Any) -> Tensor:
        return torch._scaled_mm(
            quantized, matrix.codes.view(fp8).T, steps, matrix.scales.float().view(1, -1), out_dtype=x.dtype
        )

    return functional.silu(times(weight)) * times(up[0]) if up else times(weight)


def _trial(x: Tensor, *flat: Any) -> tuple[Any, ...]:
    columns = min(flat[-1], _TRIAL_COLUMNS)
    return tuple(
        flatten(random_tensor(x, 19, x.shape[1]), *(matrix[:columns] for matrix in _matrices(x, flat)), columns)
    )


def _agrees(actual: Tensor, expected: Tensor, tiles: Tiles | str) -> bool:
    return is_near(actual, expected, share=0.15 if tiles == _THROUGH_TORCH else None)


def _second_choice(tiles: Tiles | str, x: Tensor, *_: Any) -> Tiles | None:
    return tiles_for(len(x), x.dtype) if tiles == _THROUGH_TORCH else None


LINEAR = Kernel(_choose, _run, _trial, _agrees, second_choice=_second_choice)
