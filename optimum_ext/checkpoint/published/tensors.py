"""A quantized checkpoint's files, seen as the float checkpoint that they stand for."""

import re

from torch import Tensor

from ...quantization.matrix import Quantized
from ..tensors import Header, Tensors
from .declaration import Declaration
from .module import STACK, FloatModule, Module, Parts, dtype_of, name_of
from .packing import to_floats

# Activations and the KV cache aren't rounded as the checkpoint's writer planned, so their scales have no use.
_RUN_TIME_SCALES = re.compile(
    r"[._](input|output|activation)(_global)?_scale(_ub)?$|\.(input|output|q|k|v|kv|prob)_(scale|zero_point)$"
)


class PublishedTensors:
    """Each quantized module has just a `weight`, in float32. Every other tensor is as the files have it."""

    def __init__(self, files: Tensors, declaration: Declaration) -> None:
        self.label, self.error = files.label, files.error
        self._files, self._declaration = files, declaration
        self._modules: dict[str, Module | FloatModule] = {}
        self._last_stack: dict[str, Quantized[Tensor]] = {}  # a stack is asked for once for each of its experts
        self.headers = {name: header for name, header in files.headers.items() if not _RUN_TIME_SCALES.search(name)}
        samples: dict[object, Tensor] = {}
        for prefix in self._quantized_modules():
            parts, name = Parts(files, prefix, samples), name_of(prefix, "weight")
            self._modules[name] = module = declaration.open(parts)
            for claimed in parts.claimed:
                del self.headers[claimed]
            if name in self.headers:
                raise parts.error("weight", "is there beside the module's packed codes, so one of them is stale")
            shape = (module.depth, module.columns) if module.transposed else (module.columns, module.depth)
            self.headers[name] = Header((*module.stack, *shape), "F32")
        modules = self._modules.items()
        self.schemes = {name: module.scheme for name, module in modules if isinstance(module, Module)}
        # The quantized matrices that have no scheme, each with the reason.
        self.dequantized = {name: module.reason for name, module in modules if isinstance(module, FloatModule)}

    def read(self, name: str) -> Tensor:
        if (module := self._modules.get(name)) is None:
            return self._files.read(name)
        values = module.read() if isinstance(module, FloatModule) else to_floats(self.read_quantized(name))
        return (values.T if module.transposed else values).contiguous()

    def read_quantized(self, name: str) -> Quantized[Tensor]:
        """[outputs, inputs], also where the float matrix has its inputs first."""
        module = self._modules[name]
        assert isinstance(module, Module)
        if name in self._last_stack:
            return self._last_stack[name]
        matrix = module.read().map(Tensor.contiguous)
        self._last_stack = {name: matrix} if module.stack else {}
        return matrix

    def _quantized_modules(self) -> list[str]:
        modules: dict[str, None] = {}
        for name in self.headers:
            is_weight = name.endswith(".weight") or STACK.fullmatch(name)
            if is_weight and dtype_of(self._files, name).startswith(("I8", "F8_")):
                modules[name.removesuffix(".weight")] = None
            elif module := self._declaration.module_of(name):
                modules[module] = None
        return list(modules)
