"""Granite MoE: Granite with experts, which the checkpoint stacks."""

from ..decoder import Decoder
from ..hyperparameters import Hyperparameters
from ..layers.experts import RENORMALISED, Router
from ..layout import STACKED_EXPERTS, Layout
from ..standard import LLAMA_SIZES, read_mixture, read_routing
from .granite import build_around

_MOE = {r"\.mlp\.": ".block_sparse_moe."}
LAYOUTS = (
    Layout(
        {
            r"experts\.\d+\.(gate|up)_proj": "input_linear",
            r"experts\.\d+\.down_proj": "output_linear",
            r"\.gate\.": ".router.layer.",
            **_MOE,
        }
    ),
    STACKED_EXPERTS.then({r"\.gate\.": ".router.", **_MOE}),
)


def build(config: Hyperparameters) -> Decoder:
    config = config.with_defaults(**LLAMA_SIZES, num_local_experts=8, num_experts_per_tok=2)
    router = Router(*read_routing(config), RENORMALISED)
    return build_around(config, read_mixture(config, router), layouts=LAYOUTS)
