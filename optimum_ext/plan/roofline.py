"""The most speed that Neuron's published figures allow a plan."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from ..configs.target import CHIPS
from ..modeling.decoder import AnyStage
from ..modeling.layers.block import Block
from ..modeling.layers.experts import Mixture
from ..modeling.weights import Weight
from .plan import Plan
from .sizing import page_bytes, ranks_per_chip


@dataclass(frozen=True)
class Roofline:
    """No run is faster. Collectives, padding and the host's time are left out."""

    prompt_tokens: int
    first_token_seconds: float
    seconds_between_tokens: float  # of one sequence alone
    tokens_per_second: float  # with batch_size sequences


def roofline(plan: Plan, prompt_tokens: int) -> Roofline:
    config, rows = plan.config, plan.config.batch_size
    chunks = math.ceil(prompt_tokens / config.chunk_size)  # of which each pipeline stage can work on one
    first = _pass_seconds(plan, 1, prompt_tokens, 0) / min(chunks, config.pp_degree)
    alone, together = (_pass_seconds(plan, count, 1, prompt_tokens) for count in (1, rows))
    # Pipeline stages can each work on a part of the batch.
    part, idle = max(rows / config.pp_degree, 1), max(1, config.pp_degree / rows)
    overlapped = _pass_seconds(plan, part, 1, prompt_tokens) * idle
    return Roofline(prompt_tokens, first, alone, rows / min(together, overlapped))


def _pass_seconds(plan: Plan, rows: float, tokens: int, earlier: int) -> float:
    """Each weight that is needed is read once, and so is the KV. Arithmetic and reading overlap perfectly."""
    config, chip = plan.config, CHIPS[str(plan.config.target)]
    flops, read = map(sum, zip(*_costs(plan, rows, tokens, earlier), strict=True))
    return max(flops / chip.flops, read / chip.bandwidth) * ranks_per_chip(config)


def _costs(plan: Plan, rows: float, tokens: int, earlier: int) -> Iterator[tuple[float, float]]:
    """A rank's arithmetic and bytes read, through all pipeline stages."""
    decoder = plan.shard
    for stage in decoder.stages[1:]:
        layer = stage.layer
        # Only the last tokens reach the head, or the last block's MLP.
        late = stage.declared if stage is decoder.head else _mlp_of(stage) if stage is decoder.blocks[-1] else []
        for weight in stage.declared:
            used = float(math.prod(weight.shape))
            if weight.stacked and isinstance(layer, Block) and isinstance(layer.mlp, Mixture):
                used *= layer.mlp.router.top_k / layer.mlp.router.experts  # at best, all tokens choose alike
            count = rows * (1 if weight in late else tokens) * weight.is_matrix
            yield 2 * used * count, used / math.prod(weight.shape) * plan.operand(weight).nbytes
        if isinstance(layer, Block):
            attention, ends = layer.attention, torch.arange(earlier + 1, earlier + tokens + 1, device="cpu")
            seen = (ends - 1) % attention.chunk + 1 if attention.chunk else ends
            seen = seen.clamp(max=attention.window) if attention.window else seen
            width = attention.heads * attention.head_size
            yield (
                4 * rows * int(seen.sum()) * width,
                rows * int(seen[-1]) * page_bytes(plan, stage) / plan.config.pa_block_size,
            )


def _mlp_of(stage: AnyStage) -> list[Weight]:
    return replace(stage, weights=stage.weights["mlp"]).declared
