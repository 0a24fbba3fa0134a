"""`Decoder`: a whole model as a description of its layers and weights, and `stack`, which makes one."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Generic, TypeVar

from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..configs.tasks import TEXT_GENERATION
from ..errors import UnsupportedArchitectureError
from ..ops.graph import Weights
from .hyperparameters import Hyperparameters
from .layers.attention import Attention
from .layers.bidirectional import BidirectionalAttention
from .layers.block import Block
from .layers.ends import Embedding, Head, HiddenStates, MaskedTokenHead
from .layers.experts import Mixture, Router
from .layers.norm import Norm
from .layers.positions import Positions
from .layers.readout import Readout
from .layout import STACKED_EXPERTS, Layout, with_other_prefixes
from .weights import Group, StoredTensor, Weight


@dataclass(frozen=True)
class ReferenceAdapter:
    """What it takes for transformers to compute the same model, as the reference of `verify`."""

    # Options of this config.json that transformers passes over. With any, it is no reference.
    ignores: tuple[str, ...] = ()
    # Adapts config.json, for a sequence of this many tokens.
    config: Callable[[dict[str, Any], int], dict[str, Any]] = lambda values, length: values
    # Adapts a tensor, given its name in the checkpoint.
    tensor: Callable[[str, Tensor], Tensor] = lambda name, tensor: tensor


Layer = TypeVar("Layer")

# Older transformers saved these, though they follow from the config.
_DERIVED_BUFFERS = ("*.rotary_emb.inv_freq", "*.rotary_emb.*_cached", "*.causal_mask")


@dataclass(frozen=True)
class Module(Generic[Layer]):
    """A layer with its weights, which is one call of a graph. Modules whose layers have the same repr share it."""

    name: str
    layer: Layer
    weights: Weights

    @property
    def declared(self) -> list[Weight]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Weight)]

    @property
    def leaves(self) -> list[Weight | Group]:
        """The weights and groups that the module's graph takes before its inputs."""
        return tree_leaves(self.weights)


AnyModule = Module[Any]


Ending = Readout | MaskedTokenHead


@dataclass(frozen=True)
class Vision:
    """How a language model takes an image: as features from a tower, in place of a run of `token`."""

    token: int
    looked_up: int  # the id that the embedding's tables are given in that token's place
    depths: int = 1  # of features. The first replace the embeddings, and each later one is added after a block
    looks_ahead: frozenset[int] = frozenset()  # the blocks in which an image's tokens all see each other
    has_grid: bool = False  # an image's tokens have positions by row and column, and the text goes on from the largest


@dataclass(frozen=True)
class PredictionLayer:
    """A family's multi-token-prediction layer, which draft_model="mtp" runs as a draft head."""

    blocks: tuple[Block, ...]
    # To the checkpoint's names, from draft.enorm, draft.hnorm, draft.eh_proj, draft.layers.N and draft.norm.
    renames: Mapping[str, str]
    has_norm: bool = True  # or else it ends with the model's final norm


