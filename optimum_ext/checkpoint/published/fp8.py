"""fp8 e4m3, as DeepSeek, transformers, AutoFP8 and FBGEMM write it."""

from torch import Tensor

from ...quantization.matrix import Quantized
from .config import Grid, QuantizationConfig, Section, is_among, is_projection
from .module import SCALAR_SHAPES, SCALE_DTYPES, STACK, Parts, QuantizedModule, repeat_rows

_DEFAULT_BLOCK = 128, 128


class Fp8(QuantizationConfig):
    """A scale multiplies the codes, whether it is named weight_scale or weight_scale_inv."""

    markers = ("weight_scale", "weight_scale_inv")

    def __init__(self, section: Section, hidden: object, has_transposed_stacks: bool) -> None:
        """`has_transposed_stacks` is the family's habit, which decides where a stack's shape and `hidden` can't."""
        section.choice("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
        section.choice("expert_dtype", ("fp8",), "fp8")
        section.refuse("weight_scale_semantics", "GPTQModel's fp8 scales divide the codes, and ours multiply them.")
        self._hidden, self._has_transposed_stacks = hidden, has_transposed_stacks
        self._block = section.block("weight_block_size") if "weight_block_size" in section.values else None
        self._skipped = section.names("modules_to_not_convert") + section.names("ignored_layers")
        self._added = section.names("modules_to_convert")

    def module_of(self, name: str) -> str | None:
        stack = STACK.fullmatch(name.removesuffix("_inv").removesuffix("_scale"))
        return stack[0] if stack and stack[0] != name else super().module_of(name)

    def open(self, parts: Parts) -> QuantizedModule:
        stack, columns, depth = parts.matrices("weight", "F8_E4M3")
        transposed = bool(stack) and self._has_inputs_first(parts.module, columns, depth)
        if transposed and not self._block:
            raise parts.unsupported("weight", "is a quantized stack of experts with their inputs first")
        is_inverse = "weight_scale_inv" in parts or ("weight_scale" not in parts and self._block)
        scales = "weight_scale_inv" if is_inverse else "weight_scale"
        shape = parts.shape(scales, SCALE_DTYPES)
        height, width = self._block or _DEFAULT_BLOCK
        if shape != (blocks := (*stack, -(-columns // height), -(-depth // width))) or not self._block:
            by_row = (*stack, columns, 1), (*stack, columns)
            if shape in [(*stack, *one) for one in SCALAR_SHAPES]:
                height, width = columns, depth
            elif not self._block and (shape in by_row or not is_inverse):
                parts.expect(scales, SCALE_DTYPES, *by_row)
                height, width = 1, depth
            else:
                parts.expect(scales, SCALE_DTYPES, blocks)
        grid = -(-columns // height), -(-depth // width)
        if transposed:
            columns, depth, height, width = depth, columns, width, height
        scheme = Grid("fp8", width).scheme(depth)

        def read() -> Quantized[Tensor]:
            codes, cells = parts.read_fp8("weight"), parts.read_scales(scales).reshape(*stack, *grid)
            codes, cells = (codes.mT, cells.mT) if transposed else (codes, cells)
            return Quantized(scheme, depth, codes, repeat_rows(cells, height, columns))

        return QuantizedModule(scheme, columns, depth, read, transposed, stack)

    def _has_inputs_first(self, stack: str, rows: int, columns: int) -> bool:
        if rows == columns or self._hidden not in (rows, columns):
            return self._has_transposed_stacks
        return self._hidden == (columns if stack.endswith("down_proj") else rows)

    def _expected_grid(self, module: str) -> Grid | None:
        is_chosen = is_among(module, self._added) or (is_projection(module) and not is_among(module, self._skipped))
        return Grid("fp8", self._block[1] if self._block else None) if is_chosen else None
