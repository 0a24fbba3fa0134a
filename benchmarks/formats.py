"""For each weight format: its size, and the settings in which each engine is tried."""

from dataclasses import dataclass, field

from benchmarks.job import Setting
from benchmarks.models import WIDE, Model

OURS = "optimum-ext"
LIMITS = "limits"

# With a bfloat16 scale for 64 weights, and in int4 a byte of zero point too. Experts in int4 have those for each 32.
# fp8 has one scale a row, which is too little to count.
BITS_A_WEIGHT = {None: 16, "int8": 8 + 16 / 64, "int4": 4 + 24 / 64, "fp8": 8}
BITS_IN_EXPERTS = BITS_A_WEIGHT | {"int4": 4 + 24 / 32}
FLOAT_INSTRUCTIONS = ("fp32_fma", "avx512_bf16", "amx_bf16")
ALL_INSTRUCTIONS = (*FLOAT_INSTRUCTIONS, "maddubs", "avx_vnni", "avx512_vnni", "amx_int8")


@dataclass(frozen=True)
class Format:
    name: str
    instructions: tuple[str, ...]
    quantization: Setting
    # Which setting wins differs by CPU and by workload, so a peer runs in all of them. The first gives its KL.
    peers: dict[str, list[Setting]]
    quantization_with_experts: Setting = field(default_factory=dict)
    wide_peers: dict[str, list[Setting]] | None = None  # in place of `peers`, where widths are multiples of 256

    def ours(self, model: Model) -> Setting:
        with_experts = self.quantization_with_experts if model.expert_parameters else {}
        return {"torch_dtype": "bfloat16", **self.quantization, **with_experts}

    def settings(self, model: Model) -> dict[str, list[Setting]]:
        peers = self.wide_peers if model is WIDE and self.wide_peers else self.peers
        return {OURS: [self.ours(model)]} | {name: tried for name, tried in peers.items() if name in model.peers}

    def bytes_read(self, model: Model, rows: int) -> float:
        """The bytes of our weights that a decode step reads. Norms and routers, under 1%, count as dense layers."""
        setting = self.ours(model)
        dense = setting.get("quantization")
        finer = model.head_parameters + model.sensitive_parameters
        bits = (model.parameters - finer - model.expert_parameters) * BITS_A_WEIGHT[dense]
        bits += finer * BITS_A_WEIGHT["int8" if dense == "int4" else dense]
        return (
            bits + model.expert_parameters_read(rows) * BITS_IN_EXPERTS[setting.get("expert_quantization", dense)]
        ) / 8


def peers_on(openvino: str, *ggufs: str) -> dict[str, list[Setting]]:
    return {
        "openvino": [{"weights": openvino, "attention": attention} for attention in ("sdpa", "paged")],
        "llama.cpp": [{"weights": weights, "flash": flash} for weights in ggufs for flash in ("on", "off")],
        "ik_llama.cpp": [{"weights": weights, "flash": "on"} for weights in ggufs],
    }


BF16 = Format(
    name="bf16",
    instructions=FLOAT_INSTRUCTIONS,
    quantization={},
    peers=peers_on("fp16", "bf16", "f16") | {"transformers": [{"dtype": "bfloat16"}, {"dtype": "float32"}]},
)
INT8 = Format("int8", ALL_INSTRUCTIONS, {"quantization": "int8"}, peers_on("int8", "Q8_0"))
INT4 = Format(
    name="int4",
    instructions=ALL_INSTRUCTIONS,
    quantization={"quantization": "int4"},
    peers=peers_on("int4", "Q4_0"),
    quantization_with_experts={"quantization": "int8", "expert_quantization": "int4"},
    wide_peers=peers_on("int4", "Q4_K_S", "IQ4_XS"),
)
FP8 = Format("fp8", ALL_INSTRUCTIONS, {"quantization": "fp8"}, peers={})

FORMATS = {each.name: each for each in (BF16, INT8, INT4, FP8)}
