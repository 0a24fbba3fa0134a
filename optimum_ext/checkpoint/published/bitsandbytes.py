"""bitsandbytes, as transformers saves it: LLM.int8, NF4 and FP4."""

import json
import math
import re
from typing import Any

import torch
from torch import Tensor

from ...quantization.matrix import Quantized
from .config import Grid, QuantizationConfig, Section, is_among, is_conv1d, is_projection
from .module import SCALE_DTYPES, AnyModule, FloatModule, Parts, QuantizedModule, as_bytes

_MARKER = re.compile(r"(.+)\.(SCB|weight\.(absmax|quant_map|quant_state\.\w+))")
_STATES = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
_STORAGE_DTYPES = ("U8", "I8", "F16", "BF16", "F32")  # bnb_4bit_quant_storage only relabels the bytes
_INT8 = Grid("int8", None)


class BitsAndBytes(QuantizationConfig):
    """8-bit codes are signed, with each row's largest size in SCB. 4-bit codes index a table of uneven values."""

    def __init__(self, section: Section, has_conv1d: bool) -> None:
        self._is_int8, self._has_conv1d = section.flag("load_in_8bit"), has_conv1d
        self._skipped = section.names("llm_int8_skip_modules")

    def module_of(self, name: str) -> str | None:
        return found[1] if (found := _MARKER.fullmatch(name)) else None

    def open(self, parts: Parts) -> AnyModule:
        transposed = self._has_conv1d and is_conv1d(parts.module)
        return _open_int8(parts, transposed) if self._is_int8 else _open_4bit(parts, transposed)

    def _expected_grid(self, module: str) -> Grid | None:
        return _INT8 if self._is_int8 and is_projection(module) and not is_among(module, self._skipped) else None


def _open_int8(parts: Parts, transposed: bool) -> QuantizedModule:
    columns, depth = parts.matrix("weight", "I8")
    parts.expect("SCB", SCALE_DTYPES, (columns,))
    if "weight_format" in parts:
        parts.expect("weight_format", ["U8"], ())
        if parts.read_exemplar("weight_format", "weight").item() != 0:
            raise parts.unsupported("weight_format", "names a GPU's tiled layout, and only rows are supported")
    scheme = _INT8.scheme(depth)

    def read() -> Quantized[Tensor]:
        codes = parts.read("weight").view(torch.uint8) + scheme.middle
        return Quantized(scheme, depth, codes, parts.read_scales("SCB")[:, None] * (1 / 127))

    return QuantizedModule(scheme, columns, depth, read, transposed)


def _open_4bit(parts: Parts, transposed: bool) -> FloatModule:
    """Blocks run through the flattened matrix. Under double quantization their scales are codes in blocks too."""
    state_part = next((part for part in _STATES if part in parts), _STATES[0])
    parts.shape("weight", _STORAGE_DTYPES)
    parts.shape(state_part, ["U8"])
    parts.expect("weight.quant_map", SCALE_DTYPES, (16,))
    is_nested = "weight.nested_absmax" in parts
    parts.shape("weight.absmax", ["U8"] if is_nested else SCALE_DTYPES)
    if is_nested:
        parts.shape("weight.nested_absmax", SCALE_DTYPES)
        parts.expect("weight.nested_quant_map", SCALE_DTYPES, (256,))
    columns, depth = _parse_state(parts, state_part, parts.read_exemplar(state_part, "weight"), is_nested)["shape"]

    def read() -> Tensor:
        state = _parse_state(parts, state_part, parts.read(state_part), is_nested)
        packed = as_bytes(parts.read("weight")).flatten()
        if state["shape"] != [columns, depth] or len(packed) != -(-columns * depth // 2):
            raise parts.error(
                "weight",
                f"has {len(packed):,} bytes and the stated shape {state['shape']}, "
                f"but must hold the 4-bit codes of {[columns, depth]}",
            )
        if is_nested:
            scales = parts.read_scales("weight.nested_quant_map")[parts.read("weight.absmax").int()]
            nested = parts.read_scales("weight.nested_absmax")
            scales = _scale_blocks(parts, scales, nested, state["nested_blocksize"]) + state["nested_offset"]
        else:
            scales = parts.read_scales("weight.absmax")
        codes = torch.stack((packed >> 4, packed & 15), -1).flatten()[: columns * depth]
        values = parts.read_scales("weight.quant_map")[codes.int()]
        return _scale_blocks(parts, values, scales, state["blocksize"]).view(columns, depth)

    return FloatModule("bitsandbytes' 4-bit format", columns, depth, read, transposed)


def _parse_state(parts: Parts, part: str, text: Tensor, is_nested: bool) -> dict[str, Any]:
    """Read the JSON that a tensor of bytes holds."""
    try:
        state = json.loads(text.numpy().tobytes())
        columns, depth = state["shape"]
        sizes = [columns, depth, state["blocksize"], state["nested_blocksize"] if is_nested else 1]
        offset = state["nested_offset"] if is_nested else 0
        if all(type(size) is int and size > 0 for size in sizes) and math.isfinite(offset):
            return state
    except (KeyError, TypeError, ValueError):
        pass
    raise parts.error(part, "isn't the JSON of a matrix's shape and block size")


def _scale_blocks(parts: Parts, values: Tensor, scales: Tensor, size: int) -> Tensor:
    """Multiply each `size` consecutive values by their scale, in place."""
    whole, blocks = len(values) // size, -(-len(values) // size)
    if scales.shape != (blocks,):
        raise parts.error("weight.absmax", f"has {scales.numel():,} scales for {blocks:,} blocks")
    values[: whole * size].view(whole, size).mul_(scales[:whole, None])
    values[whole * size :].mul_(scales[-1])
    return values
