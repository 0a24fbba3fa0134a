"""A draft head as a small `Decoder` of its own: a model's multi-token-prediction layer, or an EAGLE-3 head."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch.utils._pytree import tree_map

from ..checkpoint.draft_head import DraftConfig
from ..checkpoint.names import DRAFT_PREFIX
from ..errors import CheckpointError, UnsupportedArchitectureError
from ..ops.graph import Weights
from .decoder import Decoder, Module, ReferenceAdapter
from .hyperparameters import Hyperparameters
from .layers.attention import Attention
from .layers.block import Block
from .layers.drafting import DraftOutput, EagleBlock, EagleInput, PredictionInput
from .layers.linear import declare_linear
from .layout import Layout
from .registry import build_decoder
from .standard import read_norm
from .weights import Weight, declare

_NAME = DRAFT_PREFIX.rstrip(".")
_ANOTHER_MODEL = "It was trained for another model."


def taps_of(model: Decoder, config: DraftConfig) -> tuple[int, ...]:
    count = len(model.blocks)
    if config.kind == "mtp":
        return (count,)
    taps = sorted(config.taps or (2, count // 2, count - 3))
    if taps[0] < 0 or taps[-1] > count:
        raise CheckpointError(f"The draft head reads the layers {taps}, but the model has {count}. {_ANOTHER_MODEL}")
    return tuple(taps)


def build_draft_head(model: Decoder, config: DraftConfig) -> Decoder:
    """Its own tensors' names begin with "draft.". The others are the model's, which it shares."""
    return _prediction_head(model) if config.kind == "mtp" else _eagle_head(model, config)


def _prediction_head(model: Decoder) -> Decoder:
    if (prediction := model.prediction) is None:
        raise UnsupportedArchitectureError(
            "draft_model='mtp' needs a multi-token-prediction layer, which this model's family doesn't have. Name an "
            "EAGLE-3 head or a smaller model, or use speculation_length alone."
        )
    embedding, head, shared = model.embedding, model.head.layer, model.head.weights
    first = PredictionInput(**vars(embedding.layer), width=head.hidden, input_norm=head.norm, final_norm=head.norm)
    weights = embedding.weights | first.declare_own(_NAME) | {"final_norm": shared["norm"]}
    own_norm = {"norm": head.norm.declare(f"{_NAME}.norm")} if prediction.has_norm else {}
    layouts = [replace(layout, renames={**prediction.renames, **layout.renames}) for layout in model.layouts]
    return _head(model, (first, weights), prediction.blocks, (DraftOutput(**vars(head)), shared | own_norm), layouts)


def _eagle_head(model: Decoder, config: DraftConfig) -> Decoder:
    values = Hyperparameters(config.layer).with_defaults(model_type="llama", num_hidden_layers=1)
    values.choice("model_type", ("llama", "qwen3"))
    decoder, target, taps = build_decoder(values), model.embedding.layer, len(model.taps)
    hidden, vocabulary = decoder.embedding.layer.hidden, decoder.embedding.layer.vocabulary
    expected, tokens = config.target_hidden_size or hidden, config.tokens or range(vocabulary)
    if expected != target.hidden or hidden > taps * expected or (hidden != expected and not config.has_embedding):
        raise CheckpointError(
            f"The draft head is for a hidden size of {expected}, but the model's is {target.hidden}. {_ANOTHER_MODEL}"
        )
    if vocabulary != target.vocabulary or max(tokens) >= vocabulary:
        raise CheckpointError(
            f"The draft head is for {max(vocabulary, max(tokens) + 1):,} tokens, but the model has "
            f"{target.vocabulary:,}. {_ANOTHER_MODEL}"
        )
    names = [f"fc_norm.{tap}" for tap in range(taps)] if config.fc_norm else ["input_norm"] * config.norm_before_fc
    norm = read_norm(values, expected * (1 if config.fc_norm else taps))
    first = EagleInput(vocabulary, hidden, width=taps * expected, input_norm=norm, norm_names=tuple(names))
    table = declare(f"{_NAME}.embed_tokens.weight", vocab=vocabulary, hidden=hidden)
    weights = first.declare_own(_NAME) | {"table": table if config.has_embedding else model.embedding.weights["table"]}
    blocks = [module.layer for module in decoder.blocks]
    blocks[0] = EagleBlock(**vars(blocks[0]), norm_before_residual=config.norm_before_residual)
    last = DraftOutput(len(tokens), hidden, decoder.head.layer.norm, feeds_normed=config.norm_output)
    output = declare_linear(f"{_NAME}.lm_head", False, vocab=len(tokens), hidden=hidden)
    if not config.has_output and hidden == target.hidden:
        output = {"weight": model.head.weights["output"]["weight"]}
    ending = {"norm": last.norm.declare(f"{_NAME}.norm"), "output": output}
    return _with_fixed_names(_head(model, (first, weights), blocks, (last, ending), model.layouts))


def _head(
    model: Decoder,
    first: tuple[Any, Weights],
    blocks: Sequence[Block],
    last: tuple[Any, Weights],
    layouts: Sequence[Layout],
) -> Decoder:
    reach = [attention.window or attention.chunk for attention in model.attentions.values()]
    if reach and all(reach):  # the head's KV lies in the model's pages, and so goes when they do
        blocks = [_within(block, min(reach)) for block in blocks]
    return Decoder(
        Module(f"{_NAME}-embedding", *first),
        tuple(Module(f"{_NAME}-block-{i}", each, each.declare(f"{_NAME}.layers.{i}")) for i, each in enumerate(blocks)),
        Module(f"{_NAME}-head", *last),
        model.longest_sequence,
        tuple(layouts),
        ("*",),
        ReferenceAdapter(),
    )


def _within(block: Block, window: int) -> Block:
    if not isinstance(block.mixer, Attention):
        return block
    return replace(block, mixer=replace(block.mixer, window=min(block.mixer.window or window, window)))


def _with_fixed_names(head: Decoder) -> Decoder:
    """The head's tensors come from other files than the model's, so the model's layouts don't rename them."""

    def of_weight(weight: Weight) -> Weight:
        parts = (replace(part, keeps_name=part.name.startswith(DRAFT_PREFIX)) for part in weight.parts)
        return replace(weight, parts=tuple(parts))

    first, *blocks, last = (replace(each, weights=tree_map(of_weight, each.weights)) for each in head.modules)
    return replace(head, embedding=first, blocks=tuple(blocks), head=last)
