"""RoBERTa, XLM-R and CamemBERT: BERT with other heads, and positions that count on from the padding token's id."""

from ..decoder import Decoder
from ..encoder import (
    BERT_SIZES,
    Endings,
    bert_endings,
    classifier,
    dense,
    read_bert_blocks,
    read_bert_embedding,
    stack_encoder,
)
from ..hyperparameters import Hyperparameters
from ..layout import Layout
from .bert import ENCODER


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(
        **BERT_SIZES | ({"vocab_size": 50265} if config.get("model_type") == "roberta" else {})
    )
    types, padding = config.integer("type_vocab_size", 2), config.integer("pad_token_id", 1, least=0)
    embedding = read_bert_embedding(config, token_types=types, padding_token=padding)
    return stack_encoder(config, embedding, read_bert_blocks(config), endings(config), with_head(ENCODER), "roberta")


def endings(config: Hyperparameters) -> Endings:
    first = dense(config, "classifier.dense", "tanh")
    return bert_endings(config, lambda: (first, classifier(config, "classifier.out_proj")), "gelu")


def with_head(encoder: Layout) -> list[Layout]:
    whole = encoder.then({r"lm_head\.norm": "lm_head.layer_norm", r"lm_head\.weight": "lm_head.decoder.weight"})
    return [whole.then({r"lm_head\.bias": "lm_head.decoder.bias"}), whole]
