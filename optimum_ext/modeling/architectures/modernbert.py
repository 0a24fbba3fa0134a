"""ModernBERT: an encoder with RoPE, gated MLPs, norms before its layers, and a window in two layers of three."""

from dataclasses import replace

from ...configs.tasks import (
    FEATURE_EXTRACTION,
    FILL_MASK,
    QUESTION_ANSWERING,
    TEXT_CLASSIFICATION,
    TOKEN_CLASSIFICATION,
)
from ..decoder import Decoder
from ..encoder import BERT_SIZES, Endings, classifier, dense, read_encoder_attention, stack_encoder
from ..hyperparameters import Hyperparameters
from ..layers.attention import Attention
from ..layers.ends import Embedding, MaskedTokenHead
from ..layers.mlp import ACTIVATIONS
from ..layers.norm import LayerNorm, Norm
from ..layers.readout import NamedNorm, Readout
from ..layout import Layout
from ..rope_scaling import with_rope_section
from ..standard import FULL, SLIDING, by_layer_type, read_blocks, read_layers, read_mlp

_DEFAULTS = {"vocab_size": 50368, "intermediate_size": 1152, "num_hidden_layers": 22, "max_position_embeddings": 8192}
_THETAS = {FULL: ("global_rope_theta", 160000.0), SLIDING: ("local_rope_theta", 10000.0)}
_LAYOUT = Layout(
    {
        "embed_tokens": "embeddings.tok_embeddings",
        "embed_norm": "embeddings.norm",
        r"model\.norm": "model.final_norm",
        r"self_attn\.[qkv]_proj": "attn.Wqkv",
        r"self_attn\.o_proj": "attn.Wo",
        "input_layernorm": "attn_norm",
        "(gate|up)_proj": "Wi",
        "down_proj": "Wo",
        "post_attention_layernorm": "mlp_norm",
        r"lm_head\.(dense|norm)": r"head.\1",
        "lm_head": "decoder",
    }
)


def build(config: Hyperparameters) -> Decoder:
    activation = config.choice("hidden_activation", ACTIVATIONS, "gelu")
    config = config.with_defaults(**BERT_SIZES | _DEFAULTS).with_values(hidden_act=activation)
    hidden, period = config.integer("hidden_size"), config.integer("global_attn_every_n_layers", 3)
    norm = LayerNorm(hidden, config.number("norm_eps", 1e-5, or_zero=True), not config.switch("norm_bias"))
    kinds = {
        FULL: _attention(config, FULL, 0),
        SLIDING: _attention(config, SLIDING, config.integer("local_attention", 128) // 2 + 1),
    }
    attention = by_layer_type(config, kinds, [SLIDING if layer % period else FULL for layer in read_layers(config)])
    blocks = read_blocks(config, attention, read_mlp(config, config.switch("mlp_bias")), norm=norm)
    blocks[0] = replace(blocks[0], norm=Norm(), mlp_norms=(norm, Norm()))  # the embedding's norm has just run
    embedding = Embedding(config.integer("vocab_size"), hidden, norm=norm)
    return stack_encoder(config, embedding, blocks, _endings(config, norm), [_LAYOUT], "model", norm)


def _attention(config: Hyperparameters, kind: str, window: int) -> Attention:
    section = Hyperparameters(config.section("rope_parameters")).section(kind) | config.section("rope_scaling")
    config = with_rope_section(config, section).with_values(rope_theta=config.number(*_THETAS[kind]))
    return read_encoder_attention(config, config.switch("attention_bias"), window=window)


def _endings(config: Hyperparameters, norm: LayerNorm) -> Endings:
    activation, bias = config.choice("classifier_activation", ACTIVATIONS, "gelu"), config.switch("classifier_bias")
    first = dense(config, "head.dense", activation, bias), NamedNorm("head.norm", norm)
    pooling = config.choice("classifier_pooling", ("cls", "mean"), "cls")
    head = MaskedTokenHead(config.integer("vocab_size"), norm.size, norm, config.switch("decoder_bias", True))
    return {
        FEATURE_EXTRACTION: lambda: Readout(()),
        TEXT_CLASSIFICATION: lambda: Readout((pooling,), (*first, classifier(config))),
        **dict.fromkeys((TOKEN_CLASSIFICATION, QUESTION_ANSWERING), lambda: Readout((), (*first, classifier(config)))),
        FILL_MASK: lambda: replace(head, activation=activation, dense_bias=bias, dense_norm=norm),
    }
