"""Act-order, under which the inputs that share a scale aren't neighbours, and a tensor names each input's group."""

import torch
from torch import Tensor

from ...quantization.matrix import Quantized
from .module import FloatModule, Module, Parts
from .packing import code_values


def apply_order(module: Module, parts: Parts, order: str, codes: str, is_declared: bool) -> Module | FloatModule:
    """Keep the module in its codes if its groups are consecutive, as ours are, and otherwise dequantize it.

    `order` and `codes` name two of its parts. `is_declared` is whether config.json says that it has act-order.
    """
    group, groups = module.scheme.group, module.scheme.groups(module.depth)
    if order not in parts and not (is_declared and groups > 1):
        return module
    parts.expect(order, ["I32", "I64"], (module.depth,))

    def is_consecutive(indices: Tensor) -> bool:
        is_unset = (indices == -1).all()  # as compressed-tensors makes it, before any order is chosen
        return bool(is_unset or (indices == torch.arange(len(indices), device=indices.device) // group).all())

    def read_codes() -> Quantized[Tensor]:
        if not is_consecutive(parts.read(order)):
            raise parts.error(
                order, "puts the inputs into groups out of order, but config.json sets neither desc_act nor actorder"
            )
        return module.read()

    def read_floats() -> Tensor:
        matrix, indices = module.read(), parts.read(order).long()
        assert matrix.scales is not None
        if is_consecutive(indices):
            indices = torch.arange(module.depth, device=indices.device) // group
        if indices.min() < 0 or indices.max() >= groups:
            raise parts.error(order, f"names groups outside 0 to {groups - 1}, which are those that have scales")
        values = code_values(matrix)
        values -= matrix.scheme.middle if matrix.zeros is None else matrix.zeros[:, indices]
        return values.mul_(matrix.scales[:, indices])

    if is_consecutive(parts.sample(order, codes)) and (not is_declared or is_consecutive(parts.read(order))):
        return Module(module.scheme, module.columns, module.depth, read_codes, module.transposed)
    return FloatModule("act-order", module.columns, module.depth, read_floats, module.transposed)
