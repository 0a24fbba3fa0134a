"""Choosing the reader for a checkpoint."""

from collections.abc import Mapping
from typing import Any

from .awq import Awq
from .bitsandbytes import BitsAndBytes
from .compressed import CompressedTensors
from .declaration import Declaration
from .fp8 import Fp8
from .gptq import Gptq
from .section import Section

_METHODS = ("gptq", "awq", "compressed-tensors", "fp8", "fbgemm_fp8", "bitsandbytes")


def read_declaration(config: Mapping[str, Any], label: str) -> Declaration | None:
    """From config.json's values. None if the checkpoint isn't quantized."""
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
    if method == "awq":
        return Awq(section)
    if method == "compressed-tensors":
        return CompressedTensors(section)
    return Fp8(section, method, has_transposed_stacks=model_type == "llama4_text")
