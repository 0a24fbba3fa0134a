"""Where a graph calls the SDK's kernels: each takes an op's place if it is enabled and the op is within its limits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ... import ops
from ...ops.experts import GELU_TANH, SILU, Activation
from . import kernels
from .attention import Attention, Context, indices, newest
from .kernels import PARTITIONS, laid_out
from .programs import Program

aten = torch.ops.aten
CAST = aten._to_copy.default  # noqa: SLF001

_MOST_HEADS, _LONGEST_PROMPT = 512, 131_072
FEW_TOKENS = 96  # up to which the QKV and MLP kernels take their decode forms
_WIDEST_QKV_INPUT, _WIDEST_QKV = 24_576, 4096
_MOST_EXPERTS_A_TOKEN = 16


class Use(NamedTuple):
    """A kernel, and all of a layer that a trial of it needs."""

    kernel: str
    tokens: int
    sizes: tuple[Any, ...]


@dataclass
class KernelForms:
    """The bodies for one trace. It records which kernels it used, and why it didn't use the others."""

    enabled: tuple[str, ...]
    cores: int
    program: Program
    attention: Attention
    portable: Mapping[Any, Callable[..., Any]]
    uses: list[Use] = field(default_factory=list)
    declined: dict[str, str] = field(default_factory=dict)  # with "{layer}" where the layer's name goes
    names: dict[int, str] = field(default_factory=dict)  # of the graph's tensors, by their id
    _swiglus: list[tuple[Tensor, ...]] = field(default_factory=list)

    @property
    def bodies(self) -> dict[Any, Callable[..., Any]]:
        return {
            ops.paged_attention: self._paged_attention,
            ops.partial_attention: self._partial_attention,
            ops.linear: self._linear,
            ops.swiglu: self._swiglu,
            ops.routed_experts: self._routed_experts,
        }

    def _takes(self, kernel: str, tokens: int, sizes: tuple[Any, ...], limits: Mapping[str, Any]) -> bool:
        """`limits` has each limit's wording, and whether it is exceeded."""
        if kernel not in self.enabled:
            return False
        if reason := next(filter(limits.get, limits), None):
            self.declined[kernel] = reason
        else:
            self.uses.append(Use(kernel, tokens, sizes))
        return reason is None

    def _hidden_limit(self, hidden: int) -> dict[str, int]:
        step = PARTITIONS * self.cores
        return {f"takes a hidden size that is a multiple of {step}, but {{layer}} has {hidden}": hidden % step}

    # Attention

    def _partial_attention(self, *arguments: Any) -> Tensor:
        self._takes("prompt attention", 0, (), {"needs all keys on one rank, but flash decoding splits them": True})
        return self.portable[ops.partial_attention](*arguments)

    def _paged_attention(self, queries: Tensor, *arguments: Any) -> Tensor:
        context, program, (_, heads, size) = Context(*arguments[:-1]), self.program, queries.shape
        _, kv_heads, page_size, stored = context.key_cache.shape
        positions = context.page_table.shape[1] * page_size
        extras = {"ALiBi": context.slopes is not None, "sinks": arguments[-1] is not None, "soft cap": context.softcap}
        extras["chunked attention"] = 0 < context.chunk < program.positions
        limits = {f"has no {name}, but {{layer}} has": has for name, has in extras.items()}
        limits[f"takes a head size up to {PARTITIONS}, but {{layer}} has {size}"] = size > PARTITIONS
        window = context.window if context.window < program.positions else 0
        sizes = heads, kv_heads, size, context.key_cache.dtype, window
        if program.kind == "token_generation":
            step = PARTITIONS * self.cores
            limits["reads a whole bucket, but {layer} has a window"] = window
            limits["takes keys and values as floats, in two tensors"] = stored != size or context[0] is context[1]
            limits[f"takes buckets that are multiples of {step}"] = positions != PARTITIONS and positions % step
            if self._takes("decode attention", len(queries), sizes, limits):
                return self._decode(queries, context, positions)
        elif not program.generates:
            count, longest = heads * program.rows, program.stride + (0 if program.is_fresh else positions)
            limits[f"takes up to {_MOST_HEADS} heads on a rank, but {program.rows} rows have {count}"] = (
                count > _MOST_HEADS
            )
            limits[f"takes up to {_LONGEST_PROMPT:,} tokens, but a program has {longest:,}"] = longest > _LONGEST_PROMPT
            limits["takes later chunks one row at a time"] = program.rows > 1 and not program.is_fresh
            if self._takes("prompt attention", len(queries), sizes, limits):
                return self._prompt(queries, context, window)
        return self.portable[ops.paged_attention](queries, *arguments)

    def _prompt(self, queries: Tensor, context: Context, window: int) -> Tensor:
        attention, rows = self.attention, self.program.rows
        by_head = (queries * context.scale).to(attention.dtype).unflatten(0, (rows, -1)).transpose(1, 2).flatten(0, 1)
        new, earlier = attention.new_keys(context, len(queries)), [None] * 3
        if not attention.is_fresh:
            old = attention.old_keys(context)
            earlier = [old.keys, old.values, context.start - old.positions[:, 0]]  # type: ignore[list-item]
        operands = (x if x is None else x.contiguous() for x in (by_head, new.keys, new.values, *earlier))
        attended = kernels.prompt_attention(*operands, window)
        return attended.unflatten(0, (rows, -1)).transpose(1, 2).reshape(len(queries), -1).float()

    def _decode(self, queries: Tensor, context: Context, positions: int) -> Tensor:
        (rows, _, size), kv_heads, caches = queries.shape, context.key_cache.shape[1], context[:2]
        grouped = (queries * context.scale).to(self.attention.dtype).reshape(rows * kv_heads, -1, size)
        new = (newest(cache, rows).flatten(0, 1) for cache in caches)
        table = context.page_table[:, None] * kv_heads + indices(kv_heads, queries)[:, None]
        index = indices(positions, queries)
        is_visible = ((index < context.start[:, None]) | (index == positions - 1))[:, None].expand(-1, kv_heads, -1)
        paged = (x.flatten(0, 1).contiguous() for x in (*caches, table, is_visible))
        return kernels.decode_attention(grouped, *new, *paged).view(rows, -1).float()

    # Products

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, columns: int) -> Tensor:
        (tokens, depth), dtype = x.shape, weight.dtype
        if self.names.get(id(weight), "").endswith("qkv.weight"):
            limits = self._hidden_limit(depth)
            wording = f"takes a prompt's projection from up to {_WIDEST_QKV_INPUT:,} values to {_WIDEST_QKV:,}"
            limits[wording] = tokens > FEW_TOKENS and (depth > _WIDEST_QKV_INPUT or columns > _WIDEST_QKV)
            if self._takes("QKV", tokens, (depth, columns, bias is not None), limits):
                return kernels.qkv(x.to(dtype), laid_out([weight]), bias).float()
        for inner, source, gate, up in self._swiglus:
            if inner is x and bias is None:
                limits = self._hidden_limit(columns)
                limits[f"takes an even width, but {{layer}} has {depth}"] = depth % 2
                limits["takes prompts of an even length"] = tokens > FEW_TOKENS and tokens % self.cores
                if self._takes("MLP", tokens, (columns, depth), limits):
                    matrices = (laid_out([matrix]) for matrix in (gate, up, weight))
                    return kernels.mlp(source.to(dtype), *matrices, None, None, 0.0).float()
        return self.portable[ops.linear](x, weight, bias, columns)

    def _swiglu(self, x: Tensor, gate: Tensor, up: Tensor, columns: int) -> Tensor:
        """If the kernel takes the whole MLP, nothing uses this result, and it is dropped from the program."""
        self._swiglus.append((inner := self.portable[ops.swiglu](x, gate, up, columns), x, gate, up))
        return inner

    def _routed_experts(self, x: Tensor, gates: Tensor, *arguments: Any) -> Tensor:
        gate, up, down, width, top_k, scales_input, _, _, *fields = arguments
        activation, (tokens, count), limits = Activation(*fields), gates.shape, self._hidden_limit(x.shape[1])
        is_plain = up is not None and activation.kind in (SILU, GELU_TANH) and activation.gate_bias is None
        limits["takes gated experts with SiLU or GELU and no bias"] = scales_input or not is_plain
        limits[f"takes up to {_MOST_EXPERTS_A_TOKEN} experts a token"] = top_k > _MOST_EXPERTS_A_TOKEN
        limits["is for steps with fewer assignments than experts"] = tokens * top_k >= count or tokens > PARTITIONS
        if not self._takes("experts", tokens, (x.shape[1], width, count, top_k, activation.kind), limits):
            return self.portable[ops.routed_experts](x, gates, *arguments)
        matrices, which = (laid_out([gate, up]), laid_out([down])), gates.abs().topk(top_k).indices.int()
        return kernels.experts(x.to(gate.dtype), *matrices, gates.contiguous(), which, activation.kind).float()

    def fuse_residuals(self, graph: fx.Graph) -> None:
        """Give the MLP kernel the two terms of a sum whose RMSNorm is its input. The residual stream stays float32."""
        for node in graph.find_nodes(op="call_function", target=kernels.mlp):
            found, (hidden, _, width) = _normed_sum(node.args[0]), node.args[1].meta["val"].shape
            limits = {"needs an RMSNorm of a sum just before the MLP, which {layer} lacks": not found}
            if self._takes("MLP with the residual add", len(node.meta["val"]), (hidden, width), limits) and found:
                *terms, epsilon = found
                with graph.inserting_before(node):
                    first, second, gain = (_narrowed(graph, term, self.attention.dtype) for term in terms)
                node.args = first, *node.args[1:4], second, gain, epsilon


