"""For each weight format: its size, and the settings in which each engine is tried."""

from dataclasses import dataclass

from benchmarks.job import Setting

OURS = "optimum-ext"
LIMITS = "limits"


@dataclass(frozen=True)
class Format:
    name: str
    bytes_a_weight: int
    instructions: tuple[str, ...]
    # Which setting wins differs by CPU and by workload, so a peer runs in all of them.
    settings: dict[str, list[Setting]]


BF16 = Format(
    name="bf16",
    bytes_a_weight=2,
    instructions=("fp32_fma", "avx512_bf16", "amx_bf16"),
    settings={
        OURS: [{"torch_dtype": "bfloat16"}],
        "openvino": [{"weights": "fp16", "attention": attention} for attention in ("paged", "sdpa")],
        "llama.cpp": [{"weights": weights, "flash": flash} for weights in ("f16", "bf16") for flash in ("on", "off")],
        "transformers": [{"dtype": "float32"}, {"dtype": "bfloat16"}],
    },
)

FORMATS = {BF16.name: BF16}
