"""Causal self-attention with grouped KV heads, over paged KV."""

from dataclasses import dataclass

from torch import Tensor

from ... import ops
from ...ops.graph import Weights
from ..weights import join
from .linear import declare_linear, linear
from .norm import Norm
from .positions import NO_POSITIONS, Positions


@dataclass(frozen=True)
class Attention:
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    positions: Positions = NO_POSITIONS
    qkv_bias: bool = False
    output_bias: bool = False
    scale: float | None = None  # of the scores; by default 1 / sqrt(head_size)
    window: int = 0  # positions that a token sees, itself included; 0 is all
    chunk: int = 0  # a token sees only its own run of this many positions; 0 is all
    query_norm: Norm = Norm()  # noqa: RUF009  (frozen)
    key_norm: Norm = Norm()  # noqa: RUF009
    value_norm: Norm = Norm()  # noqa: RUF009

    def declare(self, name: str) -> Weights:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        q = declare_linear(f"{name}.q_proj", self.qkv_bias, heads=queries, hidden=self.hidden)
        k = declare_linear(f"{name}.k_proj", self.qkv_bias, kv_heads=keys, hidden=self.hidden)
        v = declare_linear(f"{name}.v_proj", self.qkv_bias, kv_heads=keys, hidden=self.hidden)
        return {
            "qkv": {kind: join(q[kind], k[kind], v[kind]) for kind in q},
            "norms": [norm.declare(f"{name}.{letter}_norm") for letter, norm in zip("qkv", self._norms, strict=True)],
            "output": declare_linear(f"{name}.o_proj", self.output_bias, hidden=self.hidden, heads=queries),
        }

    @property
    def state(self) -> tuple[int | str, ...]:
        """The shape of what this layer keeps between steps."""
        return ("pages", 2, self.kv_heads, "page_size", self.head_size)

    @property
    def _norms(self) -> tuple[Norm, ...]:
        return self.query_norm, self.key_norm, self.value_norm

    def __call__(self, weights: Weights, x: Tensor, kv: Tensor, table: Tensor, rows: ops.Rows) -> Tensor:
        """[tokens, hidden] -> [tokens, hidden]"""
        widths = [heads * self.head_size for heads in (self.heads, self.kv_heads, self.kv_heads)]
        parts = linear(weights["qkv"], x, sum(widths)).split(widths, dim=1)
        queries, keys, values = (
            norm(own, part).unflatten(1, (-1, self.head_size))
            for norm, own, part in zip(self._norms, weights["norms"], parts, strict=True)
        )
        queries, keys, slopes = self.positions(queries, keys, table)
        ops.write_kv(kv, keys.contiguous(), values.contiguous(), rows.slots)
        attended = ops.paged_attention(
            queries.contiguous(),
            kv,
            rows.offset,
            rows.length,
            rows.start,
            rows.page_table,
            slopes,
            self.scale or self.head_size**-0.5,
            self.window,
            self.chunk,
        )
        return linear(weights["output"], attended, self.hidden)
