"""For each model: what a token costs, whom we are compared with, and our targets."""

from argparse import ArgumentParser
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Shape(NamedTuple):
    """A Llama's sizes, under the names that its config gives them."""

    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int


@dataclass(frozen=True)
class Targets:
    ratios: dict[str, float]  # to the fastest peer, for each workload that has a target
    max_share_of_limit: float | None = None
    max_kl: float | None = None


@dataclass(frozen=True)
class Model:
    name: str
    id: str  # on the Hub, or a description if the weights are random
    architecture: str
    ordinary_tokens: range  # the vocabulary without its special tokens
    parameters: int
    head_parameters: int  # which the embedding shares
    # Two operations a weight used. Prefill applies the head to its last token only, decode to every token.
    prefill_operations: float
    decode_operations: float
    kv_values_a_token: int
    peers: tuple[str, ...]
    targets: dict[str, Targets]  # by weight format
    sensitive_parameters: int = 0  # of q, k, v and the last dense MLP, which int4 leaves in 8 bits
    expert_parameters: int = 0
    share_of_experts_a_token: float = 1.0
    random_shape: Shape | None = None

    def expert_parameters_read(self, rows: int) -> float:
        """The experts' parameters that a decode step reads on average, if rows pick evenly and independently."""
        return self.expert_parameters * (1 - (1 - self.share_of_experts_a_token) ** rows)

    def checkpoint(self) -> Path:
        # Late, since the peers' environments lack our package.
        from optimum_ext.checkpoint.location import Location
        from optimum_ext.checkpoint.names import SMALL_FILES
        from optimum_ext.configs.loading import LoadOptions

        return Location(self.id, LoadOptions(), [*SMALL_FILES, "model.safetensors"]).folder


SMOLLM2 = Model(
    name="smollm2",
    id="HuggingFaceTB/SmolLM2-360M-Instruct",
    architecture="LlamaForCausalLM",
    ordinary_tokens=range(17, 49_152),
    parameters=361_821_120,
    head_parameters=49_152 * 960,
    prefill_operations=0.63e9,
    decode_operations=0.72e9,
    kv_values_a_token=32 * 2 * 5 * 64,  # layers, keys and values, heads, head size
    peers=("openvino", "llama.cpp", "ik_llama.cpp", "transformers"),
    targets={
        "bf16": Targets({"prefill": 1.3, "decode": 1.6, "batch_16": 1.7}, max_share_of_limit=0.85, max_kl=0.002),
        "int8": Targets({"prefill": 1.6, "decode": 1.5, "batch_16": 1.8}, max_share_of_limit=0.85, max_kl=0.006),
        "int4": Targets({"prefill": 1.8, "decode": 1.6, "batch_16": 2.0}, max_share_of_limit=0.85, max_kl=0.07),
        "fp8": Targets({}),
    },
    sensitive_parameters=32 * 1600 * 960 + 3 * 2560 * 960,
)

GRANITE_MOE = Model(
    name="granite-moe",
    id="ibm-granite/granite-3.1-1b-a400m-instruct",
    architecture="GraniteMoeForCausalLM",
    ordinary_tokens=range(19, 49_152),
    parameters=1_334_628_352,
    head_parameters=49_155 * 1024,
    prefill_operations=0.757e9,
    decode_operations=0.857e9,
    kv_values_a_token=24 * 2 * 8 * 64,
    peers=("llama.cpp", "transformers"),  # ik_llama.cpp's tool repeats one token, which would read few experts
    targets={"bf16": Targets({"prefill": 1.5, "decode": 1.3}), "int4": Targets({"prefill": 2.0, "decode": 1.0})},
    expert_parameters=24 * 32 * 3 * 1024 * 512,  # layers, experts, matrices, hidden size, an expert's width
    share_of_experts_a_token=8 / 32,
)

# SmolLM2's width of 960 keeps the peers from their best formats, which need multiples of 256.
WIDE = Model(
    name="wide",
    id="A wide Llama with random weights",
    architecture="LlamaForCausalLM",
    ordinary_tokens=SMOLLM2.ordinary_tokens,
    parameters=587_237_376,
    head_parameters=49_152 * 2048,
    prefill_operations=0.973e9,
    decode_operations=1.174e9,
    kv_values_a_token=8 * 2 * 4 * 128,
    peers=SMOLLM2.peers,
    targets={
        "bf16": Targets({}),
        "int8": Targets({}),
        "int4": Targets({"prefill": 1.3, "decode": 1.5, "batch_16": 1.5}, max_share_of_limit=0.85),
        "fp8": Targets({}),
    },
    sensitive_parameters=8 * 3072 * 2048 + 3 * 8192 * 2048,
    random_shape=Shape(8, 2048, 8192, 16, 4),
)

# For the quality of quantizing alone.
GPT2 = Model(
    name="gpt2",
    id="openai-community/gpt2",
    architecture="GPT2LMHeadModel",
    ordinary_tokens=range(50_256),
    parameters=124_439_808,
    head_parameters=50_257 * 768,
    prefill_operations=0.17e9,
    decode_operations=0.247e9,
    kv_values_a_token=12 * 2 * 12 * 64,
    peers=(),
    targets={},
)

MODELS = {model.name: model for model in (SMOLLM2, GRANITE_MOE, WIDE)}


def add_model_option(parser: ArgumentParser, names: Collection[str] = MODELS) -> None:
    parser.add_argument("--model", choices=names, default=SMOLLM2.name, help="(default: %(default)s)")