def _narrowed(graph: fx.Graph, node: fx.Node, dtype: torch.dtype) -> fx.Node:
    narrow = graph.call_function(CAST, (node,), {"dtype": dtype})
    narrow.meta["val"] = node.meta["val"].to(dtype)
    return narrow


def _normed_sum(node: Any) -> tuple[fx.Node, fx.Node, fx.Node, float] | None:
    """If a node is an RMSNorm of the sum of two tensors: those two, the norm's gain and its epsilon."""

    def arguments(of: Any, op: Any) -> Any:
        while getattr(of, "target", None) in (aten.view.default, CAST):
            of = of.args[0]
        if getattr(of, "target", None) is not op:
            raise LookupError
        return of.args

    try:
        normed, gain = arguments(node, aten.mul.Tensor)
        groups, scale = arguments(normed, aten.mul.Tensor)
        mean, epsilon = arguments(arguments(scale, aten.rsqrt.default)[0], aten.add.Tensor)
        squared = arguments(arguments(mean, aten.mean.dim)[0], aten.pow.Tensor_Scalar)
        first, second = arguments(groups, aten.add.Tensor)
    except LookupError:
        return None
    shapes = [term.meta["val"].shape if isinstance(term, fx.Node) else None for term in (first, second, gain)]
    whole = node.meta["val"].shape
    return (first, second, gain, epsilon) if squared == (groups, 2) and shapes == [whole, whole, whole[1:]] else None
