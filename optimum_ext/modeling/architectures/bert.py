"""BERT: an encoder with learned positions and token types, and a LayerNorm after each sum."""

from ..decoder import Decoder
from ..encoder import BERT_SIZES, bert_endings, classifier, dense, read_bert_blocks, read_bert_embedding, stack_encoder
from ..hyperparameters import Hyperparameters
from ..layers.mlp import ACTIVATIONS
from ..layout import Layout

ENCODER = Layout(
    {
        "embed_tokens": "embeddings.word_embeddings",
        "embed_positions": "embeddings.position_embeddings",
        "embed_types": "embeddings.token_type_embeddings",
        "embed_norm": "embeddings.LayerNorm",
        r"model\.layers": "model.encoder.layer",
        r"self_attn\.q_proj": "attention.self.query",
        r"self_attn\.k_proj": "attention.self.key",
        r"self_attn\.v_proj": "attention.self.value",
        r"self_attn\.o_proj": "attention.output.dense",
        "input_layernorm": "attention.output.LayerNorm",
        r"mlp\.up_proj": "intermediate.dense",
        r"mlp\.down_proj": "output.dense",
        "post_attention_layernorm": "output.LayerNorm",
    }
)
_WHOLE = ENCODER.then(
    {
        r"lm_head\.dense": "cls.predictions.transform.dense",
        r"lm_head\.norm": "cls.predictions.transform.LayerNorm",
        "lm_head": "cls.predictions.decoder",
    }
)


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**BERT_SIZES)
    embedding = read_bert_embedding(config, token_types=config.integer("type_vocab_size", 2))
    pooler, activation = dense(config, "model.pooler.dense", "tanh"), config.choice("hidden_act", ACTIVATIONS, "gelu")
    endings = bert_endings(config, lambda: (pooler, classifier(config)), activation)
    layouts = [_WHOLE, _WHOLE.then({r"decoder\.bias": "bias"})]
    return stack_encoder(config, embedding, read_bert_blocks(config), endings, layouts, "bert")
