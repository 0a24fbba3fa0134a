"""MPNet: RoBERTa with no token types, and a bias on the scores by the distance to each key."""

from ..decoder import Decoder
from ..encoder import BERT_SIZES, read_bert_blocks, read_bert_embedding, stack_encoder
from ..hyperparameters import Hyperparameters
from ..layers.bidirectional import DistanceBuckets
from . import roberta
from .bert import ENCODER

_BUCKETS = 32  # transformers uses so many, whatever the size of the table
_ENCODER = ENCODER.then(
    {
        r"attention\.self\.([qkv])[a-z]+": r"attention.attn.\1",
        r"attention\.output\.dense": "attention.attn.o",
        r"attention\.output\.LayerNorm": "attention.LayerNorm",
        "relative_attention_bias": "encoder.relative_attention_bias",
    }
)


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**BERT_SIZES | {"vocab_size": 30527})
    config.only(relative_attention_num_buckets=_BUCKETS)
    embedding, blocks = (
        read_bert_embedding(config, padding_token=1),
        read_bert_blocks(config, DistanceBuckets(_BUCKETS)),
    )
    return stack_encoder(config, embedding, blocks, roberta.endings(config), roberta.with_head(_ENCODER), "mpnet")
