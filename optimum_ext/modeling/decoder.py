"""A whole model as data: its stages in order, each with the weights that it takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch.utils._pytree import tree_leaves

from ..ops.graph import Weights
from .hyperparameters import Hyperparameters
from .layers.block import Block, Embedding, Head
from .layers.norm import RMSNorm
from .layers.rope import Rope
from .weights import Stored, Weight, declare

Layer = TypeVar("Layer", Embedding, Block, Head)


@dataclass(frozen=True)
class Stage(Generic[Layer]):
    """One call of a graph. Stages with equal layers share the graph."""

    name: str
    layer: Layer
    weights: Weights

    @property
    def declared(self) -> list[Weight]:
        return tree_leaves(self.weights)


AnyStage = Stage[Embedding] | Stage[Block] | Stage[Head]


@dataclass(frozen=True)
class Decoder:
    embedding: Stage[Embedding]
    blocks: tuple[Stage[Block], ...]
    head: Stage[Head]
    rope: Rope
    longest_sequence: int
    # Older transformers saved these, though they follow from the config.
    derived_buffers: tuple[str, ...] = ("*.rotary_emb.inv_freq", "*.rotary_emb.*_cached", "*.causal_mask")

    @property
    def stages(self) -> tuple[AnyStage, ...]:
        return (self.embedding, *self.blocks, self.head)

    def stored_by_stage(self) -> dict[str, list[Stored]]:
        """Each stored tensor once, under the first stage that takes it."""
        owners: dict[Stored, str] = {}
        for stage in self.stages:
            for weight in stage.declared:
                for part in weight.parts:
                    owners.setdefault(part, stage.name)
        by_stage: dict[str, list[Stored]] = {}
        for part, name in owners.items():
            by_stage.setdefault(name, []).append(part)
        return by_stage

    def stored(self) -> list[Stored]:
        return [part for parts in self.stored_by_stage().values() for part in parts]


def stack(config: Hyperparameters, blocks: Sequence[Block], norm: RMSNorm, rope: Rope, longest: int) -> Decoder:
    """Put the blocks between an embedding and a head, under the names that most checkpoints use."""
    axes = {"vocab": config.integer("vocab_size"), "hidden": norm.hidden}
    tied = config.switch("tie_word_embeddings")
    table = declare("model.embed_tokens.weight", "lm_head.weight" if tied else None, **axes)
    output = table if tied else declare("lm_head.weight", **axes)
    return Decoder(
        Stage("embedding", Embedding(axes["vocab"], norm.hidden), {"table": table}),
        tuple(Stage(f"block-{i}", block, block.declare(f"model.layers.{i}")) for i, block in enumerate(blocks)),
        Stage("head", Head(norm, axes["vocab"]), {"norm": norm.declare("model.norm"), "output": {"weight": output}}),
        rope,
        longest,
    )