@dataclass(frozen=True)
class Decoder:
    """A stack of blocks between an embedding and a head. An encoder is one too, whose attention sees both ways."""

    embedding: Module[Embedding]
    blocks: tuple[Module[Block], ...]
    head: Module[Head] | Module[HiddenStates]
    longest_sequence: int
    layouts: tuple[Layout, ...]  # that a checkpoint may have
    unused: tuple[str, ...]  # globs for a checkpoint's tensors that are passed over
    reference_adapter: ReferenceAdapter
    task: str = TEXT_GENERATION
    # How the family's other tasks end, where that differs from a language model's. `with_task` picks among them.
    endings: Mapping[str, Callable[[], Ending]] = field(default_factory=dict)
    readout: Module[Readout] | None = None  # the task's result, from the head's hidden states
    pooler: Module[Readout] | None = None  # BERT's pooler_output, beside them
    vision: Vision | None = None  # how it takes images
    prediction: PredictionLayer | None = None
    taps: tuple[int, ...] = ()  # the blocks whose inputs a draft head reads. The one after the last stands for the head

    @property
    def modules(self) -> tuple[AnyModule, ...]:
        """The modules that are graphs."""
        return (self.embedding, *self.blocks, self.head)

    @property
    def readouts(self) -> list[Module[Readout]]:
        return [module for module in (self.readout, self.pooler) if module]

    @property
    def has_logits(self) -> bool:
        """Whether the head gives logits over the vocabulary, and not hidden states."""
        return isinstance(self.head.layer, Head)

    @property
    def outputs(self) -> int:
        """The width of what the head gives for a token."""
        head = self.head.layer
        return head.vocabulary if isinstance(head, Head) else head.hidden

    @property
    def is_bidirectional(self) -> bool:
        return any(isinstance(attention, BidirectionalAttention) for attention in self.attentions.values())

    @property
    def long_beyond(self) -> int | None:
        """The length past which every position of a sequence is encoded differently, as under LongRoPE."""
        return next(filter(None, (module.layer.positions.long_beyond for module in self.blocks)), None)

    @property
    def tied(self) -> StoredTensor | None:
        """The embedding's table, if it is the head's matrix too."""
        return next((part for weight in self.embedding.declared for part in weight.parts if part.tied_name), None)

    @property
    def position_encodings(self) -> list[Positions]:
        """The blocks' distinct position encodings."""
        return list(dict.fromkeys(module.layer.positions for module in self.blocks))

    @property
    def attentions(self) -> dict[int, Attention]:
        """Each attention layer, by the index of its block."""
        mixers = enumerate(module.layer.mixer for module in self.blocks)
        return {index: mixer for index, mixer in mixers if isinstance(mixer, Attention)}

    @property
    def last_cut(self) -> int:
        """The last block that a pipeline stage may begin with: layers that share KV must be in one stage."""
        sources = (layer.kv_source for layer in self.attentions.values() if layer.kv_source is not None)
        return min(sources, default=len(self.blocks) - 1)

    @property
    def routers(self) -> dict[int, Router]:
        """Each mixture of experts' router, by the index of its block."""
        mlps = enumerate(module.layer.mlp for module in self.blocks)
        return {index: mlp.router for index, mlp in mlps if isinstance(mlp, Mixture)}

    @property
    def assignments_per_token(self) -> int:
        return sum(router.top_k for router in self.routers.values())

    def expert_share(self, capacity_factor: float) -> Fraction:
        """The share of a prompt's tokens that an expert takes. It is exact: as floats, 10 * 1.1 rounds up to 12."""
        router = next(iter(self.routers.values()))
        return Fraction(repr(capacity_factor)) * router.top_k / router.experts

    def expert_capacity(self, capacity_factor: float) -> Callable[[int], int]:
        """A function from a row's length to the number of its tokens that one expert takes."""
        share = min(self.expert_share(capacity_factor), Fraction(1))
        return lambda tokens: math.ceil(tokens * share)

    def stored_by_module(self) -> dict[str, list[StoredTensor]]:
        """Each stored tensor once, under the first module that takes it."""
        owners: dict[StoredTensor, str] = {}
        for module in (*self.modules, *self.readouts):
            for weight in module.declared:
                for part in weight.parts:
                    if not part.is_calibrated:
                        owners.setdefault(part, module.name)
        by_module: dict[str, list[StoredTensor]] = {}
        for part, name in owners.items():
            by_module.setdefault(name, []).append(part)
        return by_module

    def stored(self) -> list[StoredTensor]:
        return [part for parts in self.stored_by_module().values() for part in parts]

    @property
    def calibrated(self) -> list[StoredTensor]:
        """The tensors of the static KV scales, if the model has any."""
        weights = (weight for module in self.blocks for weight in module.declared)
        return list(dict.fromkeys(part for weight in weights for part in weight.parts if part.is_calibrated))


def stack(
    config: Hyperparameters,
    blocks: Sequence[Block],
    *,
    final_norm: Norm | None = None,
    embedding_scale: float = 1.0,
    learned_positions: bool = False,
    head_bias: bool = False,
    logit_scale: float = 1.0,
    logit_softcap: float | None = None,
    layouts: Sequence[Layout] = (Layout(), STACKED_EXPERTS),
    unused: Sequence[str] = (),
    reference_adapter: ReferenceAdapter | None = None,
    prediction: PredictionLayer | None = None,
) -> Decoder:
    """Put the blocks between an embedding and a head. The final norm is by default of the kind that the blocks have."""
    if len(thresholds := {block.positions.long_beyond for block in blocks} - {None}) > 1:
        raise UnsupportedArchitectureError(
            f"config.json gives its layers' LongRoPE different original_max_position_embeddings, {thresholds}, but "
            "only one for all layers is supported."
        )
    vocabulary, hidden = config.integer("vocab_size"), blocks[0].hidden
    positions = config.integer("max_position_embeddings", 2048)
    embedding = Embedding(vocabulary, hidden, embedding_scale, positions if learned_positions else 0)
    head = Head(vocabulary, hidden, final_norm or blocks[0].norm, head_bias, logit_scale, logit_softcap)
    tied, output = config.switch("tie_word_embeddings"), head.declare()
    tables = embedding.declare("lm_head.weight" if tied else None)
    if tied:
        output["output"]["weight"] = tables["table"]
    return Decoder(
        Module("embedding", embedding, tables),
        tuple(Module(f"block-{i}", block, block.declare(f"model.layers.{i}")) for i, block in enumerate(blocks)),
        Module("head", head, output),
        max(positions, *(block.positions.longest for block in blocks)),
        with_other_prefixes(layouts),
        (*_DERIVED_BUFFERS, *unused),
        reference_adapter or ReferenceAdapter(),
        prediction=prediction,
    )
