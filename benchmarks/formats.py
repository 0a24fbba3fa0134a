"""For each weight format: our targets, and the settings in which each engine is tried."""

from dataclasses import dataclass

from benchmarks.job import Setting
from benchmarks.method import PARAMETERS, Speeds

OURS = "optimum-ext"
LIMITS = "limits"


@dataclass(frozen=True)
class Format:
    name: str
    weight_bytes: int
    instructions: tuple[str, ...]
    target_ratios: Speeds
    max_kl: float
    # Which setting wins differs by CPU and by workload, so a peer runs in all of them.
    settings: dict[str, list[Setting]]


BF16 = Format(
    name="bf16",
    weight_bytes=2 * PARAMETERS,
    instructions=("fp32_fma", "avx512_bf16", "amx_bf16"),
    target_ratios=Speeds(prefill=1.2, decode=1.3, batch_16=1.5),
    max_kl=0.002,
    settings={
        OURS: [{"torch_dtype": "bfloat16"}],
        "openvino": [{"weights": "fp16", "attention": attention} for attention in ("paged", "sdpa")],
        "llama.cpp": [{"weights": weights, "flash": flash} for weights in ("f16", "bf16") for flash in ("on", "off")],
        "transformers": [{"dtype": "float32"}, {"dtype": "bfloat16"}],
    },
)

FORMATS = {BF16.name: BF16}
