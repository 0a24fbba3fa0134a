"""How much of a model each rank holds, from the axes that its layers declare."""

import math
from dataclasses import dataclass

from ..configs.neuron_config import NeuronConfig
from ..modeling.decoder import AnyStage, Decoder
from ..modeling.layers.attention import Attention
from ..modeling.layers.block import Block
from ..modeling.weights import Weight


def stages_by_rank(decoder: Decoder, pp_degree: int) -> list[list[AnyStage]]:
    """Where the layers don't divide, the earlier pipeline stages take one more."""
    size, more = divmod(len(decoder.blocks), pp_degree)
    ends = [index * size + min(index, more) for index in range(pp_degree + 1)]
    parts: list[list[AnyStage]] = [list(decoder.blocks[ends[index] : ends[index + 1]]) for index in range(pp_degree)]
    parts[0].insert(0, decoder.embedding)
    parts[-1].append(decoder.head)
    return parts


@dataclass(frozen=True)
class Heads:
    """A rank's. All ranks have as many, so that they share a graph: queries are padded, and KV heads are copied."""

    queries: int
    kv: int

    @classmethod
    def of(cls, attention: Attention, tp_degree: int) -> "Heads":
        group = attention.heads // attention.kv_heads
        if (copies := tp_degree // attention.kv_heads) > 0:  # the ranks with one KV head share its queries
            return cls(math.ceil(group / copies), 1)
        kv = math.ceil(attention.kv_heads / tp_degree)
        return cls(kv * group, kv)


def shape_on_rank(weight: Weight, stage: AnyStage, config: NeuronConfig) -> tuple[int, ...]:
    """With its padding."""
    sizes = {}
    if isinstance(stage.layer, Block):
        heads, size = Heads.of(stage.layer.attention, config.tp_degree), stage.layer.attention.head_size
        sizes = {"heads": heads.queries * size, "kv_heads": heads.kv * size}
    split = {"mlp": config.tp_degree, "vocab": config.tp_degree if config.vocab_parallel else 1}
    shapes = [
        [
            sizes.get(axis, math.ceil(size / split.get(axis, 1)))
            for axis, size in zip(part.axes, part.shape, strict=True)
        ]
        for part in weight.parts
    ]
    if weight.stacked:
        return (math.ceil(len(shapes) / config.ep_degree), *shapes[0])
    return (sum(shape[0] for shape in shapes), *shapes[0][1:])
