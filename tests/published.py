"""Tiny checkpoints in the published quantized formats, packed by plain loops from each format's definition."""

import itertools
import json
import re
import shutil

import torch
from transformers import AutoModelForCausalLM

from tests.checkpoints import edit_json, edit_tensors


def compressed(layout, ignore=("lm_head",), targets=("Linear",), **weights):
    group = {"targets": list(targets), "weights": weights}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"a": group}, "ignore": [*ignore]}


FORMATS = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False},
    "gptq-int8": {"quant_method": "gptq", "bits": 8, "group_size": -1, "sym": False, "checkpoint_format": "gptq_v2"},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 8, "zero_point": True, "version": "GEMM"},
    "packed": compressed("pack-quantized", num_bits=4, strategy="group", group_size=16, symmetric=False),
    "int8": compressed("int-quantized", num_bits=8, strategy="channel"),
    "float": compressed("float-quantized", num_bits=8, type="float", strategy="tensor"),
    "fp8-blocks": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 32]},
    "fp8-tensor": {"quant_method": "fp8", "activation_scheme": "static"},
    "packed-int3": compressed("pack-quantized", num_bits=3, strategy="group", group_size=16, symmetric=False),
    "bnb-int8": {"quant_method": "bitsandbytes", "load_in_8bit": True},
    "fbgemm": {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["lm_head"]},
}
# Those that our codes can't hold.
DEQUANTIZED = {
    "desc_act": FORMATS["gptq"] | {"desc_act": True, "sym": False, "group_size": 16},
    "actorder": compressed("pack-quantized", num_bits=4, strategy="group", group_size=16, actorder="group"),
    "bnb-4bit": {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
}
PROJECTIONS = r".*(_proj|\.w[123]|\.c_attn|\.c_fc|\.Wqkv)$"


def publish(folder, config, modules=PROJECTIONS):
    """Quantize the checkpoint in place. Returns transformers' model with the weights that the codes stand for."""
    twin, meant = shutil.copytree(folder, folder.with_name(f"{folder.name}-dequantized")), {}

    def quantize(tensors):
        for name in sorted(tensors):
            if re.match(modules, module := name.removesuffix(".weight")):
                is_conv1d, weight = ".c_" in name, tensors.pop(name)
                parts, values = pack(weight.T if is_conv1d else weight, config)
                meant[name] = values.T.contiguous() if is_conv1d else values
                for part, tensor in parts.items():
                    tensors.setdefault(f"{module}.{part}", tensor)

    edit_tensors(folder, quantize)
    edit_json(folder / "config.json", quantization_config=config)
    edit_tensors(twin, lambda tensors: tensors.update(meant))
    return AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32).eval().requires_grad_(False)


def pack(weight, config):
    """[outputs, inputs] -> a module's tensors, and the float32 matrix that they stand for."""
    methods = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed, "bitsandbytes": _bitsandbytes}
    method = methods.get(config["quant_method"], _fp8)
    parts, values = method(weight, config)
    return {part: tensor.contiguous() for part, tensor in parts.items()}, values


def _round(weight, bits, height, width, symmetric):
    """Unsigned codes, or fp8's if `bits` is None, with a scale and a zero for each cell, and what they stand for."""
    codes, values = torch.empty_like(weight), torch.empty_like(weight)
    rows, starts = range(0, weight.shape[0], height), range(0, weight.shape[1], width)
    scales, zeros = torch.empty(len(rows), len(starts)), torch.zeros(len(rows), len(starts))
    for (i, row), (j, start) in itertools.product(enumerate(rows), enumerate(starts)):
        cell = slice(row, row + height), slice(start, start + width)
        piece = weight[cell]
        if bits is None:
            scales[i, j] = piece.abs().max() / 440
            codes[cell] = (piece / scales[i, j]).to(torch.float8_e4m3fn).float()
        else:
            top = 2**bits - 1
            scales[i, j] = (2 * piece.abs().max() / top).half()
            zeros[i, j] = (top + 1) / 2 if symmetric else (top / 2 - piece.mean() / scales[i, j]).round().clamp(1, top)
            codes[cell] = ((piece / scales[i, j]).round() + zeros[i, j]).clamp(0, top)
        values[cell] = (codes[cell] - zeros[i, j]) * scales[i, j]
    return codes, scales, zeros, values


def _words(codes, bits, order=None):
    """Along the rows, as one long number with the first code in its lowest bits, cut into words."""
    rows = []
    for row in codes.long().tolist():
        row = [row[start + place] for start in range(0, len(row), 8) for place in order] if order else row
        number = sum(code << (bits * index) for index, code in enumerate(row))
        rows.append([number >> start & 0xFFFFFFFF for start in range(0, bits * len(row), 32)])
    words = torch.tensor(rows)
    return torch.where(words >= 2**31, words - 2**32, words).int()


