"""DistilBERT: BERT under other names, with no token types and no pooler."""

from ...configs.tasks import FEATURE_EXTRACTION
from ..decoder import Decoder
from ..encoder import bert_endings, classifier, dense, read_bert_blocks, read_bert_embedding, stack_encoder
from ..hyperparameters import Hyperparameters
from ..layers.mlp import ACTIVATIONS
from ..layers.readout import Readout
from ..layout import Layout

_DEFAULTS = {
    "vocab_size": 30522,
    "dim": 768,
    "hidden_dim": 3072,
    "n_layers": 6,
    "n_heads": 12,
    "max_position_embeddings": 512,
}
_KEYS = {"hidden_size": "dim", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"}
_LAYOUT = Layout(
    {
        "embed_tokens": "embeddings.word_embeddings",
        "embed_positions": "embeddings.position_embeddings",
        "embed_norm": "embeddings.LayerNorm",
        r"model\.layers": "model.transformer.layer",
        r"self_attn\.([qkv])_proj": r"attention.\1_lin",
        r"self_attn\.o_proj": "attention.out_lin",
        "input_layernorm": "sa_layer_norm",
        r"mlp\.up_proj": "ffn.lin1",
        r"mlp\.down_proj": "ffn.lin2",
        "post_attention_layernorm": "output_layer_norm",
        r"lm_head\.dense": "vocab_transform",
        r"lm_head\.norm": "vocab_layer_norm",
        "lm_head": "vocab_projector",
    }
)


def build(config: Hyperparameters) -> Decoder:
    activation = config.choice("activation", ACTIVATIONS, "gelu")
    config = config.with_defaults(**_DEFAULTS).with_fallbacks(**_KEYS).with_aliases(intermediate_size="hidden_dim")
    config = config.with_values(hidden_act=activation, layer_norm_eps=1e-12)
    first = dense(config, "pre_classifier", "relu")
    endings = {
        **bert_endings(config, lambda: (first, classifier(config)), activation),
        FEATURE_EXTRACTION: lambda: Readout(()),
    }
    return stack_encoder(
        config, read_bert_embedding(config), read_bert_blocks(config), endings, [_LAYOUT], "distilbert"
    )
