"""OLMo 2 for optimum-ext: Llama with its norms after each layer, and one over all of the queries and of the keys."""

from optimum_ext import modeling, register_architecture

_LAYOUT = modeling.Layout(
    {"self_attn_output_norm": "post_attention_layernorm", "mlp_output_norm": "post_feedforward_layernorm"}
)


@register_architecture("olmo2")
def build(config: modeling.Hyperparameters) -> modeling.Decoder:
    config = config.with_defaults(rms_norm_eps=1e-5)
    heads, head_size = config.integer("num_attention_heads"), modeling.read_head_size(config)
    attention = modeling.read_attention(
        config,
        bias=config.switch("attention_bias"),
        query_norm=modeling.read_norm(config, heads * head_size),
        key_norm=modeling.read_norm(config, config.integer("num_key_value_heads", heads) * head_size),
    )
    norm = modeling.read_norm(config)
    blocks = modeling.read_blocks(config, attention, norm=modeling.Norm(), output_norm=norm)
    return modeling.stack(config, blocks, final_norm=norm, layouts=[_LAYOUT])
