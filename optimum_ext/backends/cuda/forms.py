"""What stands in a compiled graph for each of the ops.

An op with a kernel becomes a twin that the compiler can't see into, between casts that it fuses with their neighbours.
Plain products and lookups are traced through, and so reach cuBLAS. The others stay as they are.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...ops import quantized
from ...ops.library import PORTABLE, twin
from . import packed
from .checked import Checked
from .kernels.attention import ATTEND, ATTEND_IN_PART
from .kernels.experts import EXPERTS
from .kernels.kv import WRITE, WRITE_SCALED
from .kernels.linear import LINEAR
from .kernels.sampling import DRAW

_IN_THE_MODELS_DTYPE: dict[Any, Any] = {
    ops.paged_attention: ATTEND,
    ops.routed_experts: EXPERTS,
    quantized.routed_codes: EXPERTS,
    quantized.linear_codes: LINEAR,
    quantized.swiglu_codes: LINEAR,
}
_AS_THEY_COME: dict[Any, Any] = {
    ops.write_kv: WRITE,
    ops.write_scaled_kv: WRITE_SCALED,
    ops.partial_attention: ATTEND_IN_PART,
    ops.sample_tokens: DRAW,
}
# Not embed_codes: of a row whose last group is short, Inductor's code for the CPU has left values unwritten.
_TRACED = (ops.embed, ops.linear, ops.swiglu)


def _checked(op: Any, kernel: Any) -> Checked:
    portable = PORTABLE[op]
    is_by_row = kernel in (ATTEND, ATTEND_IN_PART)
    return Checked(portable.__name__, kernel, partial(packed.row_by_row, portable) if is_by_row else portable)


CHECKED = {op: _checked(op, kernel) for op, kernel in (_IN_THE_MODELS_DTYPE | _AS_THEY_COME).items()}
_TWINS = {op: twin(op, "cuda", body) for op, body in CHECKED.items()}
_TWINS[ops.admit] = twin(ops.admit, "cuda", packed.admit)


def forms(dtype: torch.dtype) -> dict[Any, Callable[..., Any]]:
    def narrowed(tuned: Any, x: Tensor, *others: Any) -> Tensor:
        return tuned(x.to(dtype), *others).float()

    between_casts = {op: partial(narrowed, _TWINS[op]) for op in _IN_THE_MODELS_DTYPE}
    return _TWINS | between_casts | {op: PORTABLE[op] for op in _TRACED}
