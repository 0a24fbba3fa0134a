"""`stack_encoder`, which makes an encoder of blocks, and the parts that BERT's relatives share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..configs.tasks import (
    FEATURE_EXTRACTION,
    FILL_MASK,
    QUESTION_ANSWERING,
    TEXT_CLASSIFICATION,
    TOKEN_CLASSIFICATION,
)
from .decoder import Decoder, Ending, Module, ReferenceAdapter
from .hyperparameters import Hyperparameters
from .layers.bidirectional import BidirectionalAttention
from .layers.block import Block
from .layers.ends import Embedding, HiddenStates, MaskedTokenHead
from .layers.mlp import ACTIVATIONS, MLP
from .layers.norm import LayerNorm, Norm
from .layers.positions import NO_POSITIONS, Positions
from .layers.readout import Dense, Readout, ReadoutLayer
from .layout import Layout
from .standard import read_attention, read_blocks
from .tasks import count_labels

Endings = Mapping[str, Callable[[], Ending]]

BERT_SIZES = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
}
_BUFFERS = ("*embeddings.position_ids", "*embeddings.token_type_ids")
_FROM_TENSORFLOW = {r"LayerNorm\.weight": "LayerNorm.gamma", r"LayerNorm\.bias": "LayerNorm.beta"}


def read_layer_norm(config: Hyperparameters) -> LayerNorm:
    return LayerNorm(config.integer("hidden_size"), config.number("layer_norm_eps", 1e-12, or_zero=True))


def read_encoder_attention(config: Hyperparameters, bias: bool, **fields: Any) -> BidirectionalAttention:
    if config.integer("hidden_size") % (heads := config.integer("num_attention_heads")):
        config.reject("hidden_size", f"a multiple of the {heads} heads")
    config = config.with_values(num_key_value_heads=None, head_dim=None)
    return BidirectionalAttention.like(read_attention(config, bias, **fields))


def read_bert_blocks(config: Hyperparameters, positions: Positions = NO_POSITIONS) -> list[Block]:
    config.only(is_decoder=False, add_cross_attention=False, position_embedding_type="absolute")
    activation = config.choice("hidden_act", ACTIVATIONS, "gelu")
    mlp = MLP(config.integer("hidden_size"), config.integer("intermediate_size"), activation, bias=True)
    attention = read_encoder_attention(config, True, positions=positions)
    return read_blocks(config, attention, mlp, norm=read_layer_norm(config), is_post_norm=True)


def read_bert_embedding(config: Hyperparameters, **fields: Any) -> Embedding:
    sizes = config.integer("vocab_size"), config.integer("hidden_size")
    positions, norm = config.integer("max_position_embeddings"), read_layer_norm(config)
    return Embedding(*sizes, learned_positions=positions, norm=norm, **fields)


def dense(config: Hyperparameters, name: str, activation: str, bias: bool = True) -> Dense:
    return Dense(name, hidden := config.integer("hidden_size"), hidden, bias, activation)


def classifier(config: Hyperparameters, name: str = "classifier") -> Dense:
    return Dense(name, config.integer("hidden_size"), count_labels(config))


def bert_endings(config: Hyperparameters, sentence: Callable[[], Sequence[ReadoutLayer]], activation: str) -> Endings:
    """`sentence` gives the layers that classify the first token, and `activation` is the masked tokens' head's."""
    vocabulary, hidden, norm = config.integer("vocab_size"), config.integer("hidden_size"), read_layer_norm(config)
    pooler = dense(config, "model.pooler.dense", "tanh")
    return {
        FEATURE_EXTRACTION: lambda: Readout(("cls",), (pooler,), is_optional=True),
        TEXT_CLASSIFICATION: lambda: Readout(("cls",), tuple(sentence())),
        TOKEN_CLASSIFICATION: lambda: Readout((), (classifier(config),)),
        QUESTION_ANSWERING: lambda: Readout((), (Dense("qa_outputs", hidden, 2),)),
        FILL_MASK: lambda: MaskedTokenHead(vocabulary, hidden, Norm(), True, activation=activation, dense_norm=norm),
    }


def stack_encoder(
    config: Hyperparameters,
    embedding: Embedding,
    blocks: Sequence[Block],
    endings: Endings,
    layouts: Sequence[Layout],
    prefix: str,
    final_norm: Norm = Norm(),  # noqa: B008  (frozen)
) -> Decoder:
    """`layouts` leave "model." before the encoder's own tensors. A checkpoint has `prefix` there, or nothing."""
    head, is_tied = HiddenStates(embedding.hidden, final_norm), config.switch("tie_word_embeddings", True)
    layouts = [layout.then({r"\Amodel\.": start}) for start in (f"{prefix}.", "") for layout in layouts]
    if (longest := config.integer("max_position_embeddings") - embedding.first_position) < 1:
        config.reject("max_position_embeddings", f"above the {embedding.first_position} that come before a text's")
    return Decoder(
        Module("embedding", embedding, embedding.declare("lm_head.weight" if is_tied else None)),
        tuple(Module(f"block-{i}", block, block.declare(f"model.layers.{i}")) for i, block in enumerate(blocks)),
        Module("head", head, head.declare()),
        max(longest, *(block.positions.longest for block in blocks)),
        (*layouts, *(layout.then(_FROM_TENSORFLOW) for layout in layouts)),
        _BUFFERS,
        ReferenceAdapter(),
        FEATURE_EXTRACTION,
        endings,
    )


def bidirectional(decoder: Decoder, window: Callable[[int], int]) -> Decoder:
    """A language model's blocks as an encoder's. `window` gives each layer's from its causal one."""
    blocks = []
    for module in decoder.blocks:
        attention = BidirectionalAttention.like(module.layer.mixer)  # type: ignore[arg-type]
        attention = replace(attention, window=attention.window and window(attention.window))
        blocks.append(replace(module, layer=replace(module.layer, mixer=attention)))
    return replace(decoder, blocks=tuple(blocks), task=FEATURE_EXTRACTION)
