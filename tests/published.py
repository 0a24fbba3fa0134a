"""Tiny checkpoints in the published quantized formats, packed by plain loops from each format's definition."""

import itertools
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
    "fbgemm": {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["lm_head"]},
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
    method = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed}.get(config["quant_method"], _fp8)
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
    """Along the rows, the first code in the lowest bits."""
    count = 32 // bits
    words = torch.zeros(len(codes), -(-codes.shape[1] // count), dtype=torch.int64)
    for index in range(codes.shape[1]):
        word, place = divmod(index, count)
        words[:, word] += codes[:, word * count + order[place] if order else index].long() << (bits * place)
    return torch.where(words >= 2**31, words - 2**32, words).int()


def _gptq(weight, config):
    bits, depth = config["bits"], weight.shape[1]
    group = depth if config["group_size"] == -1 else config["group_size"]
    codes, scales, zeros, values = _round(weight, bits, 1, group, config["sym"])
    return {
        "qweight": _words(codes, bits).T,
        "qzeros": _words(zeros.T - (0 if config.get("checkpoint_format") == "gptq_v2" else 1), bits),
        "scales": scales.T.half(),
        "g_idx": torch.arange(depth, dtype=torch.int32) // group,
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
    codes, scales, zeros, values = _round(weight, bits, *cell, symmetric)
    parts = {"weight_scale": scales.view(1) if is_whole else scales}
    if config["format"] == "pack-quantized":
        parts |= {"weight_packed": _words(codes, bits), "weight_shape": torch.tensor(weight.shape)}
        return parts | ({} if symmetric else {"weight_zero_point": _words(zeros.T, bits).T}), values
    parts["input_scale"] = torch.ones(1)
    if bits is None:
        return parts | {"weight": codes.to(torch.float8_e4m3fn)}, values
    parts["weight"] = (codes - 2 ** (bits - 1)).to(torch.int8)
    return parts | ({} if symmetric else {"weight_zero_point": (zeros - 2 ** (bits - 1)).to(torch.int8)}), values


def _fp8(weight, config):
    block, by_row = config.get("weight_block_size"), config["quant_method"] == "fbgemm_fp8"
    codes, scales, _, values = _round(weight, None, *(block or (1 if by_row else len(weight), weight.shape[1])), True)
    parts = {"weight": codes.to(torch.float8_e4m3fn)}
    if block or by_row:
        return parts | {"weight_scale_inv" if block else "weight_scale": scales}, values
    return parts | {"weight_scale": scales.view(()), "input_scale": torch.tensor(0.1)}, values
