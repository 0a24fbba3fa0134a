"""Ministral 3: Mistral with YaRN, whose queries grow with the logarithm of the position past the original length."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..decoder import Decoder, stack
from ..hyperparameters import Hyperparameters
from ..layers.positions import Encoded, Rope
from ..rope_scaling import ORIGINAL, read_rope, rope_section, with_default_rope
from ..standard import LLAMA_SIZES, read_attention, read_blocks, read_head_size

_DEFAULTS = LLAMA_SIZES | {
    "vocab_size": 131072,
    "intermediate_size": 14336,
    "num_hidden_layers": 34,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
}
_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16, ORIGINAL: 16384, "mscale": 1, "mscale_all_dim": 1}


@dataclass(frozen=True, eq=False)
class RopeWithGain(Rope):
    """RoPE, which also scales the queries by 1 + `growth` * ln(1 + the whole periods before the token)."""

    growth: float = field(default=0.0, repr=False)
    period: int = field(default=1, repr=False)

    @property
    def table_shape(self) -> tuple[int | str, ...]:
        return ("tokens", 3, self.size // 2)

    def table(self, positions: Tensor, regimes: Tensor) -> Tensor:
        gains = 1 + self.growth * (positions // self.period).float().log1p()
        return torch.cat((super().table(positions, regimes), gains[:, None, None].expand(-1, 1, self.size // 2)), dim=1)

    def __call__(self, queries: Tensor, keys: Tensor | None, table: Tensor) -> Encoded:
        return super().__call__(queries * table[:, 2:, :1], keys, table)


def build(config: Hyperparameters) -> Decoder:
    config = with_default_rope(config.with_defaults(**_DEFAULTS), _ROPE | {"llama_4_scaling_beta": 0.1})
    options = Hyperparameters(rope_section(config))
    growth = options.number("llama_4_scaling_beta", 0, or_zero=True)
    period = config.integer(ORIGINAL, options.get(ORIGINAL)) if growth else 1
    rope = RopeWithGain(**vars(read_rope(config, read_head_size(config))), growth=growth, period=period)
    attention = read_attention(config, positions=rope, window=config.integer("sliding_window", 0, least=0))
    return stack(config, read_blocks(config, attention))
