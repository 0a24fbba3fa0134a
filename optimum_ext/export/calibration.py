"""Quantizing with `calibration_file`: the text goes through the unquantized model a block at a time, and each 4-bit
matrix is quantized for the inputs that it got. Only one block's weights are in memory.
"""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map

from .. import ops
from .._progress import track_long_job
from ..artifact.learned import is_learned
from ..errors import InputError, StepError
from ..modeling.decoder import AnyModule
from ..modeling.layers.block import Block
from ..modeling.layers.step import SharedCache, StepInputs
from ..modeling.weights import Weight
from ..ops.experts import Activation
from ..ops.graph import Weights
from ..ops.library import substituting
from ..plan.facts import read_decoder
from ..plan.plan import Plan
from ..plan.tensors import CheckedTensors
from ..quantization.gptq import quantize_for_inputs
from ..quantization.matrix import Quantized
from ..runner.assets import ModelAssets
from .calibration_text import read_pieces

_PIECE_TOKENS = 512
_FEW_TOKENS = 2048


def learn_quantization(plan: Plan) -> None:
    """Fill `plan.source.learned` from the text that `read_calibration_text` has read, unless that has been done."""
    if (learned := plan.source.learned) is None or learned.tokens:
        return
    floats = replace(plan, decoder=read_decoder(plan.source, plan.config.task))
    pieces, tensors = learned.pieces, CheckedTensors(floats)
    with torch.inference_mode(), torch.device("cpu"):
        embedding, weights = floats.decoder.embedding.layer, _read_weights(floats.decoder.embedding, tensors)
        steps = (
            StepInputs(_ints(*each), _ints(*range(len(each))), token_types=_ints(*[0] * len(each))) for each in pieces
        )
        states = [embedding(weights, step) for step in steps]
        sources = {layer.kv_source for layer in floats.decoder.attentions.values()}
        shared: dict[tuple[int, int], Mapping[str, Tensor]] = {}  # caches that later blocks read, by block and piece
        blocks = enumerate(zip(floats.decoder.blocks, plan.decoder.blocks, strict=True))
        for layer, (module, quantized) in track_long_job(blocks, len(plan.decoder.blocks), "Calibrating"):
            weights, spec = _read_weights(module, tensors), module.layer.cache(torch.float32)
            targets = {weight.parts[0].name: weight for weight in quantized.declared if is_learned(weight.scheme)}
            pairs = zip((weight.parts[0].name for weight in module.declared), tree_leaves(weights), strict=True)
            observer = _Observer({id(matrix): targets[name] for name, matrix in pairs if name in targets})
            for index, hidden in enumerate(states):
                step = _step(module.layer, pieces[index], hidden)
                if isinstance(spec, SharedCache):
                    step = replace(step, cache=shared[spec.source, index])
                elif layer in sources:
                    shared[layer, index] = step.cache
                states[index] = substituting(observer.bodies, module.layer, weights, step)
                if not states[index].isfinite().all():
                    raise StepError(f"{module.name} gives values that aren't finite on the calibration text.")
            for name, matrix in observer.quantize():
                learned.write(name, matrix)
    learned.tokens = sum(map(len, pieces))


def read_calibration_text(plan: Plan, assets: ModelAssets) -> None:
    """Read the plan's calibration file, if it has one, so that a bad file is refused before any slow work."""
    if (learned := plan.source.learned) is None or learned.pieces:
        return
    if assets.tokenizer is None:
        raise InputError(f"calibration_file needs a tokenizer, and {plan.source.label} has none. Give tokenizer.")
    path, longest = Path(plan.source.options.calibration_file or "").expanduser(), plan.decoder.longest_sequence
    pieces = read_pieces(path, assets.tokenizer, min(_PIECE_TOKENS, longest, plan.decoder.long_beyond or longest))
    if (largest := max(map(max, pieces))) >= plan.vocabulary:
        raise InputError(f"The calibration text has the token {largest}, but the model has only {plan.vocabulary}.")
    if (count := sum(map(len, pieces))) < _FEW_TOKENS:
        warnings.warn(
            f"The calibration file {path} has only {count:,} tokens, so the weights may suit other text less well "
            f"than with none. Use {_FEW_TOKENS:,} or more.",
            stacklevel=2,
        )
    learned.pieces = pieces