def _round_in_order(weight, is_shuffled, bits, height, width, symmetric):
    """As `_round`, and each input's group. Act-order shuffles the inputs to group them, and then back."""
    depth, generator = weight.shape[1], torch.Generator().manual_seed(weight.numel())
    order = torch.randperm(depth, generator=generator) if is_shuffled else torch.arange(depth)
    codes, scales, zeros, values = _round(weight[:, order], bits, height, width, symmetric)
    back = order.argsort()
    return codes[:, back], scales, zeros, values[:, back], (back // width).int()


def _gptq(weight, config):
    bits, depth = config["bits"], weight.shape[1]
    group = depth if config["group_size"] == -1 else config["group_size"]
    codes, scales, zeros, values, groups = _round_in_order(
        weight, config.get("desc_act"), bits, 1, group, config["sym"]
    )
    return {
        "qweight": _words(codes, bits).T,
        "qzeros": _words(zeros.T - (0 if config.get("checkpoint_format") == "gptq_v2" else 1), bits),
        "scales": scales.T.half(),
        "g_idx": groups,
        "bias": torch.zeros(len(weight), dtype=torch.float16),
    }, values


def _awq(weight, config):
    codes, scales, zeros, values = _round(weight, 4, 1, config["group_size"], not config["zero_point"])
    order = 0, 2, 4, 6, 1, 3, 5, 7
    return {
        "qweight": _words(codes.T, 4, order),
        "qzeros": _words(zeros.T, 4, order),
        "scales": scales.T.half(),
    }, values


def _compressed(weight, config):
    options, (columns, depth) = config["config_groups"]["a"]["weights"], weight.shape
    bits, symmetric = None if options.get("type") == "float" else options["num_bits"], options.get("symmetric", True)
    is_whole = options["strategy"] == "tensor"
    cell = options.get("block_structure") or (columns if is_whole else 1, options.get("group_size", depth))
    codes, scales, zeros, values, groups = _round_in_order(weight, "actorder" in options, bits, *cell, symmetric)
    parts = {"weight_scale": scales.view(1) if is_whole else scales} | (
        {"weight_g_idx": groups} if "actorder" in options else {}
    )
    if config["format"] == "pack-quantized":
        parts |= {"weight_packed": _words(codes, bits), "weight_shape": torch.tensor(weight.shape)}
        return parts | ({} if symmetric else {"weight_zero_point": _words(zeros.T, bits).T}), values
    parts["input_scale"] = torch.ones(1)
    if bits is None:
        return parts | {"weight": codes.to(torch.float8_e4m3fn)}, values
    parts["weight"] = (codes - 2 ** (bits - 1)).to(torch.int8)
    return parts | ({} if symmetric else {"weight_zero_point": (zeros - 2 ** (bits - 1)).to(torch.int8)}), values


def _bitsandbytes(weight, config):
    if config.get("load_in_8bit"):
        sizes = weight.abs().amax(1)
        codes = (127 * weight / sizes[:, None]).round()
        parts = {"weight": codes.to(torch.int8), "SCB": sizes, "weight_format": torch.tensor(0, dtype=torch.uint8)}
        return parts, codes * (sizes[:, None] * (1 / 127))
    table = torch.tensor([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
    table, blocks = torch.cat((table, -table)), weight.flatten().split(64)
    sizes = [block.abs().max() for block in blocks]
    codes = [(block[:, None] / size - table).abs().argmin(1) for block, size in zip(blocks, sizes, strict=True)]
    values = torch.cat([table[block] * size for block, size in zip(codes, sizes, strict=True)])
    codes = torch.cat(codes).to(torch.uint8)
    state = json.dumps({"quant_type": "fp4", "blocksize": 64, "dtype": "float32", "shape": list(weight.shape)})
    return {
        "weight": (codes[0::2] * 16 + codes[1::2])[:, None],
        "weight.absmax": torch.stack(sizes),
        "weight.quant_map": table,
        "weight.quant_state.bitsandbytes__fp4": torch.tensor(list(state.encode()), dtype=torch.uint8),
    }, values.view(weight.shape)


def _fp8(weight, config):
    block, by_row = config.get("weight_block_size"), config["quant_method"] == "fbgemm_fp8"
    codes, scales, _, values = _round(weight, None, *(block or (1 if by_row else len(weight), weight.shape[1])), True)
    parts = {"weight": codes.to(torch.float8_e4m3fn)}
    if block or by_row:
        return parts | {"weight_scale_inv" if block else "weight_scale": scales}, values
    return parts | {"weight_scale": scales.view(()), "input_scale": torch.tensor(0.1)}, values
