"""Checkpoints that were published quantized, read into our formats, or into floats where those can't hold them."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...configs.overrides import with_text_config
from ...quantization.matrix import Quantized
from ..tensors import Header, SourceTensors, Tensors
from .awq import Awq
from .bitsandbytes import BitsAndBytes
from .compressed import CompressedTensors
from .config import QuantizationConfig, Section
from .fp8 import Fp8
from .gptq import Gptq
from .module import STACK, AnyModule, FloatModule, Parts, QuantizedModule, name_of, to_floats
from .mxfp4 import Mxfp4

__all__ = ["PublishedTensors", "QuantizationConfig", "read_quantization_config"]

_METHODS = ("gptq", "awq", "compressed-tensors", "fp8", "fbgemm_fp8", "bitsandbytes", "mxfp4")
# Activations and the KV cache aren't quantized as the checkpoint's writer planned, so their scales have no use.
_RUN_TIME_SCALES = re.compile(
    r"[._](input|output|activation)(_global)?_scale(_ub)?$|\.(input|output|q|k|v|kv|prob)_(scale|zero_point)$"
)


class PublishedTensors(SourceTensors):
    """A quantized checkpoint seen as a float one: each quantized module has just a `weight`, in float32."""

    def __init__(self, files: Tensors, config: QuantizationConfig) -> None:
        self.label, self.error = files.label, files.error
        self._files, self._config = files, config
        self._modules: dict[str, AnyModule] = {}
        self._last_stack: dict[str, Quantized[Tensor]] = {}  # a stack is asked for once for each of its experts
        self.headers = {name: header for name, header in files.headers.items() if not _RUN_TIME_SCALES.search(name)}
        exemplars: dict[object, Tensor] = {}
        for prefix in self._quantized_modules():
            parts, name = Parts(files, prefix, exemplars), name_of(prefix, "weight")
            self._modules[name] = module = config.open(parts)
            for claimed in parts.claimed:
                del self.headers[claimed]
            if name in self.headers:
                raise parts.error("weight", "is there beside the module's packed codes, so one of them is stale")
            shape = (module.depth, module.columns) if module.transposed else (module.columns, module.depth)
            self.headers[name] = Header((*module.stack, *shape), "F32")
        modules = self._modules.items()
        self.schemes = {name: module.scheme for name, module in modules if isinstance(module, QuantizedModule)}
        self.dequantized = {name: module.reason for name, module in modules if isinstance(module, FloatModule)}

    def read(self, name: str) -> Tensor:
        if (module := self._modules.get(name)) is None:
            return self._files.read(name)
        values = module.read() if isinstance(module, FloatModule) else to_floats(self.read_quantized(name))
        return (values.mT if module.transposed else values).contiguous()

    def read_quantized(self, name: str) -> Quantized[Tensor]:
        """Read a matrix as [outputs, inputs], even where the float matrix has its inputs first."""
        module = self._modules[name]
        assert isinstance(module, QuantizedModule)
        if name in self._last_stack:
            return self._last_stack[name]
        matrix = module.read().map(Tensor.contiguous)
        self._last_stack = {name: matrix} if module.stack else {}
        return matrix

    def _quantized_modules(self) -> list[str]:
        modules: dict[str, None] = {}
        for name, header in self.headers.items():
            is_weight = name.endswith(".weight") or STACK.fullmatch(name)
            if is_weight and header.dtype.startswith(("I8", "F8_")):
                modules[name.removesuffix(".weight")] = None
            elif module := self._config.module_of(name):
                modules[module] = None
        return list(modules)


def read_quantization_config(config: Mapping[str, Any], label: str) -> QuantizationConfig | None:
    """Choose the format by config.json's values. None if the checkpoint isn't quantized."""
    key = next((key for key in ("quantization_config", "compression_config") if config.get(key)), None)
    if key is None:
        return None
    section = Section(config[key], key, label)
    model_type = config.get("model_type")
    has_conv1d = model_type == "gpt2"
    if "quant_method" not in section.values:
        if section.flag("load_in_4bit") or section.flag("load_in_8bit"):  # from before transformers named the method
            return BitsAndBytes(section, has_conv1d)
        section.refuse("quantization_config", "This early form of compressed-tensors isn't read.")
        if key != "compression_config":
            raise section.unsupported("quant_method", f"Supported: {', '.join(_METHODS)}.")
    method = section.choice("quant_method", _METHODS, "compressed-tensors")
    if method == "gptq":
        return Gptq(section, has_conv1d)
    if method == "bitsandbytes":
        return BitsAndBytes(section, has_conv1d)
    if has_conv1d:  # the others would have grouped its outputs
        raise section.unsupported("quant_method", "GPT-2's Conv1D layers are read from gptq and bitsandbytes alone.")
    if method == "mxfp4":
        return Mxfp4()
    if method == "awq":
        return Awq(section)
    if method == "compressed-tensors":
        return CompressedTensors(section)
    has_transposed_stacks = str(model_type).removesuffix("_text") in ("llama4", "gpt_oss", "qwen3_vl_moe")
    return Fp8(section, with_text_config(config).get("hidden_size"), has_transposed_stacks)
