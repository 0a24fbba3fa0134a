"""For each model: what a token costs, whom we are compared with, and our targets."""

from argparse import ArgumentParser
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any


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
    random_config: dict[str, Any] | None = None  # its config.json, if its weights are random
    gguf_options: tuple[str, ...] = ()  # for llama.cpp's converter

    def expert_parameters_read(self, rows: int) -> float:
        """The experts' parameters that a decode step reads on average, if rows pick evenly and independently."""
        return self.expert_parameters * (1 - (1 - self.share_of_experts_a_token) ** rows)

    def checkpoint(self) -> Path:
        # Late, since the peers' environments lack our package.
        from optimum_ext.checkpoint.location import Location
        from optimum_ext.checkpoint.names import SMALL_FILES
        from optimum_ext.configs.loading import LoadOptions

        return Location(self.id, LoadOptions(), [*SMALL_FILES, "model.safetensors"]).folder


def llama_config(layers: int, hidden: int, width: int, heads: int, kv_heads: int) -> dict[str, Any]:
    """A Llama of these sizes, and otherwise like SmolLM2."""
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": width}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 8192}
    return {"model_type": "llama", "vocab_size": 49_152, "tie_word_embeddings": True, **sizes}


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
    random_config=llama_config(layers=8, hidden=2048, width=8192, heads=16, kv_heads=4),
)

_AHEAD_OF_LLAMA_CPP = Targets({"prefill": 1.3, "decode": 1.3})
QWEN3_5 = Model(
    name="qwen3.5",
    id="The shape of Qwen3.5-0.8B with random weights",
    architecture="Qwen3_5ForCausalLM",
    ordinary_tokens=SMOLLM2.ordinary_tokens,
    parameters=752_393_024,
    head_parameters=248_320 * 1024,
    prefill_operations=0.996e9,
    decode_operations=1.505e9,
    kv_values_a_token=6 * 2 * 2 * 256,
    peers=("llama.cpp",),
    targets={"bf16": _AHEAD_OF_LLAMA_CPP, "int4": _AHEAD_OF_LLAMA_CPP},
    sensitive_parameters=6 * 5120 * 1024 + 3 * 3584 * 1024,
    random_config={
        "model_type": "qwen3_5_text",
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
    gguf_options=("--no-mtp",),
)

# The next two have a few layers of a published size, and SmolLM2's vocabulary, lest the head outweigh them.
GPT_OSS = Model(
    name="gpt-oss",
    id="Two layers of gpt-oss-20b with random weights",
    architecture="GptOssForCausalLM",
    ordinary_tokens=SMOLLM2.ordinary_tokens,
    parameters=1_787_934_592,  # without the embedding, whose table a step does not read
    head_parameters=49_152 * 2880,
    prefill_operations=0.505e9,
    decode_operations=0.788e9,
    kv_values_a_token=2 * 2 * 8 * 64,
    peers=("llama.cpp",),
    targets={"bf16": Targets({}), "int4": Targets({})},
    expert_parameters=2 * 32 * 3 * 2880 * 2880,
    share_of_experts_a_token=4 / 32,
    random_config={"model_type": "gpt_oss", "num_hidden_layers": 2, "num_local_experts": 32, "vocab_size": 49_152},
)
DEEPSEEK = Model(
    name="deepseek",
    id="Three layers of DeepSeek-V3's architecture, in Moonlight-16B's sizes, with random weights",
    architecture="DeepseekV3ForCausalLM",
    ordinary_tokens=SMOLLM2.ordinary_tokens,
    parameters=1_358_057_600,
    head_parameters=49_152 * 2048,
    prefill_operations=0.508e9,
    decode_operations=0.709e9,
    kv_values_a_token=3 * 576,
    peers=("llama.cpp",),
    targets={"bf16": Targets({}), "int4": Targets({})},
    expert_parameters=2 * 64 * 3 * 2048 * 1408,
    share_of_experts_a_token=6 / 64,
    random_config={
        "model_type": "deepseek_v3",
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "hidden_size": 2048,
        "intermediate_size": 11264,
        "moe_intermediate_size": 1408,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": 1536,  # as in DeepSeek-V3, since llama.cpp needs one
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "n_group": 1,
        "topk_group": 1,
        "vocab_size": 49_152,
        "scoring_func": "sigmoid",
        "num_nextn_predict_layers": 0,
    },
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

MODELS = {model.name: model for model in (SMOLLM2, GRANITE_MOE, WIDE, QWEN3_5, GPT_OSS, DEEPSEEK)}


def add_model_option(parser: ArgumentParser, names: Collection[str] = MODELS) -> None:
    parser.add_argument("--model", choices=names, default=SMOLLM2.name, help="(default: %(default)s)")
