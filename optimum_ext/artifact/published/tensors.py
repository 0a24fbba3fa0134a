"""A quantized checkpoint's files, seen as the float checkpoint that they stand for."""

import re
from functools import cached_property

import torch
from torch import Tensor

from ...quantization.matrix import Quantized, codes_of
from ..tensors import Header, Tensors
from .declaration import Declaration
from .module import Module, Parts, dtype_of

# Activations and the KV cache aren't rounded as the checkpoint's writer planned, so their scales have no use.
_RUN_TIME_SCALES = re.compile(
    r"[._](input|output|activation)_scale(_ub)?$|\.(input|output|q|k|v|kv|prob)_(scale|zero_point)$"
)
_STACK_SCALES = re.compile(r"\.experts\.\w+_proj_scale(_inv)?$")


class PublishedTensors:
    """Each quantized module has just a `weight`, in float32. Every other tensor is as the files have it."""

    def __init__(self, files: Tensors, declaration: Declaration) -> None:
        self.label, self.error = files.label, files.error
        self._files, self._declaration = files, declaration
        self._modules: dict[str, Module] = {}
        self.headers = {name: header for name, header in files.headers.items() if not _RUN_TIME_SCALES.search(name)}
        samples: dict[object, Tensor] = {}
        for prefix in self._quantized_modules():
            parts, name = Parts(files, prefix, samples), f"{prefix}.weight"
            self._modules[name] = module = declaration.open(parts)
            for claimed in parts.claimed:
                del self.headers[claimed]
            if name in self.headers:
                raise parts.error("weight", "is there beside the module's packed codes, so one of them is stale")
            shape = (module.depth, module.columns) if module.transposed else (module.columns, module.depth)
            self.headers[name] = Header(shape, "F32")
        self.schemes = {name: module.scheme for name, module in self._modules.items()}

    @cached_property
    def droppable(self) -> set[str]:
        """Biases of zeros, which the format's writer may have added to layers that have none."""
        biases = (name.removesuffix("weight") + "bias" for name in self._modules if self._declaration.adds_biases)
        return {name for name in biases if name in self.headers and not self._files.read(name).any()}

    def read(self, name: str) -> Tensor:
        if name not in self._modules:
            return self._files.read(name)
        values = _dequantize(self.read_quantized(name))
        return values.T.contiguous() if self._modules[name].transposed else values

    def read_quantized(self, name: str) -> Quantized[Tensor]:
        """[outputs, inputs], also where the float matrix has its inputs first."""
        return self._modules[name].read().map(Tensor.contiguous)

    def _quantized_modules(self) -> list[str]:
        modules: dict[str, None] = {}
        for name in self.headers:
            module, _, part = name.rpartition(".")
            if _STACK_SCALES.search(name):
                raise Parts(self._files, module, {}).unsupported(
                    part, "is of a quantized stack of experts, and only experts stored apart are supported"
                )
            is_narrow = part == "weight" and dtype_of(self._files, name).startswith(("I8", "F8_"))
            if is_narrow or part in self._declaration.marks:
                modules[module] = None
        return list(modules)


def _dequantize(matrix: Quantized[Tensor]) -> Tensor:
    """In place, so that the result is the only float copy."""
    scheme, scales = matrix.scheme, matrix.scales
    assert scales is not None
    values = (matrix.codes.view(torch.float8_e4m3fn) if scheme.kind == "fp8" else codes_of(matrix)).float()
    whole = matrix.depth // scheme.group
    body, rest = values[:, : whole * scheme.group], values[:, whole * scheme.group :]
    for view, groups in (body.unflatten(1, (whole, -1)), slice(whole)), (rest[:, None], slice(-1, None)):
        view -= scheme.middle if matrix.zeros is None else matrix.zeros[:, groups, None].float()
        view *= scales[:, groups, None]
    return values
