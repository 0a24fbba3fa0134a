"""Has each format's own library pack a small matrix and unpack it again, and keeps both beside this file.

    pip install --no-deps --target LIB auto-gptq==0.7.1 autoawq==0.2.7.post3 compressed-tensors==0.21.0 loguru
    pip install --no-deps --target LIB bitsandbytes==0.51.0
    PYTHONPATH=LIB python tests/data/published/make.py LIB GPTQMODEL

GPTQMODEL is the `gptqmodel` folder of GPTQModel 7.3.4's source. The GPTQ and AWQ packages don't import beside current
transformers, so their definitions are run out of their files.
"""

import ast
import contextlib
import json
import math
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import bitsandbytes
import numpy as np
import torch
import transformers.pytorch_utils
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from torch import nn
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

LIB, GPTQMODEL = map(Path, sys.argv[1:])


def define(path, *names, **known):
    space = {"torch": torch, "t": torch, "nn": nn, "np": np, "math": math, "transformers": transformers, **known}
    nodes = [node for node in ast.walk(ast.parse(path.read_text())) if getattr(node, "name", None) in names]
    exec("from __future__ import annotations\n" + "\n".join(map(ast.unparse, nodes)), space)
    return SimpleNamespace(**space)


def linear(columns, depth):
    layer = nn.Linear(depth, columns, bias=False).requires_grad_(False)
    layer.weight *= 0.5 + torch.rand(columns, 1)
    return layer


def gptq_grid(layer, bits, group, sym):
    quantizer = define(LIB / "auto_gptq/quantization/quantizer.py", "Quantizer").Quantizer()
    quantizer.configure(bits, perchannel=True, sym=sym)
    scales, zeros = [], []
    for piece in layer.weight.split(group if group > 0 else layer.in_features, 1):
        quantizer.find_params(piece, weight=True)
        scales.append(quantizer.scale.half().float())
        zeros.append(quantizer.zero)
        piece.clamp_(-quantizer.zero * scales[-1], (2**bits - 1 - quantizer.zero) * scales[-1])
    return torch.cat(scales, 1), torch.cat(zeros, 1)


def auto_gptq(bits, group, sym, depth=32):
    absent = {"_autogptq_cuda_available": False, "autogptq_cuda_256": None, "autogptq_cuda_64": None}
    source = define(LIB / "auto_gptq/nn_modules/qlinear/qlinear_cuda_old.py", "QuantLinear", **absent)
    layer, packed = linear(32, depth), source.QuantLinear(bits, group, depth, 32, True)
    if not sym:
        layer.weight[7].abs_()  # a zero point of 0, which wraps around
    packed.pack(layer, *gptq_grid(layer, bits, group, sym), None)
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym, "desc_act": group == -1}
    return config, packed.state_dict() | {"scales": packed.scales.half()}, packed(torch.eye(depth)).T


