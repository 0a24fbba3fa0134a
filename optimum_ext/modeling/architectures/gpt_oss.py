"""gpt-oss: attention sinks, short windows in every other layer, and experts with biases and a clipped SwiGLU."""

from dataclasses import dataclass, replace

from torch import Tensor

from ...ops.experts import CLIPPED_SWIGLU, Activation
from ...ops.graph import Weights
from ..decoder import Decoder, stack
from ..hyperparameters import Hyperparameters
from ..layers.experts import RENORMALISED, Choice, Mixture, Router
from ..layout import STACKED_EXPERTS
from ..rope_scaling import ORIGINAL, with_default_rope
from ..standard import read_attention, read_blocks, read_layers, read_routing, sliding_where
from ..weights import declare

_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "sliding_window": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
}
_ROPE = {"rope_type": "yarn", "factor": 32, "truncate": False, ORIGINAL: 4096}
_LAYOUT = STACKED_EXPERTS.then(
    {
        r"experts\.\d+\.(gate|up)_proj\.bias": "experts.gate_up_proj_bias",
        "down_biases": "experts.down_proj_bias",
        r"\.gate\.": ".router.",
    }
)


@dataclass(frozen=True)
class BiasedRouter(Router):
    def declare(self, name: str, hidden: int) -> Weights:
        return super().declare(name, hidden) | {"bias": declare(f"{name}.bias", float32=True, experts=self.experts)}

    def choose(self, weights: Weights, logits: Tensor) -> Choice:
        return super().choose(weights, logits + weights["bias"])


def build(config: Hyperparameters) -> Decoder:
    config = with_default_rope(config.with_defaults(**_DEFAULTS), _ROPE)
    attention = read_attention(config, config.switch("attention_bias", True), has_sinks=True)
    window = config.integer("sliding_window", 0, least=0)
    attentions = sliding_where(config, attention, window, [layer % 2 == 0 for layer in read_layers(config)])
    activation = Activation(CLIPPED_SWIGLU, config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7))
    router, width = BiasedRouter(*read_routing(config), RENORMALISED), config.integer("intermediate_size")
    mixture = Mixture(attention.hidden, width, router, activation=activation, bias=True)
    layout = replace(_LAYOUT, transposed=r"\.experts\.", interleaved={"gate_up_proj": width})
    return stack(config, read_blocks(config, attentions, mixture), layouts=[layout])
