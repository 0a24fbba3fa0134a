"""DeepSeek's multi-head latent attention, which caches one vector for each token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ... import ops
from ...ops.graph import Weights
from ..weights import as_floats, declare
from .attention import Attention, Projected
from .linear import declare_linear, join_linear, linear
from .norm import RMSNorm
from .step import CacheSpec, LatentCache

_EPSILON = 1e-6  # of both norms, whatever the model's other norms have


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """Attention with one KV head, whose `head_size` is that of the cached vector: a rotated key, and then the latent.

    The matrices that would expand the latent into each head's key and value are folded into the queries and the output.
    """

    query_rank: int  # 0 if the queries come straight from the input
    latent_rank: int
    key_size: int  # the part of a head's key that comes from the latent
    value_size: int

    def declare(self, name: str) -> Weights:
        heads, hidden, rank = self.heads, self.hidden, self.latent_rank
        ranks = {"kv_a_proj_with_mqa": self.head_size} | ({"q_a_proj": self.query_rank} if self.query_rank else {})
        down = (declare_linear(f"{name}.{key}", self.qkv_bias, rank=size, hidden=hidden) for key, size in ranks.items())
        query_name = f"{name}.q_b_proj" if self.query_rank else f"{name}.q_proj"
        return {
            "qkv": join_linear(*down),
            "norms": [{}, {}, {}],  # Attention has one for the heads of each of Q, K and V, and here they are absent
            "latent_norm": RMSNorm(rank, _EPSILON).declare(f"{name}.kv_a_layernorm"),
            "query_norm": RMSNorm(self.query_rank, _EPSILON).declare(f"{name}.q_a_layernorm")
            if self.query_rank
            else {},
            "query": declare_linear(query_name, False, heads=heads * self._query_size, rank=self.query_rank or hidden),
            "to_latent": as_floats(declare(f"{name}.k_b_proj.weight", heads=heads * rank, key=self.key_size)),
            "from_latent": as_floats(declare(f"{name}.v_b_proj.weight", heads=heads * self.value_size, rank=rank)),
            "output": declare_linear(f"{name}.o_proj", self.output_bias, hidden=hidden, heads=heads * self.value_size),
        }

    @property
    def _rotated(self) -> int:
        return self.head_size - self.latent_rank

    @property
    def _query_size(self) -> int:
        return self.key_size + self._rotated

    def _pages(self, dtype: torch.dtype) -> CacheSpec:
        return LatentCache(1, self._stored_size, dtype)

    def _project(self, weights: Weights, x: Tensor) -> Projected:
        heads, rank, size = self.heads, self.latent_rank, self.head_size
        down = linear(weights["qkv"], x, size + self.query_rank)
        cached = torch.cat((down[:, rank:size], RMSNorm(rank, _EPSILON)(weights["latent_norm"], down[:, :rank])), dim=1)
        if self.query_rank:
            x = RMSNorm(self.query_rank, _EPSILON)(weights["query_norm"], down[:, size:])
        queries = linear(weights["query"], x, heads * self._query_size).unflatten(1, (heads, -1))
        plain, rotated = queries.split([self.key_size, self._rotated], dim=2)
        folded = ops.linear_by_head(plain.flatten(1).contiguous(), weights["to_latent"], heads, heads * rank)
        return Projected(torch.cat((rotated, folded.unflatten(1, (heads, -1))), dim=2), [cached[:, None]])

    def _output(self, weights: Weights, attended: Tensor) -> Tensor:
        latents = attended.unflatten(1, (self.heads, -1))[:, :, self._rotated :].flatten(1).contiguous()
        values = ops.linear_by_head(latents, weights["from_latent"], self.heads, self.heads * self.value_size)
        return super()._output(weights, values)
