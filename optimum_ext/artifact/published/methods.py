"""Choosing the reader for a checkpoint."""

from collections.abc import Mapping
from typing import Any

from .awq import Awq
from .compressed import CompressedTensors
from .declaration import Declaration
from .fp8 import Fp8
from .gptq import Gptq
from .section import Section

_METHODS = ("gptq", "awq", "compressed-tensors", "fp8", "fbgemm_fp8")


def read_declaration(config: Mapping[str, Any], label: str) -> Declaration | None:
    """From config.json's values. None if the checkpoint isn't quantized."""
    key = next((key for key in ("quantization_config", "compression_config") if config.get(key)), None)
    if key is None:
        return None
    section = Section(config[key], key, label)
    if "quant_method" not in section.values:
        for flag in ("load_in_4bit", "load_in_8bit"):
            section.refuse(flag, "bitsandbytes' formats aren't read.")
        section.refuse("quantization_config", "This early form of compressed-tensors isn't read.")
        if key != "compression_config":
            raise section.unsupported("quant_method", f"Supported: {', '.join(_METHODS)}.")
    method = section.choice("quant_method", _METHODS, "compressed-tensors")
    has_conv1d = config.get("model_type") == "gpt2"
    if method == "gptq":
        return Gptq(section, has_conv1d)
    if has_conv1d:  # the others would have grouped its outputs
        raise section.unsupported("quant_method", "GPT-2's Conv1D layers are read from gptq alone.")
    if method == "awq":
        return Awq(section)
    return CompressedTensors(section) if method == "compressed-tensors" else Fp8(section, method)
