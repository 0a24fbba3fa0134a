"""What a quantized model is held to: transformers on the very weights that it has, and the noise of int8 arithmetic.

A check against the unquantized weights would have to allow all that quantizing changes, which would hide most faults.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import DynamicCache

from ..artifact.learned import is_learned
from ..backends.registry import BACKENDS, choose_backend
from ..checkpoint.tensors import Tensors
from ..errors import ValidationError
from ..modeling.layers.positions import Rope
from ..modeling.layout import Origin
from ..modeling.weights import StoredTensor
from ..plan.plan import Plan
from ..plan.tensors import CheckedTensors
from ..quantization.gptq import MOST_ROW_ERROR
from ..quantization.matrix import Quantized, dequantize

_ACTIVATION_BLOCK = 64  # the most that a kernel quantizes with one scale
_ROWS_AT_ONCE = 1024
_MOST_LEARNED = 2 * MOST_ROW_ERROR  # in half steps, the most of plain rounding. Another row's codes are at 7 or more
_MOST_STATIC, _LEAST_CLIPPING = 3, 0.2  # static scales fail beyond so many times the usual noise, and beyond this


def activation_format(plan: Plan, on_any_host: bool) -> str | None:
    """What the plan's back end quantizes activations to, if anything, or with `on_any_host` what one on a CPU does."""
    config, kinds = plan.config, {part.scheme.kind for part in plan.decoder.stored() if part.scheme}
    backends = [choose_backend(config.target, config.enforce_eager, plan.source.stores)[0]]
    if on_any_host:
        backends += [backend for backend in BACKENDS if backend.uses_host_memory]
    return next(filter(None, (backend.activation_format(config, kinds) for backend in backends)), None)


class AsQuantized:
    """A checkpoint's tensors with a model's quantized values put in, each checked against the one that it replaces."""

    def __init__(self, files: Tensors, checked: CheckedTensors, model: Plan) -> None:
        self.label, self.error = files.label, files.error
        self.headers = {name: header for name, header in files.headers.items() if name not in checked.passed_over}
        self._files, self._quantized, self._model = files, CheckedTensors(model), model.source.label
        self._is_calibrated = model.source.calibration_tokens > 0
        quantized = {part.name: part for part in model.decoder.stored() if part.scheme}
        self._inside: dict[str, list[tuple[StoredTensor, Origin]]] = {}
        for part, origin in checked.origins.items():
            for name in origin.names if part.name in quantized else ():
                self._inside.setdefault(name, []).append((quantized[part.name], origin))

    def read(self, name: str) -> Tensor:
        if name not in self._inside:
            return self._files.read(name)
        whole = self._files.read(name).to(torch.float32, copy=True)
        for part, origin in self._inside[name]:
            matrix: Any = self._quantized.read(part)
            declared = origin.extract(whole)  # a copy, if its rows alternate with another tensor's
            for index, rows in enumerate(declared.split(_ROWS_AT_ONCE)):
                codes = matrix[index * _ROWS_AT_ONCE : (index + 1) * _ROWS_AT_ONCE]
                errors, bounds = ((values := dequantize(codes)) - rows).abs_(), _most_error(codes, rows)
                if self._is_calibrated and is_learned(part.scheme):  # each weight makes up for others of its row
                    errors, bounds = errors.norm(dim=1), _MOST_LEARNED * bounds.norm(dim=1)
                if not errors.le_(bounds).all():
                    raise ValidationError(
                        f"The quantized {part.name} of {self._model} is further from the checkpoint's {name} than "
                        f"rounding to {matrix.scheme} explains. Check that it was exported from {self.label}."
                    )
                rows.copy_(values)
            if declared.untyped_storage().data_ptr() != whole.untyped_storage().data_ptr():
                origin.insert(whole, declared)
        return whole


def _most_error(matrix: Quantized[Tensor], exact: Tensor) -> Tensor:
    """The most that quantizing may change each value: half a step, and the error of having been bfloat16 before."""
    assert matrix.scales is not None
    steps = matrix.scales.float().abs().repeat_interleave(matrix.scheme.group, 1)[:, : matrix.depth]
    share, of_a_scale = {"fp8": (0.07, 2**-9), "mxfp4": (0.21, 0.51)}.get(matrix.scheme.kind, (2**-7, 0.51))
    return steps.mul_(of_a_scale).add_(exact.abs(), alpha=share).add_(2**-24)


def quantize_input(kind: str, module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A forward pre-hook that gives a module's input the precision of `kind`, which is "int8" or "fp8"."""
    if not inputs or not inputs[0].is_floating_point():
        return None
    x, *others = inputs
    if kind == "fp8":
        steps = x.abs().amax(-1, keepdim=True).clamp(min=1e-20) / torch.finfo(torch.float8_e4m3fn).max
        return (x / steps).to(torch.float8_e4m3fn).to(x.dtype) * steps, *others
    blocks = functional.pad(x, (0, -x.shape[-1] % _ACTIVATION_BLOCK)).unflatten(-1, (-1, _ACTIVATION_BLOCK))
    return _to_int8(blocks).flatten(-2)[..., : x.shape[-1]].contiguous(), *others


def quantizing_cache(plan: Plan, config: Any, with_static_scales: bool = True) -> Any:
    """With int8 KV, a cache for a transformers model of this config, which returns KV as the pool would."""
    if plan.config.kv_cache_dtype is None:
        return None
    tensors = CheckedTensors(plan) if with_static_scales and plan.decoder.calibrated else None

    class QuantizingCache(DynamicCache):
        def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:  # type: ignore[override]
            attention = plan.decoder.attentions[layer]
            is_latent = keys.shape[-1] + values.shape[-1] == attention.head_size  # the latent, and the rotated key
            cached = [torch.cat((values, keys), -1)] if is_latent else [keys, values]
            scales: list[Any] = [None] * len(cached)
            if tensors:
                parts = attention.declare_kv_scales(layer).parts
                scales = [tensors.read(part).view(-1, 1, attention.head_size) for part in parts]  # type: ignore[union-attr]
                if isinstance(rope := attention.positions, Rope) and rope.interleaved and not is_latent:
                    paired = torch.stack(scales[0][..., : rope.size].chunk(2, -1), -1).flatten(-2)  # we have halves
                    scales[0] = torch.cat((paired, scales[0][..., rope.size :]), -1)
            rounded = list(map(_to_int8, cached, scales))
            return rounded[0].split([values.shape[-1], keys.shape[-1]], -1)[::-1] if is_latent else tuple(rounded)

    return QuantizingCache(config=config) if plan.states else QuantizingCache()


def check_static_scales(plan: Plan, noise: Tensor, noise_without: Tensor) -> None:
    """Refuse static KV scales that clip, which would otherwise widen the very tolerance that should catch them."""
    if (error := noise.median().item()) > max(_LEAST_CLIPPING, _MOST_STATIC * (usual := noise_without.median().item())):
        raise ValidationError(
            f"The scales of kv_scale_dir={plan.config.kv_scale_dir!r} give the logits a relative error of {error:.2g}, "
            f"where scales that are computed as it goes give {usual:.2g}. Run calibrate on this model with more "
            "text, or use kv_scale_dir=None."
        )


def _to_int8(x: Tensor, scales: Tensor | None = None) -> Tensor:
    scales = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127 if scales is None else scales
    return (x / scales).round().clamp(-127, 127) * scales