def _read_weights(module: AnyModule, tensors: CheckedTensors) -> Weights:
    def read(weight: Weight) -> Tensor:
        parts: list[Any] = [tensors.read(part) for part in weight.parts]
        return torch.stack(parts) if weight.stacked else torch.cat(parts) if len(parts) > 1 else parts[0].detach()

    return tree_map(read, module.weights)


def _ints(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _step(block: Block, tokens: list[int], hidden: Tensor) -> StepInputs:
    """The inputs for one whole sequence, whose cache is a single page and a single slot."""
    count, cache = len(tokens), block.cache(torch.float32).operands
    every = _ints(*range(count))
    sizes = {name: each.sized({"pages": 1, "page_slots": count, "states": 1}).sizes for name, each in cache.items()}
    return StepInputs(
        tokens=_ints(*tokens),
        hidden=hidden,
        position_table=block.positions.table(every, torch.zeros_like(every)),
        keep=every,
        offset=_ints(0),
        length=_ints(count),
        start=_ints(0),
        cache={name: hidden.new_zeros(each) for name, each in sizes.items()},
        slots=every,
        page_table=_ints(0)[None],
        source=_ints(0),
        save_after=_ints(count)[None],
        save_to=_ints(0)[None],
    )


class _Observer:
    """Stands in for a block's matrix products. It computes them in float32, and records what they are given."""

    def __init__(self, targets: dict[int, Weight]) -> None:
        """`targets` has the weight that each matrix to be quantized is to become, by its tensor's id."""
        self.bodies: dict[Any, Any] = {ops.linear: self._linear, ops.swiglu: self._swiglu}
        self.bodies[ops.routed_experts] = self._experts
        self._targets = targets
        # Matrices that get the same inputs, with the sum of those inputs' outer products: one, or one for each expert.
        self._seen: dict[int, tuple[tuple[Tensor, ...], Tensor]] = {}

    def quantize(self) -> Iterator[tuple[str, Quantized[Tensor]]]:
        """Yield the name and the quantized matrix of each stored tensor."""
        for matrices, moments in self._seen.values():
            parts = [part for matrix in matrices for part in self._targets[id(matrix)].parts]
            rows = torch.cat([matrix.flatten(0, -2) for matrix in matrices])
            each = len(parts) // len(moments)
            for index, (some, of_inputs) in enumerate(zip(rows.chunk(len(moments)), moments, strict=True)):
                assert parts[0].scheme is not None
                whole, first = quantize_for_inputs(some, parts[0].scheme, of_inputs), 0
                for part in parts[index * each : (index + 1) * each]:
                    yield part.name, whole[first : (first := first + part.shape[0])].map(Tensor.clone)

    def _see(self, x: Tensor, *matrices: Tensor, expert: int = 0, experts: int = 1) -> None:
        if (key := id(matrices[0])) in self._targets:
            if key not in self._seen:
                self._seen[key] = matrices, x.new_zeros(experts, x.shape[1], x.shape[1])
            self._seen[key][1][expert].addmm_(x.T, x)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None, columns: int) -> Tensor:
        self._see(x, weight)
        return functional.linear(x, weight.float(), None if bias is None else bias.float())

    def _swiglu(self, x: Tensor, gate: Tensor, up: Tensor, columns: int) -> Tensor:
        self._see(x, gate, up)
        return functional.silu(x @ gate.float().T) * (x @ up.float().T)

    def _experts(self, x: Tensor, gates: Tensor, gate: Tensor, up: Tensor | None, down: Tensor, *rest: Any) -> Tensor:
        """An expert has few of the tokens, so its gate and up matrices are quantized for them all."""
        scales_input, activation = rest[2], Activation(*rest[-5:])
        self._see(x, *(stack for stack in (gate, up) if stack is not None))
        result = torch.zeros_like(x)
        for expert, column in enumerate(gates.T):
            tokens = column.nonzero()[:, 0]
            inside, outside = (column[tokens, None], 1) if scales_input else (1, column[tokens, None])
            rows = x[tokens] * inside
            ups = None if up is None else rows @ up[expert].float().T
            inner = activation(rows @ gate[expert].float().T, ups, expert) * outside
            self._see(inner, down, expert=expert, experts=len(down))
            result.index_add_(0, tokens, inner @ down[expert].float().T)
        return result
