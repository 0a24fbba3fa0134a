"""The SDK's kernels: the ops that stand for them in a traced graph, and the calls that a route puts in their place."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from ...ops.experts import GELU_TANH
from ...ops.library import declare

# Each kernel, with the setting that asks for it.
SETTINGS = {
    "prompt attention": "attn_kernel_enabled",
    "decode attention": "attn_kernel_enabled",
    "QKV": "qkv_kernel_enabled",
    "MLP": "mlp_kernel_enabled",
    "experts": "mlp_kernel_enabled",
    "MLP with the residual add": "mlp_kernel_fuse_residual_add",
}
PARTITIONS = 128  # of a core's memory. The kernels' sizes are multiples of it, or at most it


def _like(first: Tensor, *_: Any) -> Tensor:
    return first.new_empty(first.shape)


# Matrices [..., columns, depth] as the kernels take them, [..., depth, matrices, columns]. A program's weights are
# stored so, and joining a program puts the stored tensor in this op's place.
laid_out = declare("laid_out(Tensor[] matrices) -> Tensor", lambda matrices: _like(lay_out(matrices)))


def lay_out(matrices: list[Tensor]) -> Tensor:
    return torch.stack([matrix.mT for matrix in matrices], dim=-2)


# queries[rows * heads, tokens, head size], already scaled, and the others [rows * KV heads, any, head size].
# The first `used`, [1], of the old keys come just before the new ones.
prompt_attention = declare(
    "prompt_attention(Tensor queries, Tensor keys, Tensor values, Tensor? old_keys, Tensor? old_values, Tensor? used, "
    "int window) -> Tensor",
    _like,
)
# With n = rows * KV heads: queries[n, group, head size], already scaled, keys and values [n, head size], the pools
# [blocks, page size, head size], table[n, pages], and is_visible[n, positions], whose last stands for the new key.
decode_attention = declare(
    "decode_attention(Tensor queries, Tensor keys, Tensor values, Tensor key_blocks, Tensor value_blocks, "
    "Tensor table, Tensor is_visible) -> Tensor",
    _like,
)
# x[tokens, hidden]. The matrices of these three are laid out.
qkv = declare(
    "qkv(Tensor x, Tensor matrix, Tensor? bias) -> Tensor", lambda x, matrix, _: x.new_empty((len(x), matrix.shape[-1]))
)
# With a residual, the input is the RMSNorm of x + residual.
mlp = declare(
    "mlp(Tensor x, Tensor gate, Tensor up, Tensor down, Tensor? residual, Tensor? gain, float epsilon) -> Tensor", _like
)
experts = declare(
    "experts(Tensor x, Tensor gate_up, Tensor down, Tensor gates, Tensor which, int activation) -> Tensor", _like
)
OPS = (prompt_attention, decode_attention, qkv, mlp, experts)


@dataclass(frozen=True)
class KernelCalls:
    """Makes each op's function. A kernel is imported only for a graph that has it, since an SDK may lack any."""

    cores: int
    launch: Callable[[Any], Any]  # the route's way to make a kernel callable on that many cores

    def of(self, module: fx.GraphModule) -> dict[Any, Callable[..., Tensor]]:
        used = (op for op in OPS if module.graph.find_nodes(op="call_function", target=op))
        return {op: getattr(self, f"_{op.overloadpacket.__name__}")() for op in used}

    def _prompt_attention(self) -> Callable[..., Tensor]:
        from nkilib.core.attention.attention_cte import attention_cte

        kernel, fixed = self.launch(attention_cte), {"scale": 1.0, "causal_mask": True, "tp_q": True, "tp_k": True}

        def prompt_attention(q: Tensor, k: Tensor, v: Tensor, keys: Any, values: Any, used: Any, window: int) -> Tensor:
            return kernel(q, k, v, k_prior=keys, v_prior=values, prior_used_len=used, sliding_window=window, **fixed)

        return prompt_attention

    def _decode_attention(self) -> Callable[..., Tensor]:
        from .decode_kernel import block_length, paged_decode

        kernel, cores = self.launch(paged_decode), self.cores

        def decode_attention(q: Tensor, k: Tensor, v: Tensor, *paged: Tensor) -> Tensor:
            (count, group, size), (keys, values, table, is_visible) = q.shape, paged
            # The kernel puts PARTITIONS blocks side by side, and takes the mask in that order.
            length = block_length(table.shape[1], keys.shape[1], cores, count, group)
            folded = is_visible.view(count, -1, PARTITIONS, length).transpose(2, 3).reshape(count, -1)
            mask = folded.T[:, :, None, None].expand(-1, -1, group, -1).to(torch.uint8).contiguous()
            new = q.flatten(0, 1).T.contiguous(), k.T.contiguous(), v.view(count, 1, 1, size)
            return kernel(*new, keys, values, mask, table.to(torch.uint32)).view(count, group, size)

        return decode_attention

    def _qkv(self) -> Callable[..., Tensor]:
        from nkilib.core.qkv.qkv import qkv as library_qkv

        kernel = self.launch(library_qkv)

        def qkv(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
            row = None if bias is None else bias[None]
            return kernel(input=x[None], fused_qkv_weights=matrix.squeeze(1), bias=row)[0]

        return qkv

    def _mlp(self) -> Callable[..., Tensor]:
        from nkilib.core.mlp.mlp import mlp as library_mlp
        from nkilib.core.utils.common_types import ActFnType, NormType

        kernel = self.launch(library_mlp)

        def mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, residual: Any, gain: Any, epsilon: float) -> Tensor:
            options = {"activation_fn": ActFnType.SiLU}
            if residual is not None:
                options |= {"fused_add_tensor": residual[None], "normalization_type": NormType.RMS_NORM}
                options |= {"normalization_weights_tensor": gain[None], "eps": epsilon}
            result = kernel(x[None], gate.squeeze(1), up.squeeze(1), down.squeeze(1), **options)
            return (result if isinstance(result, Tensor) else result[0])[0]  # its source returns a list of one

        return mlp

    def _experts(self) -> Callable[..., Tensor]:
        import nki
        from nkilib.core.moe.moe_tkg.moe_tkg import moe_tkg
        from nkilib.core.utils.common_types import ActFnType, ExpertAffinityScaleMode

        kernel = self.launch(nki.jit(moe_tkg))
        fixed = {"is_all_expert": False, "expert_affinities_scaling_mode": ExpertAffinityScaleMode.POST_SCALE}

        def experts(x: Tensor, gate_up: Tensor, down: Tensor, gates: Tensor, which: Tensor, activation: int) -> Tensor:
            function = ActFnType.GELU_Tanh_Approx if activation == GELU_TANH else ActFnType.SiLU
            return kernel(x, gate_up, down.squeeze(2), gates, which, activation_fn=function, **fixed)

        return experts
