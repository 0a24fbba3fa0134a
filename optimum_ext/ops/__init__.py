"""The ops that models are written in.

Each is a `torch.library` op whose body is its portable form: plain torch on static shapes. Run eagerly, that body is
what executes. In a trace the op stays one node, which a back end may bind to a tuned kernel.
"""

from .attention import lookahead_attention, paged_attention, partial_attention, write_kv, write_scaled_kv
from .bidirectional import bidirectional_attention
from .collectives import all_gather, all_reduce, reduce_scatter
from .experts import admit, routed_experts
from .lora import add_lora
from .matmul import embed, linear, linear_by_head, swiglu
from .recurrent import causal_convolution, linear_attention
from .sampling import sample_tokens

__all__ = [
    "add_lora",
    "admit",
    "all_gather",
    "all_reduce",
    "bidirectional_attention",
    "causal_convolution",
    "embed",
    "linear",
    "linear_attention",
    "linear_by_head",
    "lookahead_attention",
    "paged_attention",
    "partial_attention",
    "reduce_scatter",
    "routed_experts",
    "sample_tokens",
    "swiglu",
    "write_kv",
    "write_scaled_kv",
]
