"""What LoRA adapters cost in speed and in memory. Their weights are random, which takes as long as any."""

import gc
import json
import random
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from benchmarks.method import BATCH_SIZE, NEW_TOKENS, PROMPT_TOKENS
from benchmarks.models import SMOLLM2
from benchmarks.peers import Peers
from benchmarks.serving.comparisons import Line, best_of, greedy, load, timed
from optimum_ext import NeuronModelForCausalLM
from optimum_ext.backends.memory import release_freed_memory

COUNT, RANK, LEAST_SHARE = 8, 16, 0.8
NAMES = [f"adapter-{index}" for index in range(COUNT)]


def write_adapter(folder: Path) -> int:
    """An adapter on every linear layer of the blocks. Returns its bytes."""
    tensors = {}
    with safe_open(SMOLLM2.checkpoint() / "model.safetensors", "pt") as base:
        for name in (name for name in base.offset_keys() if name.endswith("_proj.weight")):
            outputs, inputs = base.get_slice(name).get_shape()
            for factor, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
                key = f"base_model.model.{name.removesuffix('weight')}lora_{factor}.weight"
                tensors[key] = 0.01 * torch.randn(shape, dtype=torch.bfloat16)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
    return sum(tensor.nbytes for tensor in tensors.values())


def resident_bytes() -> int:
    gc.collect()
    release_freed_memory()
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0])


def run(model: NeuronModelForCausalLM, names: list[str] | None) -> float:
    prompts = [random.choices(SMOLLM2.ordinary_tokens, k=PROMPT_TOKENS) for _ in range(BATCH_SIZE)]
    return timed(partial(model.engine.generate, prompts, greedy(NEW_TOKENS), adapter=names))


def adapters(peers: Peers) -> Iterator[Line]:
    with tempfile.TemporaryDirectory() as scratch:
        size = max(write_adapter(Path(scratch, name)) for name in NAMES)
        for quantization in (None, "int8", "int4"):
            base = load(batch_size=BATCH_SIZE, quantization=quantization)
            model = load(batch_size=BATCH_SIZE, quantization=quantization, max_loras=COUNT, max_lora_rank=RANK)
            run(base, None), run(model, None)
            before = resident_bytes()
            for name in NAMES:
                model.load_adapter(Path(scratch, name), name)
            loaded, mixed = resident_bytes(), NAMES * (BATCH_SIZE // COUNT)
            run(model, mixed)
            if quantization is None:
                costs = {"a loaded adapter": loaded - before, "a slot in use": resident_bytes() - loaded}
                for name, cost in costs.items():
                    measured = f"{cost / COUNT / 1e6:.1f} MB, and its file has {size / 1e6:.1f}"
                    yield Line(f"memory of {name}", measured, f"{cost / COUNT / size:.2f} times")
            best = best_of({"base": partial(run, base, None), "adapters": partial(run, model, mixed)})
            share, name = best["base"] / best["adapters"], f"{BATCH_SIZE} rows on {COUNT} adapters of rank {RANK}"
            measured = f"{best['adapters']:.2f} s against {best['base']:.2f} s"
            yield Line(
                f"{name}, {quantization or 'bf16'}",
                measured,
                f"{share:.0%}",
                f"{LEAST_SHARE:.0%}",
                share >= LEAST_SHARE,
            )