def auto_gptq_act_order(bits, sym):
    absent = {"_autogptq_cuda_available": False, "autogptq_cuda_256": None, "autogptq_cuda_64": None}
    source = define(LIB / "auto_gptq/nn_modules/qlinear/qlinear_cuda.py", "QuantLinear", **absent)
    layer, packed, order = linear(32, 32), source.QuantLinear(bits, 16, 32, 32, True), torch.randperm(32)
    scales, zeros = gptq_grid(layer, bits, 16, sym)
    layer.weight.data = layer.weight[:, order]
    packed.pack(layer, scales, zeros, (order // 16).int())
    tensors = {name: tensor.clone() for name, tensor in packed.state_dict().items()}
    config = {"quant_method": "gptq", "bits": bits, "group_size": 16, "sym": sym, "desc_act": True}
    return config, tensors, packed.float()(torch.eye(32)).T


def gptqmodel(bits, group, layout, depth=40):
    names = "pack_original", "dequantize_weight", "_dequantize_from_codes", "_init_wf_unsqueeze_buffers", "_wf_device"
    limits = SimpleNamespace(threadpool_limits=contextlib.nullcontext)
    known = {"THREADPOOLCTL": limits, "_ConvNd": nn.Conv1d, "_torch_right_shift": torch.bitwise_right_shift}
    source = define(GPTQMODEL / "nn_modules/qlinear/__init__.py", *names, **known)
    names_of_steps = "convert_gptq_v2_to_v1_format_module", "convert_gptq_v1_to_v2_format_module"
    steps = define(GPTQMODEL / "utils/model.py", *names_of_steps, log=Mock(), BaseQuantLinear=nn.Module)
    packed = type("Packed", (nn.Module,), {name: getattr(source, name) for name in names})()
    vars(packed).update(bits=bits, maxq=2**bits - 1, pack_factor=32 // bits, planar=False, qzero_format=Mock())
    vars(packed).update(pack_dtype=torch.int32, pack_dtype_bits=32, pack_np_dtype=np.int32, enable_wf_unsqueeze=True)
    vars(packed).update(pack_np_math_dtype=np.uint32, dequant_dtype=torch.int16)
    layer = linear(16, depth)
    layer.weight[2].abs_()  # a zero point of 0, which borrows from the next
    packed.pack_original(layer, *gptq_grid(layer, bits, group, False), torch.arange(depth, dtype=torch.int32) // group)
    if layout == "gptq":
        steps.convert_gptq_v2_to_v1_format_module(packed, packed)
    tensors = {name: tensor.clone() for name, tensor in packed.state_dict().items()}
    if layout == "gptq":
        steps.convert_gptq_v1_to_v2_format_module(packed, bits, torch.int32)
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": False, "checkpoint_format": layout}
    return config | {"meta": {"quantizer": ["gptqmodel:7.3.4"]}}, tensors, packed.float().dequantize_weight().T


def auto_awq(group):
    grid = define(LIB / "awq/quantize/quantizer.py", "pseudo_quantize_tensor").pseudo_quantize_tensor
    source = define(LIB / "awq/modules/linear/gemm.py", "WQLinear_GEMM", get_best_device=lambda: "cpu")
    names = "unpack_awq", "reverse_awq_order", "dequantize_gemm"
    reverse = ast.literal_eval((LIB / "awq/utils/packing_utils.py").read_text().split("ORDER = ")[2].split("\n")[0])
    reading = define(LIB / "awq/utils/packing_utils.py", *names, AWQ_REVERSE_ORDER=reverse)
    layer = linear(32, 24)
    layer.weight.data, scales, zeros = grid(SimpleNamespace(group_size=group, zero_point=True, w_bit=4), layer.weight)
    packed = source.WQLinear_GEMM.from_linear(layer, 4, group, scales=scales.T, zeros=zeros.T)
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    values = reading.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group)
    return config, packed.state_dict(), values.T


def auto_awq_gemv(layout, depth=128, group=32):
    """AutoAWQ unpacks these only in CUDA kernels, so the expected values are from the codes that it was given."""
    name = {"gemv": "WQLinear_GEMV", "gemv_fast": "WQLinear_GEMVFast"}[layout]
    names = name, "make_divisible", "calculate_zeros_width", "pack_intweight"
    source = define(LIB / f"awq/modules/linear/{layout}.py", *names)
    layer, codes = linear(8, depth), torch.randint(16, (8, depth))
    scales, zeros = torch.randint(1, 64, (8, depth // group)) / 256, torch.randint(16, (8, depth // group)).float()
    layer.weight.data = (codes - zeros.repeat_interleave(group, 1)) * scales.repeat_interleave(group, 1)
    packed = getattr(source, name).from_linear(layer, 4, group, scales=scales, zeros=zeros)
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": layout}
    return config, packed.state_dict(), layer.weight.data


def microscaled(layout, **options):
    arguments, weight = QuantizationArgs(type="float", **options), linear(6, 64).weight
    groups = weight.unflatten(1, (-1, arguments.group_size))
    overall = generate_gparam(weight.min(), weight.max()) if layout.startswith("nv") else None
    scale, _ = calculate_qparams(groups.amin(2), groups.amax(2), arguments, overall)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    compressor = BaseCompressor.get_value_from_registry(layout)
    given = {"weight": weight, "weight_scale": scale} | ({} if overall is None else {"weight_global_scale": overall})
    tensors = compressor.compress(given, scheme)
    # Its decompress rounds the products to bfloat16, so they are made again in float32.
    scale = compressor.decompress(tensors, scheme)["weight_scale"].float()
    codes = unpack_fp4_from_uint8(tensors["weight_packed"], 6, 64) if "fp4" in layout else tensors["weight"]
    values = dequantize(codes.float(), scale, args=arguments, global_scale=overall, dtype=torch.float32)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=layout, quantization_status="compressed")
    return config.model_dump(mode="json", exclude_none=True), tensors, values


def bnb_4bit(kind, nested, shape, storage=torch.uint8):
    options = {"quant_type": kind, "compress_statistics": nested, "quant_storage": storage}
    codes, state = bitsandbytes.functional.quantize_4bit(linear(*shape).weight.data, **options)
    tensors = {f"weight.{name}": tensor for name, tensor in state.as_dict(packed=True).items()}
    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": kind}
    return config, {"weight": codes, **tensors}, bitsandbytes.functional.dequantize_4bit(codes, state)


def bnb_8bit():
    layer = bitsandbytes.nn.Linear8bitLt(24, 10, bias=False, has_fp16_weights=False)
    layer.weight = bitsandbytes.nn.Int8Params(linear(10, 24).weight.data, requires_grad=False)
    tensors = layer.to("cpu").state_dict()
    values = bitsandbytes.functional.int8_vectorwise_dequant(tensors["weight"], tensors["SCB"])
    return {"quant_method": "bitsandbytes", "load_in_8bit": True}, tensors, values


def compressed(layout, depth=21, **options):
    arguments, weight = QuantizationArgs(**options), linear(10, depth).weight
    whole = (10 if arguments.strategy == "tensor" else 1), arguments.group_size or depth
    height, width = arguments.block_structure or whole
    cells = [rows.split(width, 1) for rows in weight.split(height)]
    low, high = (torch.tensor([[end(cell) for cell in row] for row in cells]) for end in (torch.min, torch.max))
    scale, zero = calculate_qparams(low, high, arguments)
    if arguments.strategy == "tensor":
        scale, zero = scale.view(1), zero.view(1)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    compressor = BaseCompressor.get_value_from_registry(layout)
    tensors = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
    config = QuantizationConfig(config_groups={"group_0": scheme}, format=layout, quantization_status="compressed")
    return config.model_dump(mode="json", exclude_none=True), tensors, compressor.decompress(tensors, scheme)["weight"]


def fine_grained(**options):
    config = FineGrainedFP8Config(**options)
    quantizer = SimpleNamespace(quantization_config=config)
    weight, scales = Fp8Quantize(quantizer).convert({"layer.weight": linear(12, 24).weight}).values()
    values = Fp8Dequantize(quantizer)._dequantize_one(weight, scales, torch.float32)
    return config.to_dict(), {"weight": weight, "weight_scale_inv": scales}, values


torch.manual_seed(0)
GROUPS, BLOCKS = {"depth": 24, "group_size": 8}, {"strategy": "block", "block_structure": [4, 8]}
E4M3_SCALES = {"scale_dtype": torch.float8_e4m3fn}
MX = {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
CASES = {
    "autogptq-int4": auto_gptq(4, 16, True, depth=64),
    "autogptq-int4-zeros": auto_gptq(4, 16, False),
    "autogptq-int8-rows": auto_gptq(8, -1, True),
    "autogptq-int8-zeros": auto_gptq(8, 16, False),
    "gptqmodel-int4-v1": gptqmodel(4, 16, "gptq"),
    "gptqmodel-int8-v1": gptqmodel(8, 16, "gptq"),
    "gptqmodel-int4-v2": gptqmodel(4, 16, "gptq_v2"),
    "autoawq": auto_awq(8),
    "packed-int4-groups": compressed("pack-quantized", num_bits=4, **GROUPS),
    "packed-int4-groups-zeros": compressed("pack-quantized", num_bits=4, symmetric=False, **GROUPS),
    "packed-int4-rows-zeros": compressed("pack-quantized", num_bits=4, symmetric=False, strategy="channel"),
    "packed-int4-tensor-zeros": compressed("pack-quantized", num_bits=4, symmetric=False, strategy="tensor"),
    "packed-int8-rows": compressed("pack-quantized", strategy="channel"),
    "packed-int8-groups-zeros": compressed("pack-quantized", symmetric=False, **GROUPS),
    "int8-rows": compressed("int-quantized", strategy="channel"),
    "int8-tensor-zeros": compressed("int-quantized", symmetric=False, strategy="tensor"),
    "int8-blocks": compressed("int-quantized", **BLOCKS),
    "int4-groups-zeros": compressed("naive-quantized", num_bits=4, symmetric=False, **GROUPS),
    "fp8-tensor": compressed("naive-quantized", type="float", strategy="tensor"),
    "fp8-rows": compressed("float-quantized", type="float", strategy="channel"),
    "fp8-groups": compressed("float-quantized", type="float", **GROUPS),
    "fp8-blocks": compressed("float-quantized", type="float", **BLOCKS),
    "transformers-blocks": fine_grained(weight_block_size=(4, 8)),
    "transformers-ue8m0": fine_grained(weight_block_size=(4, 8), scale_fmt="ue8m0"),
    "transformers-tensor": fine_grained(weight_block_size=None),
    "autogptq-int2": auto_gptq(2, 16, True),
    "autogptq-int3": auto_gptq(3, 16, True),
    "gptqmodel-int2-v1": gptqmodel(2, 16, "gptq", depth=48),
    "autogptq-int4-act-order": auto_gptq_act_order(4, True),
    "autogptq-int3-zeros-act-order": auto_gptq_act_order(3, False),
    "autoawq-gemv": auto_awq_gemv("gemv"),
    "autoawq-gemv-fast": auto_awq_gemv("gemv_fast"),
    "packed-int2-groups": compressed("pack-quantized", num_bits=2, **GROUPS),
    "packed-int3-groups-zeros": compressed("pack-quantized", num_bits=3, symmetric=False, **GROUPS),
    "packed-int5-rows": compressed("pack-quantized", num_bits=5, strategy="channel"),
    "packed-int6-rows-zeros": compressed("pack-quantized", num_bits=6, symmetric=False, strategy="channel"),
    "int7-rows-zeros": compressed("int-quantized", num_bits=7, symmetric=False, strategy="channel"),
    "nvfp4": microscaled("nvfp4-pack-quantized", num_bits=4, strategy="tensor_group", group_size=16, **E4M3_SCALES),
    "mxfp4": microscaled("mxfp4-pack-quantized", num_bits=4, **MX),
    "mxfp8": microscaled("mxfp8-quantized", num_bits=8, **MX),
    "bnb-nf4": bnb_4bit("nf4", False, (7, 21)),
    "bnb-nf4-nested": bnb_4bit("nf4", True, (10, 48)),
    "bnb-fp4-in-bfloat16": bnb_4bit("fp4", False, (8, 24), torch.bfloat16),
    "bnb-int8": bnb_8bit(),
}
kept = {
    f"{case}.{name}": tensor.contiguous()
    for case, (_, tensors, values) in CASES.items()
    for name, tensor in (tensors | {"expected": values}).items()
}
save_file(kept, Path(__file__).with_name("cases.safetensors"))
lines = [f"{json.dumps(case)}: {json.dumps(config)}" for case, (config, _, _) in CASES.items()]
Path(__file__).with_name("cases.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
