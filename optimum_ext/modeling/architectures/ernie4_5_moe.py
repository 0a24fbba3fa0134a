"""ERNIE 4.5 MoE: experts after the first layers, shared ones beside them, and a bias on the choice of experts."""

from dataclasses import dataclass

from torch import Tensor

from ...ops.graph import Weights
from ..decoder import Decoder, PredictionLayer, stack
from ..hyperparameters import Hyperparameters
from ..layers.experts import Choice, Router
from ..layout import STACKED_EXPERTS, Layout
from ..standard import read_blocks, read_layers, read_mixture, read_mlp, read_routing
from ..weights import declare
from .ernie4_5 import DEFAULTS, interleaved_attention

_SIZES = {
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "num_hidden_layers": 28,
    "num_attention_heads": 20,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 1536,
    "moe_num_experts": 64,
    "moe_k": 6,
}
_PARTS = {"enorm": "emb_norm", "hnorm": "hidden_norm", "eh_proj": "linear_proj", r"layers\.0": "block"}
_PREDICTION = {rf"^draft\.{ours}": f"model.mtp_{theirs}.0" for ours, theirs in _PARTS.items()}


@dataclass(frozen=True)
class CorrectedRouter(Router):
    """A router with a correction bias, which takes part in choosing the experts but not in their gates."""

    def declare(self, name: str, hidden: int) -> Weights:
        bias = declare(f"{name}.moe_statics.e_score_correction_bias", float32=True, groups=1, experts=self.experts)
        return super().declare(name, hidden) | {"correction": bias}

    def choose(self, weights: Weights, logits: Tensor) -> Choice:
        gates = logits.softmax(-1)
        return Choice(self.best(gates + weights["correction"], self.top_k), gates)


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**DEFAULTS, **_SIZES)
    config = config.with_aliases(num_local_experts="moe_num_experts").with_fallbacks(num_experts_per_tok="moe_k")
    config.only(moe_gate_act="softmax", moe_norm_gate_logits=True, moe_group_experts=False)
    bias, width = config.switch("use_bias"), config.integer("moe_intermediate_size")
    shared = config.integer("moe_num_shared_experts", 2, least=0)
    router = CorrectedRouter(*read_routing(config), config.number("moe_norm_min", 1e-12))
    mixture = read_mixture(config, router, width, shared=read_mlp(config, bias, shared * width) if shared else None)

    layers, interval = read_layers(config), config.integer("moe_layer_interval", 1)
    first = config.integer("moe_layer_start_index", 1, least=0)
    last = config.integer("moe_layer_end_index", -1, least=-1)
    sparse = [layer for layer in layers[first : None if last < 0 else last + 1] if (layer + 1) % interval == 0]
    mlps = [mixture if layer in sparse else read_mlp(config, bias) for layer in layers]
    return stack(
        config,
        blocks := read_blocks(config, interleaved_attention(config), mlps),
        prediction=PredictionLayer((blocks[0],), _PREDICTION, has_norm=False),
        head_bias=bias,
        layouts=[Layout({r"gate\.moe_statics": "moe_statics"}), STACKED_EXPERTS],
        unused=["*mtp_*"],
    )
