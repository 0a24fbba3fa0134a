"""What stands in a compiled graph for each of the ops.

An op with a kernel becomes a variant that is opaque to the compiler, between casts that fuse with their neighbours.
Plain products and lookups are traced through, and so reach cuBLAS. The others stay as they are.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ... import ops
from ...ops import quantized
from ...ops.library import PORTABLE, declare_variant
from .fallback import VerifiedKernel, admit_packed, bidirectional_by_row, lookahead_by_row, recurrent_by_row, row_by_row
from .kernels.attention import ATTEND, ATTEND_AHEAD, ATTEND_BOTH_WAYS, ATTEND_IN_PART
from .kernels.experts import EXPERTS
from .kernels.kv import WRITE, WRITE_SCALED
from .kernels.linear import LINEAR
from .kernels.sampling import SAMPLE

_CAST_TO_MODEL_DTYPE: dict[Any, Any] = {
    ops.paged_attention: ATTEND,
    ops.lookahead_attention: ATTEND_AHEAD,
    ops.bidirectional_attention: ATTEND_BOTH_WAYS,
    ops.routed_experts: EXPERTS,
    quantized.routed_codes: EXPERTS,
    quantized.linear_codes: LINEAR,
    quantized.swiglu_codes: LINEAR,
}
_UNCAST: dict[Any, Any] = {
    ops.write_kv: WRITE,
    ops.write_scaled_kv: WRITE_SCALED,
    ops.partial_attention: ATTEND_IN_PART,
    ops.sample_tokens: SAMPLE,
}
# The portable forms that need rows at a fixed stride, each with what runs it on packed ones.
_BY_ROW: dict[Any, Callable[..., Tensor]] = {
    ops.paged_attention: row_by_row,
    ops.partial_attention: row_by_row,
    ops.lookahead_attention: lookahead_by_row,
    ops.bidirectional_attention: bidirectional_by_row,
}
# Not embed_codes: of a row whose last group is short, Inductor's code for the CPU has left values unwritten.
_TRACED = (ops.add_lora, ops.embed, ops.linear, ops.linear_by_head, ops.swiglu)


def _verified(op: Any, kernel: Any) -> VerifiedKernel:
    portable, by_row = PORTABLE[op], _BY_ROW.get(op)
    return VerifiedKernel(portable.__name__, kernel, partial(by_row, portable) if by_row else portable)


VERIFIED = {op: _verified(op, kernel) for op, kernel in (_CAST_TO_MODEL_DTYPE | _UNCAST).items()}
_VARIANTS = {op: declare_variant(op, "cuda", body) for op, body in VERIFIED.items()}
_VARIANTS[ops.admit] = declare_variant(ops.admit, "cuda", admit_packed)
_VARIANTS |= {
    op: declare_variant(op, "cuda", partial(recurrent_by_row, PORTABLE[op], per_token))
    for op, per_token in ((ops.causal_convolution, 1), (ops.linear_attention, 5))
}


def forms(dtype: torch.dtype) -> dict[Any, Callable[..., Any]]:
    """The function to trace in place of each op, for a model in this dtype."""

    def narrowed(tuned: Any, x: Tensor, *others: Any) -> Tensor:
        return tuned(x.to(dtype), *others).float()

    between_casts = {op: partial(narrowed, _VARIANTS[op]) for op in _CAST_TO_MODEL_DTYPE}
    return _VARIANTS | between_casts | {op: PORTABLE[op] for op in _TRACED}
