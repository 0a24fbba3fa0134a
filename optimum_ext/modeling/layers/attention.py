"""Causal self-attention with grouped KV heads, over paged KV."""

from dataclasses import dataclass

from torch import Tensor

from ... import ops
from ...ops.graph import Weights
from ..weights import join
from .linear import declare_linear, linear
from .rope import rotate


@dataclass(frozen=True)
class Attention:
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int
    qkv_bias: bool = False
    output_bias: bool = False
    window: int = 0  # positions that a token sees, itself included; 0 is all

    def declare(self, name: str) -> Weights:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        q = declare_linear(f"{name}.q_proj", self.qkv_bias, heads=queries, hidden=self.hidden)
        k = declare_linear(f"{name}.k_proj", self.qkv_bias, kv_heads=keys, hidden=self.hidden)
        v = declare_linear(f"{name}.v_proj", self.qkv_bias, kv_heads=keys, hidden=self.hidden)
        return {
            "qkv": {kind: join(q[kind], k[kind], v[kind]) for kind in q},
            "output": declare_linear(f"{name}.o_proj", self.output_bias, hidden=self.hidden, heads=queries),
        }

    @property
    def state(self) -> tuple[int | str, ...]:
        """The shape of what this layer keeps between steps."""
        return ("pages", 2, self.kv_heads, "page_size", self.head_size)

    def __call__(self, weights: Weights, x: Tensor, kv: Tensor, rotation: Tensor, rows: ops.Rows) -> Tensor:
        """[tokens, hidden] -> [tokens, hidden]"""
        heads = (self.heads, self.kv_heads, self.kv_heads)
        qkv = linear(weights["qkv"], x, sum(heads) * self.head_size)
        queries, keys, values = qkv.unflatten(1, (sum(heads), self.head_size)).split(heads, dim=1)
        ops.write_kv(kv, rotate(keys, rotation), values.contiguous(), rows.slots)
        attended = ops.paged_attention(
            rotate(queries, rotation),
            kv,
            rows.offset,
            rows.length,
            rows.start,
            rows.page_table,
            self.head_size**-0.5,
            self.window,
        )
        return linear(weights["output"], attended, self.hidden)
